#include "recording.h"

#include <math.h>
#include <string.h>

#include "core/plan.h"
#include "journal/fields.h"
#include "replay/restore.h"

/* So that a load cannot overflow. */
static const int64_t MAX_SAMPLES = INT64_C(1) << 24;
static const int64_t MAX_SIZE = INT64_C(1) << 38;

static void note_offers(recording *record, const json_t *line) {
    if (!json_object_get(line, "offers")) return;
    bf_options options;
    bf_options_init(&options);
    recorded_offers run = {.run = field_hash(line, "run", 0)};
    if (!restore_offers(line, &options, &run.offers)) return;
    run.offers.levels = BF_NO_REMEDIES; /* each job's steps state their own */
    record->offers[record->starts_with_offers++ % MAX_RECORDED_JOBS] = run;
}

static savings find_savings(const recording *record, const json_t *line) {
    uint64_t run = field_hash(line, "run", 0);
    for (int64_t i = 0; i < bf_min(record->starts_with_offers, MAX_RECORDED_JOBS); i++)
        if (record->offers[i].run == run)
            return savings_assume(&record->offers[i].offers, &record->given);
    return (savings){0};
}

/* The job is offered the highest level that any line gives. */
static bf_remedy_set take_levels(recorded_job *job, const json_t *line, const char *key) {
    bf_offers *offers = &job->steps.remedies.offers;
    bf_remedy_set levels = restore_remedies(line, key, offers);
    offers->levels = bf_remedies_joined(offers->levels, levels);
    return levels;
}

static double memory_left(recorded_job *job, const json_t *line, work kind) {
    bf_remedy_set remedies = take_levels(job, line, "remedies");
    return savings_memory_left(&job->steps.remedies, remedies, kind);
}

static recorded_job *find_job(recording *record, const json_t *line) {
    uint64_t key = field_hash(line, "name", field_hash(line, "run", 0));
    for (int i = record->count - 1; i >= 0; i--)
        if (record->jobs[i].key == key) return &record->jobs[i];
    record->is_cut_short |= record->count == MAX_RECORDED_JOBS;
    if (record->is_cut_short) return NULL;
    recorded_job *job = &record->jobs[record->count++];
    *job = (recorded_job){.key = key, .steps.remedies = find_savings(record, line)};
    excerpt name = field_excerpt(line, "name");
    memcpy(job->steps.name, name.bytes, (size_t)bf_min((int64_t)name.length, BF_MAX_NAME_BYTES));
    return job;
}

/* Its samples are 0 if the line has none that can be simulated. */
static trace_step batch_of(const json_t *line) {
    int64_t samples = field_count(line, "samples");
    return (trace_step){samples <= MAX_SAMPLES ? samples : 0,
                        .size = bf_min(field_count(line, "size"), MAX_SIZE)};
}

static double load_of(recorded_job *job, const json_t *line, const trace_step *batch) {
    int64_t load = bf_min(field_count(line, "slice"), batch->samples) * trace_sample_load(batch);
    return (double)load * memory_left(job, line, track_work(&job->steps));
}

/* An update that has failed has just the room that it took when it passed. */
static double update_room_of(recorded_job *job, const json_t *line) {
    double left = memory_left(job, line, WORK_UPDATE);
    job->is_update_short &= left < 1;
    return job->is_update_short ? left : 0;
}

static double smaller_failure(double left, double right) {
    return left == 0 || right == 0 ? left + right : fmin(left, right);
}

static bool is_consistent(evidence seen) {
    return seen.smallest_failure == 0 || seen.largest_fit < seen.smallest_failure;
}

static void close_period(recorded_job *job) {
    for (; job->period_start < job->steps.count; job->period_start++)
        job->steps.stretches[job->period_start].batch.room = job->period.largest_fit;
}

static void weigh(recorded_job *job, evidence seen) {
    evidence both = {fmax(job->period.largest_fit, seen.largest_fit),
                     smaller_failure(job->period.smallest_failure, seen.smallest_failure)};
    if (!is_consistent(both)) close_period(job);
    job->period = is_consistent(both) ? both : seen;
}

static void append(recording *record, recorded_job *job, stretch more) {
    int64_t allowed =
        bf_min(record->steps_left, record->samples_left / bf_max(more.batch.samples, 1));
    if (record->stretches == MAX_STRETCHES) allowed = 0;
    record->is_cut_short |= more.steps > allowed;
    more.steps = bf_min(more.steps, allowed);
    if (more.steps == 0) return;
    record->steps_left -= more.steps;
    record->samples_left -= more.steps * more.batch.samples;
    record->stretches++;
    track_append(&job->steps, more);
}

/* The steps that the journal leaves out are taken to be like the last that committed. */
static void reach(recording *record, recorded_job *job, int64_t index) {
    if (job->last_batch.samples > 0 && index - 1 > job->last_index)
        append(record, job, (stretch){index - 1 - job->last_index, .batch = job->last_batch});
    job->last_index = index;
}

static bool says_samples_meet(const json_t *line) {
    return restore_verdict(line).slicing >= BF_SLICING_INEXACT;
}

static void add_step(recording *record, recorded_job *job, const json_t *line) {
    job->open_batch = batch_of(line);
    job->open_batch.samples_meet = says_samples_meet(line);
    job->open_index = job->open_batch.samples > 0 ? field_count(line, "index") : 0;
    job->seen = (evidence){0, 0};
    job->failure_before_wait = 0;
    job->steps.min_slice = bf_min(field_count(line, "min_slice"), MAX_SAMPLES);
    job->steps.evaluates = field_is_true(line, "evaluates");
    take_levels(job, line, "offered");
    if (job->open_index > job->last_index) reach(record, job, job->open_index);
}

static bool is_of_open_step(const recorded_job *job, const json_t *line) {
    return job->open_index > 0 && field_count(line, "index") == job->open_index;
}

static void add_verdict(recording *record, recorded_job *job, const json_t *line) {
    trace_step batch = batch_of(line);
    if (!is_of_open_step(job, line) || batch.samples == 0) return;
    if (batch.samples != job->open_batch.samples) job->seen = (evidence){0, 0};
    job->open_batch = batch;
    job->open_batch.samples_meet = says_samples_meet(line);
}

/* Faults of the drill, of a remedy and of the update say nothing about the room for slices. */
static void add_fault(recording *record, recorded_job *job, const json_t *line) {
    if (!is_of_open_step(job, line)) return;
    if (field_is_true(line, "drill") || field_levels(line, "failed_remedies").count > 0) return;
    job->is_update_short |= field_is_true(line, "in_update");
    if (field_is_true(line, "in_update")) return;
    double *failure = &job->seen.smallest_failure;
    *failure = smaller_failure(*failure, load_of(job, line, &job->open_batch));
    if (field_equals(line, "move", "wait")) job->failure_before_wait = *failure;
}

static void add_end(recording *record, recorded_job *job, const json_t *line) {
    if (!is_of_open_step(job, line)) return;
    job->open_index = 0;
    stretch step = {1, job->open_batch,
                    .outlives_give_up = field_equals(line, "status", "gave_up")};
    if (field_equals(line, "status", "ok")) {
        job->seen.largest_fit = load_of(job, line, &step.batch);
        step.batch.update_room = update_room_of(job, line);
        job->last_batch = step.batch;
    } else if (!step.outlives_give_up && !field_equals(line, "status", "skipped")) {
        return;
    }
    bool waiting_helped =
        !is_consistent((evidence){job->seen.largest_fit, job->failure_before_wait});
    if (waiting_helped) step.blocked_seconds = field_seconds(line, "waited_seconds");
    if (!is_consistent(job->seen)) job->seen.smallest_failure = 0;
    weigh(job, job->seen);
    append(record, job, step);
}

static void add_summary(recording *record, recorded_job *job, const json_t *line) {
    trace_step batch = batch_of(line);
    int64_t index = field_count(line, "index");
    if (index <= job->last_index || load_of(job, line, &batch) == 0) return;
    batch.update_room = update_room_of(job, line);
    batch.samples_meet = job->last_batch.samples_meet;
    reach(record, job, index);
    job->last_batch = batch;
    weigh(job, (evidence){load_of(job, line, &batch), 0});
    append(record, job, (stretch){1, .batch = batch});
}

static const struct {
    const char *event;
    void (*add)(recording *record, recorded_job *job, const json_t *line);
} events[] = {{"step", add_step},
              {"verdict", add_verdict},
              {"fault", add_fault},
              {"end", add_end},
              {"summary", add_summary}};

void recording_read(recording *record, journal_reader *reader) {
    for (const json_t *line; !record->is_cut_short && (line = journal_next(reader));) {
        if (field_equals(line, "event", "start")) note_offers(record, line);
        for (size_t i = 0; i < BF_COUNT(events); i++) {
            if (!field_equals(line, "event", events[i].event)) continue;
            recorded_job *job = find_job(record, line);
            if (job) events[i].add(record, job, line);
        }
    }
    for (int i = 0; i < record->count; i++) close_period(&record->jobs[i]);
}

void recording_clear(recording *record) {
    while (record->count > 0) track_free(&record->jobs[--record->count].steps);
}
