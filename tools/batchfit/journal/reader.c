#include "reader.h"

#include <stdlib.h>
#include <string.h>

#include "record/journal.h"
#include "system/system.h"

enum {
    MAX_LINE_BYTES = 1 << 20,
    READ_BYTES = 64 << 10,
    /* Before the first good line. The longest line that a tuner writes is well under this. */
    MAX_PREAMBLE_BYTES = 64 << 10,
};

static const int64_t MAX_FILE_BYTES = INT64_C(4) << 30;
static const double END_OF_YEAR_9999 = 253402300799;

typedef struct {
    const char *bytes;
    size_t length;
} span;

static bool is_refused(const journal_reader *reader) {
    return reader->error.text[0] != '\0';
}

static void refuse(journal_reader *reader, const char *reason) {
    if (!is_refused(reader)) reader->error = phrase_of("%.600s: %s", reader->name, reason);
}

static void refuse_line(journal_reader *reader, int64_t number, const char *reason) {
    refuse(reader, phrase_of("line %s %s", phrase_count(number).text, reason).text);
}

static void check_size(journal_reader *reader, int64_t bytes) {
    if (bytes > MAX_FILE_BYTES)
        refuse(reader, "larger than the limit of 4 GiB; give a part of it, as from tail");
}

void journal_open(journal_reader *reader, const char *path) {
    bool is_standard = strcmp(path, "-") == 0;
    *reader = (journal_reader){.name = is_standard ? "standard input" : path,
                               .buffer = allocate(MAX_LINE_BYTES + 1 + READ_BYTES, 1)};
    const char *source = is_standard ? NULL : path;
    bf_file_facts facts;
    int cause = bf_file_open_to_read(source, &reader->file);
    if (cause == 0) cause = bf_file_examine(source, &facts);
    if (cause == 0)
        check_size(reader, facts.bytes);
    else
        refuse(reader, strerror(cause));
}

static void read_more(journal_reader *reader) {
    reader->end -= reader->start;
    if (reader->start > 0) memmove(reader->buffer, reader->buffer + reader->start, reader->end);
    reader->start = 0;
    size_t count;
    int cause = bf_file_read_some(reader->file, reader->buffer + reader->end, READ_BYTES, &count);
    if (cause != 0) refuse(reader, strerror(cause));
    reader->at_end = count == 0;
    reader->end += count;
    check_size(reader, reader->bytes_read += (int64_t)count);
}

static bool starts_with(span text, const char *prefix) {
    return text.length >= strlen(prefix) && memcmp(text.bytes, prefix, strlen(prefix)) == 0;
}

static void check_encoding(journal_reader *reader, span head) {
    bool has_wide_brace = head.length >= 4 && (memcmp(head.bytes, "{\0\"\0", 4) == 0 ||
                                               memcmp(head.bytes, "\0{\0\"", 4) == 0);
    if (starts_with(head, "\xFF\xFE") || starts_with(head, "\xFE\xFF") || has_wide_brace)
        refuse(reader, "the file is UTF-16; save it as UTF-8");
    if (starts_with(head, "\x1F\x8B"))
        refuse(reader, "the file is compressed; pipe it through zcat, and give - as its name");
}

static size_t find_line_end(span text, size_t from) {
    while (from < text.length && text.bytes[from] != '\n' && text.bytes[from] != '\r') from++;
    return from;
}

/* The LF of a CRLF comes as a blank line that has no number of its own. */
static void pass_line(journal_reader *reader, span line) {
    reader->start += line.length;
    reader->bytes_taken += (int64_t)line.length;
    reader->line_number += !(reader->after_carriage_return && line.bytes[0] == '\n');
    reader->after_carriage_return = line.bytes[line.length - 1] == '\r';
}

/* With the byte that ends it, if it has one. */
static bool take_line(journal_reader *reader, span *line) {
    for (size_t length = 0; !is_refused(reader); read_more(reader)) {
        *line = (span){reader->buffer + reader->start, reader->end - reader->start};
        if (reader->line_number == 0) check_encoding(reader, *line);
        length = find_line_end(*line, length);
        if (length > MAX_LINE_BYTES)
            refuse_line(reader, reader->line_number + 1, "is longer than the limit of 1 MiB");
        if (is_refused(reader) || (reader->at_end && line->length == 0)) break;
        if (length == line->length && !reader->at_end) continue;
        if (length < line->length) line->length = length + 1;
        pass_line(reader, *line);
        return true;
    }
    return false;
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n' || byte == '\0';
}

/* Joined files have a BOM in the middle, and a crash can leave zeros before the next run's line. */
static span trim(span text) {
    size_t mark_bytes = bf_text_bom_bytes(text.bytes, text.length);
    text = (span){text.bytes + mark_bytes, text.length - mark_bytes};
    while (text.length > 0 && is_blank(text.bytes[0])) text.bytes++, text.length--;
    while (text.length > 0 && is_blank(text.bytes[text.length - 1])) text.length--;
    return text;
}

static bool begins_like_a_line(span text) {
    static const char opening[] = "{\"v\":";
    size_t compared = text.length < strlen(opening) ? text.length : strlen(opening);
    return memcmp(text.bytes, opening, compared) == 0;
}

static bool has_common_fields(const json_t *line) {
    const json_t *time = json_object_get(line, "time");
    return json_is_string(json_object_get(line, "event")) &&
           json_is_string(json_object_get(line, "run")) &&
           json_is_number(json_object_get(line, "steps")) && json_is_number(time) &&
           json_number_value(time) >= 0 && json_number_value(time) <= END_OF_YEAR_9999;
}

static bool parse(journal_reader *reader, span text) {
    json_decref(reader->line);
    json_error_t error;
    reader->line = json_loadb(text.bytes, text.length, JSON_ALLOW_NUL, &error);
    double version = json_number_value(json_object_get(reader->line, "v"));
    if (version >= 1 && version <= BF_JOURNAL_VERSION && has_common_fields(reader->line))
        return true;
    if (version > BF_JOURNAL_VERSION)
        refuse_line(reader, reader->line_number,
                    phrase_of("is of journal version %g, and this batchfit reads up to version %d; "
                              "use a newer one",
                              version, BF_JOURNAL_VERSION)
                        .text);
    if (reader->damaged_lines++ == 0) reader->first_damaged_line = reader->line_number;
    bool is_torn = !reader->line && begins_like_a_line(text) &&
                   json_error_code(&error) != json_error_end_of_input_expected;
    reader->met_foreign_line |= !is_torn;
    return false;
}

const json_t *journal_next(journal_reader *reader) {
    span text;
    while (take_line(reader, &text)) {
        text = trim(text);
        if (text.length > 0 && parse(reader, text)) {
            reader->good_lines++;
            return reader->line;
        }
        if (reader->good_lines == 0 && reader->bytes_taken > MAX_PREAMBLE_BYTES)
            refuse(reader, "not a batchfit journal: its first 64 KiB hold no journal line");
    }
    if (reader->good_lines == 0 && reader->met_foreign_line)
        refuse(reader, "not a batchfit journal: no line is a JSON object with v, event, run, time "
                       "and steps");
    return NULL;
}

bool journal_close(journal_reader *reader) {
    bf_file_close(&reader->file);
    json_decref(reader->line);
    free(reader->buffer);
    return !is_refused(reader);
}

phrase journal_describe_damage(const char *name, int64_t damaged_lines, int64_t first_line) {
    if (damaged_lines == 0) return phrase_of("%s", "");
    return phrase_of("%s: skipped %s, %s line %s", phrase_visible(name).text,
                     phrase_counted(damaged_lines, "torn or damaged line").text,
                     damaged_lines == 1 ? "at" : "the first at", phrase_count(first_line).text);
}
