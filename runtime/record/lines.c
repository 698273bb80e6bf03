#include "lines.h"

#include <inttypes.h>
#include <string.h>

#include "system/system.h"

/* Appending to a data set or a script that was named by mistake would damage it. Kills may have
 * torn any number of first lines within their opening. */
static bool holds_something_else(int file) {
    static const char opening[] = "{\"v\":";
    char head[256];
    size_t length = bf_file_peek(file, 0, head, sizeof head - 1);
    head[length] = '\0';
    const char *at = head + bf_text_bom_bytes(head, length);
    for (size_t matched = 0; opening[matched] && at < head + length; at++) {
        if (*at == opening[matched])
            matched++;
        else if (*at == '\r' || *at == '\n')
            matched = 0;
        else if (*at != ' ' && *at != '\t')
            return true;
    }
    return false;
}

bf_status bf_lines_open(bf_lines *lines, const char *path, const bf_log *log, bf_error *error) {
    lines->log = log;
    lines->process = bf_system_process();
    lines->may_be_torn = true;
    lines->line = (bf_buffer){lines->storage, sizeof lines->storage, 0};
    int cause = bf_file_open_to_append(path, &lines->file);
    if (cause != 0)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "cannot write the journal '%.300s': %s", path,
                       strerror(cause));
    lines->had_name = !bf_file_is_deleted(lines->file);
    if (!holds_something_else(lines->file)) return BF_OK;
    bf_lines_close(lines);
    return BF_FAIL(error, BF_INVALID_ARGUMENT,
                   "'%.300s' is not a journal in UTF-8, so it was left alone; choose another path",
                   path);
}

void bf_lines_close(bf_lines *lines) {
    bf_file_close(&lines->file);
}

void bf_lines_begin(bf_lines *lines) {
    char last = '\n';
    if (lines->may_be_torn) bf_file_peek(lines->file, -1, &last, 1);
    lines->line.length = 0;
    bf_buffer_print(&lines->line, last == '\n' ? "{" : "\n{");
}

static void add_key(bf_lines *lines, const char *key) {
    char last = lines->line.bytes[lines->line.length - 1];
    if (last != '{' && last != '[') bf_buffer_add(&lines->line, ",", 1);
    if (key) bf_buffer_print(&lines->line, "\"%s\":", key);
}

void bf_lines_enter(bf_lines *lines, const char *key, char bracket) {
    add_key(lines, key);
    bf_buffer_add(&lines->line, &bracket, 1);
}

void bf_lines_leave(bf_lines *lines, char bracket) {
    bf_buffer_add(&lines->line, &bracket, 1);
}

void bf_lines_integer(bf_lines *lines, const char *key, int64_t value) {
    add_key(lines, key);
    bf_buffer_print(&lines->line, "%" PRId64, value);
}

void bf_lines_seconds(bf_lines *lines, const char *key, double value) {
    char number[BF_NUMBER_BYTES];
    add_key(lines, key);
    bf_buffer_print(&lines->line, "%s", bf_text_from_number(value, 6, number));
}

void bf_lines_boolean(bf_lines *lines, const char *key, bool value) {
    add_key(lines, key);
    bf_buffer_print(&lines->line, value ? "true" : "false");
}

void bf_lines_text(bf_lines *lines, const char *key, const char *value) {
    add_key(lines, key);
    bf_buffer_add_json_text(&lines->line, value);
}

static void warn_once(bf_lines *lines, const char *cause, const char *outlook) {
    if (lines->has_warned) return;
    lines->has_warned = true;
    bf_log_write(lines->log, BF_LOG_WARNING,
                 "cannot write the journal '%.300s': %s; training goes on%s",
                 lines->log->options->journal, cause, outlook);
}

bool bf_lines_end(bf_lines *lines) {
    if (lines->process != bf_system_process()) return false;
    if (lines->had_name && bf_file_is_deleted(lines->file)) {
        warn_once(lines, "it has been deleted or replaced", " without it");
        return false;
    }
    bf_buffer_print(&lines->line, "}\n");
    int cause = bf_file_append(lines->file, lines->line.bytes, lines->line.length);
    lines->may_be_torn = cause != 0;
    if (cause != 0) warn_once(lines, strerror(cause), ", and the journal has a gap");
    return cause == 0;
}
