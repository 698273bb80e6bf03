#include "buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/text.h"

static size_t cut_to_room(const bf_buffer *buffer, size_t length) {
    size_t room = buffer->capacity - 1 - buffer->length;
    return length < room ? length : room;
}

void bf_buffer_add(bf_buffer *buffer, const char *bytes, size_t length) {
    length = cut_to_room(buffer, length);
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
}

void bf_buffer_print(bf_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(buffer->bytes + buffer->length, buffer->capacity - buffer->length,
                           format, arguments);
    va_end(arguments);
    if (length > 0) buffer->length += cut_to_room(buffer, (size_t)length);
}

/* Beside JSON's own: what drives a terminal, and what some readers take for the end of a line. */
static bool needs_escape(uint32_t code) {
    return code < ' ' || (code >= 0x7F && code <= 0x9F) || code == 0x2028 || code == 0x2029;
}

void bf_buffer_add_json_text(bf_buffer *buffer, const char *text) {
    bf_buffer_add(buffer, "\"", 1);
    for (const char *end = text + strlen(text); text < end;) {
        uint32_t code;
        size_t length = bf_text_decode(text, (size_t)(end - text), &code);
        if (length == 0 || needs_escape(code))
            bf_buffer_print(buffer, "\\u%04x", length == 0 ? 0xFFFD : code);
        else if (code == '"' || code == '\\')
            bf_buffer_print(buffer, "\\%c", *text);
        else
            bf_buffer_add(buffer, text, length);
        text += length > 0 ? length : 1;
    }
    bf_buffer_add(buffer, "\"", 1);
}
