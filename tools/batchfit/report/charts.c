#include "charts.h"

#include <string.h>

#include "tally.h"

/* Keys that no hash is likely to meet. Ranks follow them. */
enum { KEY_PROBE, KEY_ENDING, KEY_KILL, KEY_FAILED_REMEDY, KEY_FIRST_FIGURE, KEY_FIRST_RANK = 16 };

typedef struct {
    timeline *charts;
    const json_t *line;
    const run_record *run;
    double time;
} entry;

phrase describe_job(const excerpt *name, int64_t rank) {
    phrase label = name->length > 0 ? excerpt_label(name) : phrase_of("(no name)");
    return rank == NO_RANK ? label : phrase_of("%s, rank %s", label.text, phrase_count(rank).text);
}

phrase describe_remedy(const excerpt *name, const excerpt *job, int64_t rank) {
    return phrase_of("%s in %s", excerpt_label(name).text, describe_job(job, rank).text);
}

phrase describe_cause(const excerpt *name) {
    phrase words = name->length > 0 ? excerpt_label(name) : phrase_of("not given");
    for (char *mark; (mark = strchr(words.text, '_'));) *mark = ' ';
    return words;
}

static bool needs_label(const series *values) {
    return values && values->label.text[0] == '\0';
}

/* A line breaks between one run's end and the next one's start. */
static void add_value(const entry *at, series *values, double value) {
    if (!values) return;
    bool follows_gap = values->last_run != at->run->key && at->run->first_time > values->last_time;
    values->last_run = at->run->key;
    series_add(values, at->charts, at->time, value, follows_gap);
}

static void add_slice(const entry *at) {
    int64_t slice = field_count(at->line, "slice");
    if (slice == 0) return;
    series *values = chart_find(&at->charts->charts[CHART_SLICE],
                                field_hash(at->line, "name", (uint64_t)at->run->rank));
    if (needs_label(values)) {
        excerpt name = field_excerpt(at->line, "name");
        values->label = describe_job(&name, at->run->rank);
    }
    add_value(at, values, (double)slice);
}

/* A line names only what is in force, so the job's other remedies are at 0. */
static void add_remedies(const entry *at) {
    chart *lanes = &at->charts->charts[CHART_REMEDIES];
    named_levels in_force = field_levels(at->line, "remedies");
    uint64_t job = field_hash(at->line, "name", (uint64_t)at->run->rank);
    double levels[MAX_SERIES] = {0};
    for (int i = 0; i < in_force.count; i++) {
        series *values = chart_find(lanes, text_hash(in_force.names[i], job));
        if (needs_label(values)) {
            excerpt name = text_excerpt(in_force.names[i]);
            excerpt job_name = field_excerpt(at->line, "name");
            values->label = describe_remedy(&name, &job_name, at->run->rank);
            values->job = job;
        }
        if (values) levels[values - lanes->series] = (double)in_force.levels[i];
    }
    for (int i = 0; i < lanes->count; i++) {
        series *values = &lanes->series[i];
        if (levels[i] > 0 || (values->job == job && values->last_run == at->run->key))
            add_value(at, values, levels[i]);
    }
}

static void add_memory(const entry *at, const json_t *memory) {
    static const struct {
        const char *field, *label;
    } figures[] = {{"total_bytes", "total"},
                   {"held_bytes", "held by this program"},
                   {"free_bytes", "free"},
                   {"other_bytes", "in use elsewhere"}};
    for (size_t i = 0; i < BF_COUNT(figures); i++) {
        if (!field_has_number(memory, figures[i].field)) continue;
        series *values = chart_find(&at->charts->charts[CHART_MEMORY], KEY_FIRST_FIGURE + i);
        if (needs_label(values)) {
            values->label = phrase_of("%s", figures[i].label);
            values->is_muted = i == 0;
        }
        add_value(at, values, (double)field_count(memory, figures[i].field));
    }
}

/* One figure a rank is all that stays readable, and free memory shows a leak and a neighbour. */
static void add_memory_of_rank(const entry *at, const json_t *memory) {
    if (!field_has_number(memory, "free_bytes")) return;
    series *values =
        chart_find(&at->charts->charts[CHART_MEMORY], KEY_FIRST_RANK + (uint64_t)at->run->rank);
    if (needs_label(values))
        values->label = phrase_of("free, rank %s", phrase_count(at->run->rank).text);
    add_value(at, values, (double)field_count(memory, "free_bytes"));
}

static void add_fault(const entry *at) {
    bool is_probe = fault_kind_of(at->line) == FAULT_PROBE;
    series *values = chart_find(&at->charts->charts[CHART_FAULTS],
                                is_probe ? KEY_PROBE : field_hash(at->line, "cause", 0));
    if (needs_label(values)) {
        excerpt cause = field_excerpt(at->line, "cause");
        values->label = is_probe ? phrase_of("probe (planned)") : describe_cause(&cause);
        values->is_muted = is_probe;
    }
    add_value(at, values, 1);
}

static void add_mark(const entry *at, chart_name name, uint64_t key, const char *label) {
    series *values = chart_find(&at->charts->charts[name], key);
    if (needs_label(values)) values->label = phrase_of("%s", label);
    add_value(at, values, 1);
}

static void extend_to_stop(const entry *at, chart *plotted) {
    for (series *values = plotted->series; values < plotted->series + plotted->count; values++)
        if (values->last_run == at->run->key) add_value(at, values, values->last_value);
}

void charts_add(timeline *charts, const json_t *line, const run_record *run) {
    const entry at = {charts, line, run, field_seconds(line, "time")};
    timeline_cover(charts, at.time);
    (run->rank == NO_RANK ? add_memory : add_memory_of_rank)(&at, json_object_get(line, "memory"));
    bool is_fault = field_equals(line, "event", "fault");
    if (is_fault && is_remedy_failure(line)) {
        add_mark(&at, CHART_FAULTS, KEY_FAILED_REMEDY, "a remedy failed");
    } else if (is_fault) {
        add_fault(&at);
    } else if (line_shows_commit(line)) {
        add_slice(&at);
        add_remedies(&at);
    } else if (field_equals(line, "event", "end")) {
        add_mark(&at, CHART_LOSSES, KEY_ENDING, "step did not commit");
    } else if (field_equals(line, "event", "kill")) {
        add_mark(&at, CHART_LOSSES, KEY_KILL, "restart after a kill");
    } else if (field_equals(line, "event", "stop")) {
        extend_to_stop(&at, &charts->charts[CHART_SLICE]);
        extend_to_stop(&at, &charts->charts[CHART_REMEDIES]);
        extend_to_stop(&at, &charts->charts[CHART_MEMORY]);
    }
}
