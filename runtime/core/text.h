/* Text helpers that do not depend on the locale. */
#ifndef BF_CORE_TEXT_H
#define BF_CORE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The candidate that is fewest edits from `word`, among those offered so far. */
typedef struct bf_nearest {
    const char *word;
    const char *best;
    size_t edits;
} bf_nearest;

void bf_nearest_offer(bf_nearest *nearest, const char *candidate);

/* Equal but for the case of ASCII letters, and blanks around `left`. */
bool bf_text_matches(const char *left, const char *right);

/* Reads a finite decimal number, such as -0.5 or 1e-3, with nothing but blanks around it. */
bool bf_text_to_number(const char *text, double *number);

enum { BF_NUMBER_BYTES = 32 };

/* Writes a number from 0 to 10^18 with up to 9 decimals, none of them a last 0. Gives `text`. */
const char *bf_text_from_number(double number, int decimals, char text[BF_NUMBER_BYTES]);

typedef struct bf_amount {
    char text[BF_NUMBER_BYTES + 8];
} bf_amount;

/* Such as "1.5 MiB". */
bf_amount bf_text_from_bytes(int64_t bytes);

#define BF_BOM "\xEF\xBB\xBF"

/* The length of the UTF-8 byte order mark that `text` starts with, or 0. */
size_t bf_text_bom_bytes(const char *text, size_t length);

/* Gives the bytes in the first character, or 0 if it is not UTF-8. `length` is at least 1. */
size_t bf_text_decode(const char *bytes, size_t length, uint32_t *code);

/* Replaces control characters, so that users' text cannot add lines or drive a terminal. */
void bf_text_make_printable(char *text);

#endif
