/* The journal reader, with every form of the report, the replay and the simulator behind it. */
#include <string.h>

#include "fuzz.h"
#include "replay/replayer.h"
#include "report/charts.h"
#include "report/formats.h"
#include "simulate/oracle.h"
#include "simulate/recording.h"
#include "simulate/score.h"

static const char RIGHT_TO_LEFT_OVERRIDE[] = {'\xE2', '\x80', '\xAE', '\0'};

static void require_text(void (*write)(FILE *out, const report *content), const report *content) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    REQUIRE(out);
    write(out, content);
    fclose(out);
    REQUIRE(strlen(text) == length && !strchr(text, '\x1b') &&
            !strstr(text, RIGHT_TO_LEFT_OVERRIDE));
    json_t *as_utf8 = json_stringn(text, length);
    REQUIRE(as_utf8);
    json_decref(as_utf8);
    if (write == report_write_html || write == report_write_svg) REQUIRE(!strstr(text, "<script"));
    free(text);
}

static void make_report(const char *path) {
    report *content = allocate(1, sizeof *content);
    journal_reader reader;
    journal_open(&reader, path);
    for (const json_t *line; (line = journal_next(&reader));)
        charts_add(&content->charts, line, summary_add(&content->sum, line));
    summary_note_damage(&content->sum, &reader);
    if (journal_close(&reader)) {
        summary_finish(&content->sum);
        require_text(report_write_text, content);
        require_text(report_write_json, content);
        require_text(report_write_html, content);
        require_text(report_write_svg, content);
    }
    free(content);
}

static void simulate(const char *path) {
    static recording record;
    record = (recording){.steps_left = 200, .samples_left = 50000};
    journal_reader reader;
    journal_open(&reader, path);
    recording_read(&record, &reader);
    journal_close(&reader);
    score total = {0};
    phrase error;
    for (int i = 0; i < record.count && i < 2; i++) {
        oracle_price(&record.jobs[i].steps);
        REQUIRE(score_policy(&total, &record.jobs[i].steps, "default", i == 0, &error));
    }
    double goodput = score_goodput(&total);
    REQUIRE(goodput >= 0 && (goodput <= 1 || total.steps_with_remedies > 0));
    recording_clear(&record);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *path = fuzz_input_file(data, size);
    make_report(path);
    simulate(path);
    journal_reader reader;
    journal_open(&reader, path);
    replay_journal(&reader);
    journal_close(&reader);
    return 0;
}
