#include "error.h"

#include <stdarg.h>
#include <stdio.h>

void bf_error_write(bf_error *error, const char *format, ...) {
    if (!error) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}
