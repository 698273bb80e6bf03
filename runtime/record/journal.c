#include "journal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/knowledge.h"
#include "core/status.h"
#include "diagnosis/findings.h"
#include "lines.h"
#include "messages.h"
#include "system/system.h"

enum { SUMMARY_SHARE = 32, MIN_SUMMARY_STEPS = 10, MAX_SUMMARY_STEPS = 1000 };

static const uint64_t NO_SUCH_HASH = 2;

/* Whether a step is worth writing shows only later, so its start is kept until then. */
typedef struct {
    bool is_planned, is_written, advised, strained, guarded, has_redone_update;
    int64_t size; /* like the plan's samples, from before any recount */
    bf_plan plan;
    bf_move_kind declined; /* the move that took the plan's place */
    bf_remedy_set remedies;
    bf_reading reading;
    bf_outcome reclaimed;
    double began_at, attempt_began_at;
} step_notes;

/* One job's commits that were not known to be exact, since the journal last counted them. */
typedef struct {
    int64_t inexact, unchecked;
    int64_t index; /* this and the cause are of the latest that was inexact, or else the latest */
    char name[BF_MAX_NAME_BYTES + 1];
    char cause[BF_MESSAGE_BYTES / 2];
} untold_steps;

struct bf_journal {
    bf_machine *machine;
    char run[17];
    int64_t steps, next_summary;
    bool is_last_step_untold;
    bf_reading latest_reading;
    step_notes notes;
    bf_job_record before;
    untold_steps untold[BF_MAX_JOBS];
    bf_lines lines;
};

static bf_lines *begin_line(bf_journal *journal, const char *event) {
    bf_lines *lines = &journal->lines;
    bf_lines_begin(lines);
    bf_lines_integer(lines, "v", BF_JOURNAL_VERSION);
    bf_lines_text(lines, "event", event);
    bf_lines_text(lines, "run", journal->run);
    bf_lines_seconds(lines, "time", bf_system_calendar_seconds());
    bf_lines_integer(lines, "steps", journal->steps);
    return lines;
}

static bf_lines *begin_step_line(bf_journal *journal, const char *event) {
    bf_lines *lines = begin_line(journal, event);
    bf_lines_text(lines, "name", journal->machine->step.job->name);
    bf_lines_integer(lines, "index", journal->machine->step.index);
    return lines;
}

/* A reader needs the knowledge again after a gap, and in a new file. */
static void resend_knowledge(bf_journal *journal) {
    bf_jobs *jobs = &journal->machine->jobs;
    for (int i = 0; i < jobs->count; i++) jobs->records[i].journaled = 0;
}

static void end_line(bf_journal *journal) {
    if (!bf_lines_end(&journal->lines)) resend_knowledge(journal);
}

static void add_known(bf_lines *lines, const char *key, int64_t value) {
    if (value >= 0) bf_lines_integer(lines, key, value);
}

static void add_memory(bf_lines *lines, const bf_reading *reading) {
    bf_lines_enter(lines, "memory", '{');
    add_known(lines, "free_bytes", reading->free_bytes);
    add_known(lines, "total_bytes", reading->total_bytes);
    add_known(lines, "held_bytes", reading->held_bytes);
    add_known(lines, "other_bytes", reading->other_bytes);
    if (reading->of_host) bf_lines_boolean(lines, "of_host", true);
    bf_lines_leave(lines, '}');
}

/* An empty set is left out. */
static void add_remedies(bf_journal *journal, const char *key, bf_remedy_set remedies) {
    const bf_remedy_names *names = &journal->machine->offers.names;
    if (remedies.bits == 0) return;
    bf_lines_enter(&journal->lines, key, '{');
    for (int i = 0; i < names->count; i++)
        if (remedies.levels[i] > 0)
            bf_lines_integer(&journal->lines, names->items[i], remedies.levels[i]);
    bf_lines_leave(&journal->lines, '}');
}

static void add_offers(bf_lines *lines, const bf_offers *offers) {
    if (offers->names.count == 0) return;
    bf_lines_enter(lines, "offers", '[');
    for (int i = 0; i < offers->names.count; i++) {
        bf_lines_enter(lines, NULL, '{');
        bf_lines_text(lines, "name", offers->names.items[i]);
        bf_lines_integer(lines, "cost_permille", offers->items[i].cost_permille);
        bf_lines_integer(lines, "flags", offers->items[i].flags);
        bf_lines_text(lines, "unit", offers->items[i].unit);
        bf_lines_leave(lines, '}');
    }
    bf_lines_leave(lines, ']');
}

static void add_settings(bf_lines *lines, const bf_machine *machine) {
    const bf_options *options = machine->options;
    bf_lines_integer(lines, "model", BF_MODEL_VERSION);
    add_offers(lines, &machine->offers);
    char number[BF_NUMBER_BYTES];
    bf_lines_enter(lines, "options", '{');
    for (size_t i = 0; bf_option_at(i); i++)
        bf_lines_text(lines, bf_option_at(i)->name, bf_options_show(options, i, number));
    bf_lines_leave(lines, '}');
}

static void add_observations(bf_lines *lines, const char *key,
                             const bf_observations *observations) {
    bf_lines_enter(lines, key, '[');
    for (int i = 0; i < observations->count; i++) {
        int64_t parts[BF_OBSERVATION_PARTS];
        int count = bf_observation_split(&observations->items[i], parts);
        bf_lines_enter(lines, NULL, '[');
        for (int part = 0; part < count; part++) bf_lines_integer(lines, NULL, parts[part]);
        bf_lines_leave(lines, ']');
    }
    bf_lines_leave(lines, ']');
}

static void add_knowledge(bf_lines *lines, const bf_job_record *job) {
    bf_lines_enter(lines, "knowledge", '{');
    for (const bf_field *field = bf_deciding_counts; field->name; field++)
        if (*bf_count_in(job, field) != 0)
            bf_lines_integer(lines, field->name, *bf_count_in(job, field));
    for (const bf_field *field = bf_observation_lists; field->name; field++)
        if (field->storage == BF_ALWAYS_STORED || bf_observations_in(job, field)->count > 0)
            add_observations(lines, field->name, bf_observations_in(job, field));
    bf_lines_leave(lines, '}');
}

static void add_detail(bf_journal *journal) {
    char detail[BF_MESSAGE_BYTES];
    bf_findings_describe(&journal->machine->step, detail);
    bf_lines_text(&journal->lines, "detail", detail);
}

static void add_verdict(bf_lines *lines, bf_verdict verdict) {
    bf_lines_text(lines, "verdict", bf_slicing_names[verdict.slicing]);
    if (verdict.multiple != 0) bf_lines_integer(lines, "multiple", verdict.multiple);
}

static void add_exactness(bf_lines *lines, const bf_step_state *step) {
    if (step->status == BF_OK && bf_step_exactness(step) != BF_UNCHECKED)
        bf_lines_boolean(lines, "exact", bf_step_exactness(step) == BF_EXACT);
}

static void add_sizes(bf_lines *lines, const bf_request *request) {
    if (!request->sizes) return;
    bf_lines_enter(lines, "sizes", '[');
    for (int64_t i = 0; i < request->samples && request->samples <= BF_MAX_JOURNALED_SIZES; i++)
        bf_lines_integer(lines, NULL, request->sizes[i]);
    bf_lines_leave(lines, ']');
}

static void write_step_once(bf_journal *journal) {
    step_notes *notes = &journal->notes;
    if (notes->is_written) return;
    notes->is_written = true;
    const bf_request *request = &journal->machine->step.request;
    bf_lines *lines = begin_step_line(journal, "step");
    bf_lines_integer(lines, "samples", notes->is_planned ? notes->plan.samples : request->samples);
    bf_lines_integer(lines, "size", notes->is_planned ? notes->size : request->size);
    add_sizes(lines, request);
    bf_lines_integer(lines, "min_slice", request->min_slice);
    bf_lines_boolean(lines, "evaluates", request->evaluates);
    bf_lines_boolean(lines, "across_ranks", request->across_ranks);
    if (request->in_lockstep) bf_lines_boolean(lines, "in_lockstep", true);
    if (request->verdict.slicing != BF_SLICING_UNCHECKED || request->verdict.multiple != 0)
        add_verdict(lines, request->verdict);
    if (request->checks) bf_lines_boolean(lines, "checks", true);
    bf_lines_integer(lines, "slice", notes->plan.slice);
    bf_lines_integer(lines, "slices", notes->plan.slices);
    add_remedies(journal, "offered", request->levels);
    add_remedies(journal, "remedies", notes->remedies);
    if (notes->declined != BF_MOVE_NONE)
        bf_lines_text(lines, "move", bf_move_names[notes->declined]);
    bf_lines_boolean(lines, "advised", notes->advised || notes->declined != BF_MOVE_NONE);
    bf_lines_integer(lines, "search_step", journal->before.search.step);
    add_memory(lines, &notes->reading);
    uint64_t *journaled = &journal->machine->step.job->journaled;
    uint64_t hash = bf_knowledge_hash(&journal->before);
    if (hash != *journaled) add_knowledge(lines, &journal->before);
    *journaled = hash;
    end_line(journal);
}

static void write_fault(bf_journal *journal, const char *detail) {
    const bf_step_state *step = &journal->machine->step;
    const bf_fault *fault = &step->fault;
    journal->notes.has_redone_update |= fault->in_update;
    bf_lines *lines = begin_step_line(journal, "fault");
    bf_lines_integer(lines, "attempt", step->attempts);
    bf_lines_text(lines, "status", bf_status_name(fault->status));
    bf_lines_boolean(lines, "suspect", fault->suspect);
    bf_lines_boolean(lines, "in_update", fault->in_update);
    if (fault->in_check) bf_lines_boolean(lines, "in_check", true);
    if (bf_step_is_torn(step)) bf_lines_boolean(lines, "torn", true);
    bf_lines_boolean(lines, "probe", fault->was_probe);
    bf_lines_boolean(lines, "drill", fault->is_drill);
    bf_lines_integer(lines, "slice", fault->slice);
    bf_lines_integer(lines, "first", fault->first);
    bf_lines_integer(lines, "count", fault->count);
    add_remedies(journal, "remedies", fault->remedies);
    add_remedies(journal, "failed_remedies", fault->failed_remedies);
    if (fault->failed_remedies.bits != 0 && detail) bf_lines_text(lines, "message", detail);
    bf_lines_text(lines, "reclaim", bf_reclaim_names[step->reclaim]);
    if (journal->notes.reclaimed.is_alone) bf_lines_boolean(lines, "alone", true);
    bf_lines_boolean(lines, "freed_own_cache", journal->notes.reclaimed.freed_own_cache);
    bf_lines_boolean(lines, "freed_allocator_cache",
                     journal->notes.reclaimed.freed_allocator_cache);
    add_memory(lines, &journal->notes.reclaimed.reading);
    bf_lines_text(lines, "move", bf_move_names[step->move.kind]);
    if (step->move.slice > 0) bf_lines_integer(lines, "next_slice", step->move.slice);
    add_remedies(journal, "next_remedies", step->move.remedies);
    if (step->move.kind == BF_MOVE_WAIT)
        bf_lines_seconds(lines, "wait_seconds", step->wait_seconds);
    bf_lines_boolean(lines, "advised", step->advised);
    double now = bf_system_seconds();
    bf_lines_seconds(lines, "lost_seconds", now - journal->notes.attempt_began_at);
    journal->notes.attempt_began_at = now;
    bf_lines_text(lines, "cause", bf_cause_name(step->diagnosis.cause));
    add_detail(journal);
    end_line(journal);
}

static void write_verdict(bf_journal *journal) {
    const bf_step_state *step = &journal->machine->step;
    bf_lines *lines = begin_step_line(journal, "verdict");
    bf_lines_integer(lines, "attempt", step->attempts);
    add_verdict(lines, step->verdict);
    if (bf_step_slice_exactness(step) != BF_EXACT)
        bf_lines_text(lines, "detail", bf_messages_verdict_cause(step));
    bf_lines_integer(lines, "samples", step->request.samples);
    bf_lines_integer(lines, "size", step->request.size);
    bf_lines_integer(lines, "slice", step->plan.slice);
    add_remedies(journal, "remedies", step->batch.remedies);
    if (step->is_declined) bf_lines_text(lines, "move", bf_move_names[step->move.kind]);
    bf_lines_boolean(lines, "advised", step->advised || step->is_declined);
    end_line(journal);
}

static void write_redo(bf_journal *journal) {
    const bf_step_state *step = &journal->machine->step;
    bf_lines *lines = begin_step_line(journal, "redo");
    bf_lines_integer(lines, "attempt", step->attempts);
    bf_lines_integer(lines, "first", step->first);
    bf_lines_integer(lines, "count", step->count);
    journal->notes.attempt_began_at = bf_system_seconds();
    end_line(journal);
}

static void write_untold(bf_journal *journal, untold_steps *untold) {
    if (untold->inexact == 0 && untold->unchecked == 0) return;
    bf_lines *lines = begin_line(journal, "exactness");
    bf_lines_text(lines, "name", untold->name);
    bf_lines_integer(lines, "index", untold->index);
    bf_lines_integer(lines, "inexact_steps", untold->inexact);
    bf_lines_integer(lines, "unchecked_steps", untold->unchecked);
    bf_lines_text(lines, "detail", untold->cause);
    untold->inexact = untold->unchecked = 0;
    end_line(journal);
}

static void write_all_untold(bf_journal *journal) {
    for (int i = 0; i < BF_MAX_JOBS; i++) write_untold(journal, &journal->untold[i]);
}

/* Most wait for a summary, so that a run of such steps does not take a line for each. */
static void count_commit(bf_journal *journal) {
    const bf_step_state *step = &journal->machine->step;
    if (bf_step_exactness(step) == BF_EXACT) return;
    bool is_inexact = bf_step_exactness(step) == BF_INEXACT;
    untold_steps *untold = &journal->untold[step->job - journal->machine->jobs.records];
    if (strcmp(untold->name, step->job->name) != 0) {
        write_untold(journal, untold);
        memcpy(untold->name, step->job->name, sizeof untold->name);
    }
    ++*(is_inexact ? &untold->inexact : &untold->unchecked);
    if (!is_inexact && untold->inexact > 0) return;
    untold->index = step->index;
    const char *cause = bf_messages_verdict_cause(step);
    if (strcmp(untold->cause, cause) != 0)
        snprintf(untold->cause, sizeof untold->cause, "%s", cause);
    if (is_inexact && journal->notes.is_written) write_untold(journal, untold);
}

static void write_leak(bf_journal *journal) {
    const bf_diagnosis *leak = &journal->machine->step.diagnosis;
    bf_lines *lines = begin_step_line(journal, "leak");
    bf_lines_integer(lines, "bytes_per_step", leak->bytes_per_step);
    add_known(lines, "steps_left", leak->steps_left);
    add_detail(journal);
    add_memory(lines, &leak->reading);
    end_line(journal);
}

static void write_end(bf_journal *journal, const char *detail) {
    const bf_step_state *step = &journal->machine->step;
    bf_lines *lines = begin_step_line(journal, "end");
    bf_lines_integer(lines, "samples", step->request.samples);
    bf_lines_text(lines, "status", bf_status_name(step->status));
    bf_lines_integer(lines, "slice", step->plan.slice);
    bf_lines_integer(lines, "slices", step->plan.slices);
    add_remedies(journal, "remedies", step->batch.remedies);
    add_exactness(lines, step);
    if (journal->notes.guarded) bf_lines_boolean(lines, "undoable", true);
    bf_lines_integer(lines, "attempts", step->attempts);
    bf_lines_boolean(lines, "strained", journal->notes.strained);
    bf_lines_seconds(lines, "seconds", bf_system_seconds() - journal->notes.began_at);
    if (step->is_timed) bf_lines_integer(lines, "timed_microseconds", step->microseconds);
    bf_lines_seconds(lines, "waited_seconds", step->waited_seconds);
    if (step->status != BF_OK) {
        char message[BF_EXPLANATION_BYTES];
        bf_messages_explain(lines->log, step, detail, message, sizeof message);
        bf_lines_text(lines, "message", message);
    }
    /* A replay cannot tell how far a step that failed had come, or if a redone one had strained. */
    bool is_replayable = step->status == BF_OK && !journal->notes.has_redone_update &&
                         step->attempts == step->faults + 1;
    if (step->job->journaled != 0)
        step->job->journaled = is_replayable ? bf_knowledge_hash(step->job) : NO_SUCH_HASH;
    end_line(journal);
}

static void write_summary(bf_journal *journal) {
    const bf_step_state *step = &journal->machine->step;
    journal->is_last_step_untold = false;
    int64_t interval = bf_max(journal->steps / SUMMARY_SHARE, MIN_SUMMARY_STEPS);
    journal->next_summary = journal->steps + bf_min(interval, MAX_SUMMARY_STEPS);
    bf_lines *lines = begin_step_line(journal, "summary");
    bf_lines_integer(lines, "samples", step->request.samples);
    bf_lines_integer(lines, "size", step->request.size);
    bf_lines_integer(lines, "slice", step->plan.slice);
    add_remedies(journal, "remedies", step->batch.remedies);
    add_exactness(lines, step);
    add_memory(lines, &journal->latest_reading);
    end_line(journal);
    write_all_untold(journal);
}

void bf_journal_begin_step(bf_journal *journal, const bf_job_record *job) {
    double now = bf_system_seconds();
    journal->notes = (step_notes){.began_at = now, .attempt_began_at = now};
    bf_knowledge_copy(&journal->before, job);
    journal->before.search.step = job->search.step;
}

void bf_journal_note_outcome(bf_journal *journal, const bf_outcome *outcome) {
    const bf_step_state *step = &journal->machine->step;
    step_notes *notes = &journal->notes;
    bf_action action = journal->machine->action;
    if (action == BF_PREPARE && !notes->is_planned) {
        notes->is_planned = true;
        notes->size = step->request.size;
        notes->plan = step->plan;
        notes->remedies = step->batch.remedies;
        notes->advised = step->advised;
        notes->declined = step->is_declined ? step->move.kind : BF_MOVE_NONE;
        notes->reading = step->reading;
    }
    /* Evaluation keeps the slices that are done. */
    bool restarts_clock = action == BF_WAIT || (action == BF_PREPARE && step->first > 0);
    if (restarts_clock) notes->attempt_began_at = bf_system_seconds();
    if (action == BF_RUN_SLICE) notes->strained = outcome->strained;
    if (action == BF_UPDATE) notes->guarded = outcome->undoable;
    bool has_read = action == BF_SURVEY || action == BF_MEASURE || action == BF_RECLAIM;
    if (has_read &&
        (outcome->reading.held_bytes != BF_UNKNOWN || outcome->reading.free_bytes != BF_UNKNOWN))
        journal->latest_reading = outcome->reading;
    if (action == BF_RECLAIM) notes->reclaimed = *outcome;
}

void bf_journal_note_event(bf_journal *journal, bf_event event, const char *detail) {
    if (event == BF_EVENT_LEAKING) {
        write_leak(journal);
        return;
    }
    write_step_once(journal);
    if (event == BF_EVENT_FAULT) write_fault(journal, detail);
    if (event == BF_EVENT_VERDICT) write_verdict(journal);
    if (event == BF_EVENT_DOUBTED) write_redo(journal);
}

void bf_journal_end_step(bf_journal *journal, const char *detail) {
    const bf_step_state *step = &journal->machine->step;
    /* Beyond the table's size, every step could be its job's first. */
    bool is_first = step->job->journaled == 0 && journal->machine->jobs.count < BF_MAX_JOBS;
    if (is_first || step->status != BF_OK || journal->notes.strained) write_step_once(journal);
    journal->steps += step->status == BF_OK;
    if (journal->notes.is_written) write_end(journal, detail);
    if (step->status == BF_OK) count_commit(journal);
    journal->is_last_step_untold = !journal->notes.is_written;
    if (step->status == BF_OK && journal->steps >= journal->next_summary) write_summary(journal);
}

void bf_journal_note_options(bf_journal *journal) {
    add_settings(begin_line(journal, "options"), journal->machine);
    end_line(journal);
}

void bf_journal_note_kill(bf_journal *journal, const char *name, bf_load load) {
    bf_lines *lines = begin_line(journal, "kill");
    bf_lines_text(lines, "name", name);
    bf_lines_integer(lines, "size", load.size);
    bf_lines_integer(lines, "slice", load.slice);
    add_remedies(journal, "remedies", load.remedies);
    end_line(journal);
}

static void write_start(bf_journal *journal) {
    bf_lines *lines = begin_line(journal, "start");
    bf_lines_text(lines, "library", bf_version());
    bf_lines_text(lines, "host", lines->log->host);
    bf_lines_integer(lines, "pid", lines->process);
    if (lines->log->ranks->count > 1) {
        bf_lines_integer(lines, "rank", lines->log->ranks->rank);
        bf_lines_integer(lines, "ranks", lines->log->ranks->count);
    }
    add_settings(lines, journal->machine);
    end_line(journal);
}

bf_status bf_journal_open(const char *path, bf_machine *machine, const bf_log *log,
                          bf_journal **opened, bf_error *error) {
    bf_journal *journal = calloc(1, sizeof *journal);
    if (!journal) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for the journal");
    if (bf_lines_open(&journal->lines, path, log, error) != BF_OK) {
        free(journal);
        return BF_INVALID_ARGUMENT;
    }
    journal->machine = machine;
    journal->latest_reading = BF_NO_READING;
    snprintf(journal->run, sizeof journal->run, "%016" PRIx64, bf_system_unique(journal));
    resend_knowledge(journal);
    write_start(journal);
    *opened = journal;
    return BF_OK;
}

void bf_journal_close(bf_journal *journal) {
    if (!journal) return;
    if (journal->is_last_step_untold) write_summary(journal);
    write_all_untold(journal);
    bf_lines_end(begin_line(journal, "stop"));
    bf_lines_close(&journal->lines);
    free(journal);
}
