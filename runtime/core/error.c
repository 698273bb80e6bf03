#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void bf_error_write(bf_error *error, const char *format, ...) {
    if (!error) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void bf_message_append(char *message, const char *format, ...) {
    size_t length = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + length, BF_MESSAGE_BYTES - length, format, arguments);
    va_end(arguments);
}
