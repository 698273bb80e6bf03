/* Text that is put together in memory set aside beforehand. */
#ifndef BF_RECORD_BUFFER_H
#define BF_RECORD_BUFFER_H

#include "core/error.h"

/* What does not fit is cut off. */
typedef struct bf_buffer {
    char *bytes;
    size_t capacity, length;
} bf_buffer;

void bf_buffer_add(bf_buffer *buffer, const char *bytes, size_t length);
void bf_buffer_print(bf_buffer *buffer, const char *format, ...) BF_PRINTF(2);

/* Quoted and escaped. Bytes that are not UTF-8 become U+FFFD. */
void bf_buffer_add_json_text(bf_buffer *buffer, const char *text);

#endif
