#include "buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

/* Gives the length of the character that `text` starts with, or 0 if it is not UTF-8. */
static size_t decode(const unsigned char *text, uint32_t *code) {
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    *code = text[0];
    if (text[0] < 0x80) return 1;
    size_t length = text[0] >= 0xF0 ? 4 : text[0] >= 0xE0 ? 3 : 2;
    if (text[0] < 0xC0 || text[0] >= 0xF8) return 0;
    *code &= 0x7FU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80) return 0;
        *code = *code << 6 | (text[i] & 0x3FU);
    }
    bool is_surrogate = *code >= 0xD800 && *code <= 0xDFFF;
    return *code >= lowest[length] && *code <= 0x10FFFF && !is_surrogate ? length : 0;
}

/* Beside JSON's own: what drives a terminal, and what some readers take for the end of a line. */
static bool needs_escape(uint32_t code) {
    return code < ' ' || (code >= 0x7F && code <= 0x9F) || code == 0x2028 || code == 0x2029;
}

void bf_buffer_add_json_text(bf_buffer *buffer, const char *text) {
    bf_buffer_add(buffer, "\"", 1);
    while (*text) {
        uint32_t code;
        size_t length = decode((const unsigned char *)text, &code);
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
