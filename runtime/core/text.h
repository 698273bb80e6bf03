/* Text helpers that do not depend on the locale. */
#ifndef BF_CORE_TEXT_H
#define BF_CORE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/* The candidate that is fewest edits from `word`, among those offered so far. */
typedef struct bf_nearest {
    const char *word;
    const char *best;
    size_t edits;
} bf_nearest;

void bf_nearest_offer(bf_nearest *nearest, const char *candidate);

/* Equal but for the case of ASCII letters, and blanks around `left`. */
bool bf_text_matches(const char *left, const char *right);

/* Reads digits with an optional sign and decimal point, and nothing else but blanks around them. */
bool bf_text_to_number(const char *text, double *number);

/* Replaces control characters, so that users' text cannot add lines or drive a terminal. */
void bf_text_make_printable(char *text);

#endif
