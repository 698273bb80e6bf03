#include "summary.h"

#include <math.h>
#include <stdlib.h>

#include "advice.h"
#include "core/plan.h"

enum { UNRANKED_ROW = -1, SPARE_ROW = -2 };

/* One line, with the rows that it counts towards. */
typedef struct {
    const json_t *line;
    run_record *run;
    job_row *job;
    tally *counts[2]; /* its rank's, and its job's */
} entry;

static int find_rank_row(summary *sum, int64_t rank) {
    if (rank == NO_RANK) return UNRANKED_ROW;
    for (int i = 0; i < sum->rank_count; i++)
        if (sum->ranks[i].rank == rank) return i;
    if (sum->rank_count == MAX_RANKS) return SPARE_ROW;
    sum->ranks[sum->rank_count].rank = rank;
    return sum->rank_count++;
}

static tally *rank_counts(summary *sum, const run_record *run) {
    if (run->rank_row == UNRANKED_ROW) return &sum->unranked;
    return run->rank_row == SPARE_ROW ? &sum->spare_rank : &sum->ranks[run->rank_row].counts;
}

static run_record *follow_run(summary *sum, const json_t *line) {
    run_standing standing;
    run_record *run = runs_find(&sum->runs, line, &standing);
    if (standing != RUN_KNOWN) run->rank_row = find_rank_row(sum, run->rank);
    tally *counts = rank_counts(sum, run);
    int64_t steps = field_count(line, "steps");
    counts->runs += standing == RUN_NEW;
    sum->runs_without_stop += standing == RUN_NEW;
    if (standing == RUN_RETURNING) {
        run->steps = steps;
        sum->lost_track_of_runs = true;
    }
    add_count(&counts->steps, bf_max(steps - run->steps, 0));
    run->steps = bf_max(run->steps, steps);

    double time = field_seconds(line, "time");
    counts->covered_seconds += fmax(time - run->last_time, 0) + fmax(run->first_time - time, 0);
    run->first_time = fmin(run->first_time, time);
    run->last_time = fmax(run->last_time, time);
    return run;
}

static job_row *find_job(summary *sum, const json_t *line, int64_t rank) {
    if (!json_is_string(json_object_get(line, "name"))) return &sum->spare_job;
    uint64_t key = field_hash(line, "name", (uint64_t)rank);
    for (int i = 0; i < sum->job_count; i++)
        if (sum->job_keys[i] == key) return &sum->jobs[i];
    sum->left_out_jobs |= sum->job_count == MAX_JOB_ROWS;
    if (sum->left_out_jobs) return &sum->spare_job;
    sum->job_keys[sum->job_count] = key;
    sum->jobs[sum->job_count] = (job_row){.name = field_excerpt(line, "name"), .rank = rank};
    return &sum->jobs[sum->job_count++];
}

static bool keep_if_latest(remark *latest, const entry *at, const char *text_key) {
    return remark_keep(latest, at->line, at->run->rank, text_key);
}

static cause_row *find_cause(summary *sum, const json_t *line) {
    uint64_t key = field_hash(line, "cause", 0);
    for (int i = 0; i < sum->cause_count; i++)
        if (sum->causes[i].key == key) return &sum->causes[i];
    sum->left_out_causes |= sum->cause_count == MAX_CAUSES;
    if (sum->left_out_causes) return NULL;
    sum->causes[sum->cause_count] = (cause_row){.key = key, .name = field_excerpt(line, "cause")};
    return &sum->causes[sum->cause_count++];
}

static void note_cause(summary *sum, const entry *at) {
    cause_row *row = find_cause(sum, at->line);
    if (!row) return;
    row->faults++;
    if (keep_if_latest(&row->latest, at, "detail"))
        row->advice = advise_on_fault(at->line, at->run);
}

static void note_commit(const entry *at) {
    int64_t slice = field_count(at->line, "slice");
    if (slice == 0) return;
    job_row *job = at->job;
    job->slice = slice;
    if (job->smallest_slice == 0 || slice < job->smallest_slice) job->smallest_slice = slice;
}

static void add_step(summary *sum, const entry *at) {
    at->run->faults_in_step = 0;
    sum->met_unknown_rank |= !at->run->has_start && field_is_true(at->line, "across_ranks");
}

static void add_fault(summary *sum, const entry *at) {
    fault_kind kind = fault_kind_of(at->line);
    bool is_remedys = is_remedy_failure(at->line);
    for (size_t i = 0; i < BF_COUNT(at->counts); i++) {
        at->counts[i]->faults[kind]++;
        at->counts[i]->remedy_failures += is_remedys;
        at->counts[i]->lost_seconds += field_seconds(at->line, "lost_seconds");
        at->counts[i]->waited_seconds += field_seconds(at->line, "wait_seconds");
    }
    at->run->faults_in_step++;
    if (kind != FAULT_PROBE && !is_remedys) note_cause(sum, at);
}

static void add_ending(summary *sum, const entry *at) {
    ending kind = ending_of(at->line);
    int64_t skipped = kind == ENDING_SKIPPED ? field_count(at->line, "samples") : 0;
    for (size_t i = 0; i < BF_COUNT(at->counts); i++) {
        at->counts[i]->endings[kind]++;
        add_count(&at->counts[i]->samples_skipped, skipped);
    }
    keep_if_latest(&sum->last_endings[kind], at, "message");
}

static void add_end(summary *sum, const entry *at) {
    if (field_equals(at->line, "status", "ok")) {
        for (size_t i = 0; i < BF_COUNT(at->counts); i++)
            at->counts[i]->recovered += at->run->faults_in_step;
        note_commit(at);
    } else {
        add_ending(sum, at);
    }
    at->run->faults_in_step = 0;
}

static void add_summary(summary *sum, const entry *at) {
    note_commit(at);
}

static void add_exactness(summary *sum, const entry *at) {
    int64_t inexact = field_count(at->line, "inexact_steps");
    if (inexact > 0 && at->job->counts.inexact_steps == 0) at->job->exactness.time = 0;
    if (inexact > 0 || at->job->counts.inexact_steps == 0)
        keep_if_latest(&at->job->exactness, at, "detail");
    for (size_t i = 0; i < BF_COUNT(at->counts); i++) {
        add_count(&at->counts[i]->inexact_steps, inexact);
        add_count(&at->counts[i]->unchecked_steps, field_count(at->line, "unchecked_steps"));
    }
}

static void add_leak(summary *sum, const entry *at) {
    for (size_t i = 0; i < BF_COUNT(at->counts); i++) at->counts[i]->leak_warnings++;
    if (!keep_if_latest(&at->job->leak, at, "detail")) return;
    at->job->leak_bytes_per_step = field_count(at->line, "bytes_per_step");
    at->job->leak_steps_left =
        field_has_number(at->line, "steps_left") ? field_count(at->line, "steps_left") : BF_UNKNOWN;
    at->job->leaks_in_pytorch = at->run->in_pytorch;
}

static void add_kill(summary *sum, const entry *at) {
    for (size_t i = 0; i < BF_COUNT(at->counts); i++) at->counts[i]->kills++;
    if (!keep_if_latest(&sum->last_kill, at, "message")) return;
    sum->killing_size = field_count(at->line, "size");
    sum->killing_slice = field_count(at->line, "slice");
}

static void add_stop(summary *sum, const entry *at) {
    if (!at->run->has_stop && sum->runs_without_stop > 0) sum->runs_without_stop--;
    at->run->has_stop = true;
}

static const struct {
    const char *event;
    void (*add)(summary *sum, const entry *at);
} events[] = {{"fault", add_fault},     {"step", add_step},          {"end", add_end},
              {"summary", add_summary}, {"leak", add_leak},          {"kill", add_kill},
              {"stop", add_stop},       {"exactness", add_exactness}};

static void add_event(summary *sum, const json_t *line, run_record *run) {
    int64_t steps_with_remedies = remedies_add(&sum->remedies, line, run);
    size_t event = 0;
    while (!field_equals(line, "event", events[event].event))
        if (++event == BF_COUNT(events)) return;
    job_row *job = find_job(sum, line, run->rank);
    bool looks_back = events[event].add == add_exactness;
    if (field_has_number(line, "index") && !looks_back)
        job->last_index = field_count(line, "index");
    if (field_has_number(line, "samples")) job->samples = field_count(line, "samples");
    const entry at = {line, run, job, {rank_counts(sum, run), &job->counts}};
    for (size_t i = 0; i < BF_COUNT(at.counts); i++)
        add_count(&at.counts[i]->steps_with_remedies, steps_with_remedies);
    events[event].add(sum, &at);
}

const run_record *summary_add(summary *sum, const json_t *line) {
    double time = field_seconds(line, "time");
    sum->first_time = sum->lines++ == 0 ? time : fmin(sum->first_time, time);
    sum->last_time = fmax(sum->last_time, time);
    run_record *run = follow_run(sum, line);
    add_event(sum, line, run);
    return run;
}

void summary_note_damage(summary *sum, const journal_reader *reader) {
    sum->damaged_lines += reader->damaged_lines;
    if (reader->damaged_lines > 0 && sum->damaged_count < MAX_DAMAGED_FILES)
        sum->damaged[sum->damaged_count++] =
            (damaged_file){reader->name, reader->damaged_lines, reader->first_damaged_line};
}

static int compare(int64_t left, int64_t right) {
    return (left > right) - (left < right);
}

static int by_rank(const void *left, const void *right) {
    return compare(((const rank_row *)left)->rank, ((const rank_row *)right)->rank);
}

static int most_faults_first(const void *left, const void *right) {
    return compare(((const cause_row *)right)->faults, ((const cause_row *)left)->faults);
}

static int by_rank_of_job(const void *left, const void *right) {
    return compare(((const job_row *)left)->rank, ((const job_row *)right)->rank);
}

void summary_finish(summary *sum) {
    qsort(sum->ranks, (size_t)sum->rank_count, sizeof *sum->ranks, by_rank);
    qsort(sum->causes, (size_t)sum->cause_count, sizeof *sum->causes, most_faults_first);
    if (sum->rank_count > 0)
        qsort(sum->jobs, (size_t)sum->job_count, sizeof *sum->jobs, by_rank_of_job);
    remedies_finish(&sum->remedies);
    /* The spare row sums several ranks, so what they share comes from the others. */
    tally_add_own(&sum->total, &sum->spare_rank);
    for (int i = 0; i < sum->rank_count; i++) tally_merge_rank(&sum->total, &sum->ranks[i].counts);
    tally_add(&sum->total, &sum->unranked);
}

bool summary_is_healthy(const summary *sum) {
    const tally *total = &sum->total;
    return total->faults[FAULT_SURPRISE] == 0 && total->recovered == tally_faults(total) &&
           tally_endings(total) == 0 && total->kills == 0 && total->leak_warnings == 0 &&
           total->inexact_steps == 0;
}
