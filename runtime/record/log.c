#include "log.h"

#include <stdarg.h>
#include <stdio.h>

#include "system/system.h"

void bf_log_write(const bf_log *log, bf_log_level level, const char *format, ...) {
    if (!bf_log_shows(log, level)) return;
    char line[BF_EXPLANATION_BYTES];
    int start =
        log->ranks->count > 1 ? snprintf(line, sizeof line, "rank %d: ", log->ranks->rank) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + start, sizeof line - (size_t)start, format, arguments);
    va_end(arguments);
    bf_text_make_printable(line);
    if (log->write)
        log->write(log->user, level, line);
    else
        bf_system_write_line(line);
}
