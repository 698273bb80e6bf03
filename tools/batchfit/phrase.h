/* Short texts that are passed by value, so that `phrase_count(n).text` can be an argument. */
#ifndef CLI_PHRASE_H
#define CLI_PHRASE_H

#include "core/error.h"

typedef struct phrase {
    char text[1024];
} phrase;

/* What does not fit is cut off, between characters. */
phrase phrase_of(const char *format, ...) BF_PRINTF(1);

/* Spells out, as \u001b or \xff, whatever is not UTF-8 or could drive a terminal, reorder text or
 * break XML. Text from outside passes through here before anyone sees it. */
phrase phrase_visible_bytes(const char *bytes, size_t length);
phrase phrase_visible(const char *text);

phrase phrase_count(int64_t count);                     /* 12,345 */
phrase phrase_counted(int64_t count, const char *noun); /* 1 run, 2 runs */
phrase phrase_duration(double seconds);                 /* 2 h 5 min */
phrase phrase_time(double time, const char *format);    /* in UTC, by strftime */

static inline bool is_utf8_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

size_t count_characters(const char *text);

#endif
