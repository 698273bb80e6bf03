#include "phrase.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "core/text.h"

static const char ELLIPSIS[] = "...";

static void mark_as_cut(phrase *cut) {
    size_t end = sizeof cut->text - sizeof ELLIPSIS;
    while (end > 0 && is_utf8_continuation(cut->text[end])) end--;
    memcpy(cut->text + end, ELLIPSIS, sizeof ELLIPSIS);
}

phrase phrase_of(const char *format, ...) {
    phrase result;
    va_list values;
    va_start(values, format);
    int length = vsnprintf(result.text, sizeof result.text, format, values);
    va_end(values);
    if (length >= (int)sizeof result.text) mark_as_cut(&result);
    return result;
}

static bool is_invisible(uint32_t code) {
    static const uint32_t ranges[][2] = {{0, 0x1F},        {0x7F, 0x9F},     {0x61C, 0x61C},
                                         {0x200B, 0x200B}, {0x200E, 0x200F}, {0x2028, 0x202E},
                                         {0x2060, 0x206F}, {0xFEFF, 0xFEFF}, {0xFFFE, 0xFFFF}};
    for (size_t i = 0; i < BF_COUNT(ranges); i++)
        if (code >= ranges[i][0] && code <= ranges[i][1]) return true;
    return false;
}

phrase phrase_visible_bytes(const char *bytes, size_t length) {
    enum { PIECE_BYTES = sizeof "\\u0000" };
    phrase result;
    char *end = result.text;
    const char *full = result.text + sizeof result.text - PIECE_BYTES - sizeof ELLIPSIS;
    size_t at = 0;
    while (at < length && end < full) {
        uint32_t code;
        size_t count = bf_text_decode(bytes + at, length - at, &code);
        if (count == 0)
            end += snprintf(end, PIECE_BYTES, "\\x%02x", (unsigned char)bytes[at++]);
        else if (is_invisible(code))
            end += snprintf(end, PIECE_BYTES, "\\u%04x", (uint16_t)code);
        else
            end = (char *)memcpy(end, bytes + at, count) + count;
        at += count;
    }
    snprintf(end, sizeof ELLIPSIS, "%s", at < length ? ELLIPSIS : "");
    return result;
}

phrase phrase_visible(const char *text) {
    return phrase_visible_bytes(text, strlen(text));
}

phrase phrase_count(int64_t count) {
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRId64, count);
    phrase result = {""};
    for (int from = 0, to = 0; from < length; from++) {
        if (from > 0 && (length - from) % 3 == 0) result.text[to++] = ',';
        result.text[to++] = digits[from];
    }
    return result;
}

phrase phrase_counted(int64_t count, const char *noun) {
    return phrase_of("%s %s%s", phrase_count(count).text, noun, count == 1 ? "" : "s");
}

static phrase in_two_units(double small_units, double per_large, const char *large,
                           const char *small) {
    double whole = round(small_units);
    phrase first = phrase_of("%.0f %s", floor(whole / per_large), large);
    double rest = fmod(whole, per_large);
    return rest > 0 ? phrase_of("%s %.0f %s", first.text, rest, small) : first;
}

phrase phrase_duration(double seconds) {
    if (seconds == 0) return phrase_of("0 s");
    if (seconds < 0.001) return phrase_of("under 1 ms");
    if (seconds < 0.9995) return phrase_of("%.0f ms", seconds * 1000);
    if (seconds < 59.95) return phrase_of("%.3g s", seconds);
    if (seconds < 3599.5) return in_two_units(seconds, 60, "min", "s");
    if (seconds < 48 * 3600) return in_two_units(seconds / 60, 60, "h", "min");
    return in_two_units(seconds / 3600, 24, "days", "h");
}

phrase phrase_time(double time, const char *format) {
    phrase result = {""};
    time_t whole = (time_t)time;
    const struct tm *parts = gmtime(&whole);
    if (parts) strftime(result.text, sizeof result.text, format, parts);
    return result;
}

size_t count_characters(const char *text) {
    size_t count = 0;
    for (; *text; text++) count += !is_utf8_continuation(*text);
    return count;
}
