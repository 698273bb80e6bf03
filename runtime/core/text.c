#include "text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_COMPARED_BYTES = 64 };

static int lower(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

static size_t smaller(size_t left, size_t right) {
    return left < right ? left : right;
}

/* Levenshtein distance, ignoring case. */
static size_t count_edits(const char *word, const char *candidate) {
    size_t length = smaller(strlen(word), MAX_COMPARED_BYTES);
    size_t row[MAX_COMPARED_BYTES + 1];
    for (size_t i = 0; i <= length; i++) row[i] = i;
    for (; *candidate; candidate++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replaced = diagonal + (lower(word[i - 1]) != lower(*candidate));
            diagonal = row[i];
            row[i] = smaller(replaced, smaller(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

void bf_nearest_offer(bf_nearest *nearest, const char *candidate) {
    size_t edits = count_edits(nearest->word, candidate);
    if (nearest->best && edits >= nearest->edits) return;
    nearest->best = candidate;
    nearest->edits = edits;
}

static const char *skip_blanks(const char *text) {
    return text + strspn(text, " \t\r\n");
}

bool bf_text_matches(const char *left, const char *right) {
    for (left = skip_blanks(left); *left && lower(*left) == lower(*right); left++) right++;
    return *right == '\0' && *skip_blanks(left) == '\0';
}

bool bf_text_to_number(const char *text, double *number) {
    text = skip_blanks(text);
    /* strtod would also take hexadecimal, "inf" and "nan". */
    size_t length = strspn(text, "0123456789+-.eE");
    if (length == 0 || *skip_blanks(text + length) != '\0') return false;
    /* strtod wants the decimal point of the program's locale, which is what printf writes. */
    char half[16];
    char local[512];
    int point_bytes = snprintf(half, sizeof half, "%.1f", 0.5) - 2;
    int before = (int)strcspn(text, ".");
    int written = before < (int)length
                      ? snprintf(local, sizeof local, "%.*s%.*s%.*s", before, text, point_bytes,
                                 half + 1, (int)length - before - 1, text + before + 1)
                      : snprintf(local, sizeof local, "%.*s", (int)length, text);
    char *end;
    *number = strtod(local, &end);
    return end - local == written && isfinite(*number);
}

const char *bf_text_from_number(double number, int decimals, char text[BF_NUMBER_BYTES]) {
    double unit = pow(10, decimals);
    double whole;
    double fraction = round(modf(fmin(fmax(number, 0), 1e18), &whole) * unit);
    int length = snprintf(text, BF_NUMBER_BYTES, "%.0f.%0*.0f", whole + (fraction == unit),
                          decimals, fraction == unit ? 0 : fraction);
    while (text[length - 1] == '0') length--;
    text[length - (text[length - 1] == '.')] = '\0';
    return text;
}

bf_amount bf_text_from_bytes(int64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < sizeof units / sizeof units[0]; unit++) value /= 1024;
    char number[BF_NUMBER_BYTES];
    bf_amount amount;
    snprintf(amount.text, sizeof amount.text, "%s %s", bf_text_from_number(value, 1, number),
             units[unit]);
    return amount;
}

size_t bf_text_bom_bytes(const char *text, size_t length) {
    return length >= 3 && memcmp(text, BF_BOM, 3) == 0 ? 3 : 0;
}

size_t bf_text_decode(const char *bytes, size_t length, uint32_t *code) {
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    *code = (unsigned char)bytes[0];
    if (*code < 0x80) return 1;
    size_t count = *code >= 0xF0 ? 4 : *code >= 0xE0 ? 3 : 2;
    if (*code < 0xC0 || *code > 0xF4 || count > length) return 0;
    *code &= 0x7Fu >> count;
    for (size_t i = 1; i < count; i++) {
        if ((bytes[i] & 0xC0) != 0x80) return 0;
        *code = *code << 6 | (bytes[i] & 0x3F);
    }
    bool is_surrogate = *code >= 0xD800 && *code <= 0xDFFF;
    return *code < lowest[count] || *code > 0x10FFFF || is_surrogate ? 0 : count;
}

void bf_text_make_printable(char *text) {
    for (unsigned char *byte = (unsigned char *)text; *byte; byte++) {
        bool is_utf8_control = byte[0] == 0xC2 && byte[1] >= 0x80 && byte[1] <= 0x9F;
        if (is_utf8_control) byte[0] = byte[1] = ' ';
        if (*byte < ' ' || *byte == 0x7F) *byte = ' ';
    }
}
