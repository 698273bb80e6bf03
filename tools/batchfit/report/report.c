/* batchfit report */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "charts.h"
#include "commands.h"
#include "formats.h"
#include "inputs.h"

typedef struct {
    const char *path; /* NULL if it is not asked for */
    void (*write)(FILE *out, const report *content);
} picture;

enum { PICTURES = 2 };

static bool goes_to_standard_output(const picture *each) {
    return each->path && strcmp(each->path, "-") == 0;
}

static bool read_journal(report *content, const char *path, bool with_charts) {
    journal_reader reader;
    journal_open(&reader, path);
    for (const json_t *line; (line = journal_next(&reader));) {
        const run_record *run = summary_add(&content->sum, line);
        if (with_charts) charts_add(&content->charts, line, run);
    }
    summary_note_damage(&content->sum, &reader);
    if (journal_close(&reader)) return true;
    complain("%s", reader.error.text);
    return false;
}

static phrase title_of(const input *inputs, int count) {
    phrase name = phrase_visible(bf_file_name(inputs->path));
    if (strcmp(inputs->path, "-") == 0) name = phrase_of("standard input");
    return count == 1 ? name : phrase_of("%s and %d more", name.text, count - 1);
}

static bool write_picture(const picture *wanted, const report *content) {
    if (goes_to_standard_output(wanted)) {
        wanted->write(stdout, content);
        return true;
    }
    FILE *out = fopen(wanted->path, "wb");
    if (!out) {
        complain("cannot write %s: %s", wanted->path, strerror(errno));
        return false;
    }
    wanted->write(out, content);
    return close_output(out, wanted->path);
}

static bool spares_journals(const picture *pictures, const input *inputs, int count) {
    for (const picture *each = pictures; each < pictures + PICTURES; each++) {
        if (!each->path || goes_to_standard_output(each)) continue;
        if (!inputs_forbid_writing(inputs, count, each->path)) continue;
        complain("%s is a journal, and is not overwritten; name another file", each->path);
        return false;
    }
    return true;
}

static bool read_all(report *content, const input *inputs, int count, const picture *pictures) {
    for (int i = 0; i < count; i++)
        if (!read_journal(content, inputs[i].path, pictures[0].path || pictures[1].path))
            return false;
    summary_finish(&content->sum);
    content->title = title_of(inputs, count);
    return true;
}

static bool write_all(const report *content, const picture *pictures, bool as_json) {
    if (!goes_to_standard_output(&pictures[0]) && !goes_to_standard_output(&pictures[1]))
        (as_json ? report_write_json : report_write_text)(stdout, content);
    bool written = true;
    for (const picture *each = pictures; each < pictures + PICTURES; each++)
        if (each->path) written &= write_picture(each, content);
    return written;
}

static int run_report(const arguments *given) {
    const picture pictures[PICTURES] = {{arguments_flag(given, "--html", 0), report_write_html},
                                        {arguments_flag(given, "--svg", 0), report_write_svg}};
    bool as_json = arguments_flag(given, "--json", 0);
    if (pictures[0].path && pictures[1].path && strcmp(pictures[0].path, pictures[1].path) == 0)
        return refuse_usage(given, phrase_of("--html and --svg need a file each"));
    if (as_json && (goes_to_standard_output(&pictures[0]) || goes_to_standard_output(&pictures[1])))
        return refuse_usage(given, phrase_of("--json needs standard output to itself"));
    int count;
    input *inputs = inputs_list(given, &count);
    report *content = allocate(1, sizeof *content);
    bool succeeded = spares_journals(pictures, inputs, count) &&
                     read_all(content, inputs, count, pictures) &&
                     write_all(content, pictures, as_json);
    free(content);
    free(inputs);
    return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}

const command report_command = {
    .name = "report",
    .summary = "summarise journals: steps, faults, time lost, causes and advice",
    .details = "Summarises journals: steps, faults, time lost, causes and advice.\n"
               "Several are merged, such as those of all ranks. - is standard input, or output.",
    .operand_name = "JOURNAL",
    .needs_operand = true,
    .operand_repeats = true,
    .flags = (const flag[]){{"--html", "FILE", .help = "also write a page with plots"},
                            {"--svg", "FILE", .help = "also write the plots as one picture"},
                            {"--json", .help = "print JSON, for scripts"},
                            {0}},
    .run = run_report,
};
