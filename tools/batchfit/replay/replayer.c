#include "replayer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "journal/fields.h"
#include "restore.h"

enum { MAX_RUNS = 16, MAX_SLICES = 1 << 16 };

typedef struct {
    uint64_t id;
    int64_t used_at;
    bool has_options, in_step, is_torn;
    int64_t index;  /* of that step */
    bf_move advice; /* the policy's recorded answer to what the machine asks next */
    char name[20];
    int64_t sizes[BF_MAX_JOURNALED_SIZES];
    bf_options options;
    bf_machine machine;
} run;

typedef struct {
    const journal_reader *reader;
    replay_tally tally;
    run *runs[MAX_RUNS];
} replayer;

static bf_move advise(void *context, const bf_step_state *step, bf_move suggested) {
    return ((run *)context)->advice;
}

/* With too many runs open, the one that was quiet longest makes way. */
static run *find_run(replayer *self, const json_t *line) {
    uint64_t id = field_hash(line, "run", 0);
    run **place = self->runs;
    for (run **each = self->runs; each < self->runs + MAX_RUNS; each++) {
        if (*each && (*each)->id == id) return *each;
        if (*place && (!*each || (*each)->used_at < (*place)->used_at)) place = each;
    }
    if (!json_object_get(line, "options")) return NULL;
    free(*place);
    run *added = *place = allocate(1, sizeof *added);
    added->id = id;
    added->machine.options = &added->options;
    added->machine.adviser = (bf_adviser){added, advise, .on_oom = advise};
    return added;
}

/* The job's `journaled` says here whether its knowledge is that of the recorded run. */
static void leave_step(run *each) {
    if (each->in_step) each->machine.step.job->journaled = false;
    each->in_step = false;
}

static void compare(replayer *self, run *each, bool is_same) {
    self->tally.same += is_same;
    if (is_same) return;
    if (self->tally.different++ == 0) self->tally.first_different_line = self->reader->line_number;
    leave_step(each);
}

static bool can_follow(replayer *self, run *each, bool has_all_lines) {
    if (has_all_lines && each->machine.step.plan.slices <= MAX_SLICES) return true;
    self->tally.steps_left_out++;
    leave_step(each);
    return false;
}

/* A check that has no line of its own has left the verdict as it was. */
static bf_action answer(run *each, bf_outcome outcome) {
    outcome.undoable = !each->is_torn;
    if (outcome.samples == 0) outcome.verdict = each->machine.step.verdict;
    return bf_machine_report(&each->machine, &outcome);
}

static bf_action succeed(run *each) {
    return answer(each, (bf_outcome){.reading = BF_NO_READING});
}

static bool restore_job(run *each, const json_t *line) {
    snprintf(each->name, sizeof each->name, "%" PRIx64, field_hash(line, "name", 0));
    bf_job_record *job = bf_jobs_use(&each->machine.jobs, each->name);
    if (json_object_get(line, "knowledge")) job->journaled = restore_knowledge(line, job);
    each->index = field_count(line, "index");
    job->steps_begun = each->index - 1;
    job->search.step = field_count(line, "search_step");
    return job->journaled;
}

/* Gives the attempt that the line names. The policy's answer, if there was one, is that attempt or
 * the move that took its place. */
static bf_move expect_attempt(run *each, const json_t *line) {
    bf_move recorded = {BF_MOVE_TRY, field_count(line, "slice"),
                        restore_remedies(line, "remedies", &each->machine.offers)};
    each->advice = restore_move(line, &each->machine.offers);
    if (each->advice.kind == BF_MOVE_NONE && field_is_true(line, "advised"))
        each->advice = recorded;
    return recorded;
}

static void compare_attempt(replayer *self, run *each, bf_move recorded) {
    bf_step_state *step = &each->machine.step;
    /* The policy's own figure is lost where it led to the suggested plan. */
    if (each->advice.kind == BF_MOVE_TRY && !step->advised) step->ladder.ceiling = step->plan.slice;
    bool ends_alike = each->advice.kind >= BF_MOVE_SKIP
                          ? step->is_declined && step->move.kind == each->advice.kind
                          : !step->is_declined;
    compare(self, each, ends_alike && bf_moves_match(bf_step_attempt(step), recorded));
}

static void begin_step(replayer *self, run *each, const json_t *line) {
    leave_step(each);
    bf_request request = {each->name,
                          field_count(line, "samples"),
                          field_count(line, "size"),
                          field_count(line, "min_slice"),
                          field_is_true(line, "evaluates"),
                          .across_ranks = field_is_true(line, "across_ranks"),
                          .levels = restore_remedies(line, "offered", &each->machine.offers),
                          .verdict = restore_verdict(line),
                          .checks = field_is_true(line, "checks")};
    int64_t slice = field_count(line, "slice");
    /* In lockstep, what runs depends on the other ranks too. */
    if (!each->has_options || !restore_job(each, line) || slice == 0 ||
        field_is_true(line, "in_lockstep") || bf_request_check(&request, "", NULL) != BF_OK ||
        !restore_sizes(line, &request, each->sizes)) {
        if (each->has_options) bf_jobs_use(&each->machine.jobs, each->name)->journaled = false;
        self->tally.steps_left_out++;
        return;
    }
    each->in_step = true;
    /* The line itself says whether a stop reached this step. */
    each->machine.stop = (bf_stop){0};
    bf_move recorded = expect_attempt(each, line);
    for (bf_action action = bf_machine_begin(&each->machine, &request); action != BF_PREPARE;)
        action = answer(each, (bf_outcome){.reading = restore_reading(line)});
    compare_attempt(self, each, recorded);
}

static bool is_where_it_failed(const run *each, const json_t *line) {
    const bf_machine *machine = &each->machine;
    if (field_is_true(line, "drill")) return false;
    if (field_is_true(line, "in_check")) return machine->action == BF_CHECK;
    if (!field_is_true(line, "in_update"))
        return machine->action == BF_RUN_SLICE && machine->step.first == field_count(line, "first");
    return machine->step.phase == BF_PHASE_UPDATE &&
           machine->action == (machine->step.request.across_ranks ? BF_AGREE : BF_UPDATE);
}

static bool is_under_way(bf_action action) {
    return action != BF_ROLL_BACK && action != BF_FINISH && action != BF_GIVE_UP;
}

static bool reach_attempt(replayer *self, run *each, int64_t attempt) {
    if (each->machine.action == BF_WAIT) succeed(each);
    return can_follow(self, each, attempt == each->machine.step.attempts);
}

static void meet_verdict(replayer *self, run *each, const json_t *line) {
    if (!reach_attempt(self, each, field_count(line, "attempt"))) return;
    bf_outcome checked = {.verdict = restore_verdict(line),
                          .samples = field_count(line, "samples"),
                          .size = field_count(line, "size")};
    if (each->machine.action == BF_PREPARE) succeed(each);
    if (each->machine.action != BF_CHECK || checked.samples < 1 ||
        checked.samples > BF_MAX_SAMPLES) {
        compare(self, each, false);
        return;
    }
    bf_move recorded = expect_attempt(each, line);
    answer(each, checked);
    compare_attempt(self, each, recorded);
}

static void meet_redo(replayer *self, run *each, const json_t *line) {
    if (!reach_attempt(self, each, field_count(line, "attempt"))) return;
    bf_action action = each->machine.action;
    while (is_under_way(action))
        action = is_where_it_failed(each, line) ? answer(each, (bf_outcome){.redo = true})
                                                : succeed(each);
    if (action != BF_ROLL_BACK || each->machine.step.fault.status != BF_OK)
        compare(self, each, false);
    else
        succeed(each);
}

static void meet_fault(replayer *self, run *each, const json_t *line) {
    const bf_step_state *step = &each->machine.step;
    if (!reach_attempt(self, each, field_count(line, "attempt"))) return;
    bf_outcome failure = {restore_fault_status(line), .suspect = field_is_true(line, "suspect"),
                          .failed_remedies =
                              restore_remedies(line, "failed_remedies", &each->machine.offers)};
    each->is_torn = field_is_true(line, "torn");
    bf_action action = each->machine.action;
    while (is_under_way(action))
        action = is_where_it_failed(each, line) ? answer(each, failure) : succeed(each);
    bool has_failed = action == BF_ROLL_BACK && succeed(each) == BF_RECLAIM;
    bf_move recorded = restore_move(line, &each->machine.offers);
    each->advice = field_is_true(line, "advised") ? recorded : (bf_move){.kind = BF_MOVE_NONE};
    if (has_failed)
        answer(each,
               (bf_outcome){.freed_own_cache = field_is_true(line, "freed_own_cache"),
                            .freed_allocator_cache = field_is_true(line, "freed_allocator_cache"),
                            .is_alone = field_is_true(line, "alone"),
                            .reading = restore_reading(line)});
    compare(self, each, has_failed && bf_moves_match(step->move, recorded));
}

static void end_step(replayer *self, run *each, const json_t *line) {
    const bf_step_state *step = &each->machine.step;
    if (!field_equals(line, "status", "ok")) {
        leave_step(each);
        return;
    }
    if (!reach_attempt(self, each, field_count(line, "attempts"))) return;
    bf_outcome success = {.strained = field_is_true(line, "strained"),
                          .microseconds = field_count(line, "timed_microseconds")};
    bf_action action = each->machine.action;
    while (is_under_way(action)) action = answer(each, success);
    if (action == BF_FINISH && step->plan.slice == field_count(line, "slice"))
        each->in_step = false;
    else
        compare(self, each, false);
}

static void take_line(replayer *self, const json_t *line) {
    run *each = find_run(self, line);
    bool begins = field_equals(line, "event", "step");
    self->tally.steps_left_out += !each && begins;
    if (!each) return;
    each->used_at = self->reader->line_number;
    bool continues = each->in_step && field_count(line, "index") == each->index;
    if (json_object_get(line, "options")) {
        leave_step(each);
        each->machine.lacks_model = field_count(line, "model") == 0;
        each->has_options = restore_options(line, &each->options) &&
                            restore_offers(line, &each->options, &each->machine.offers);
    } else if (begins) {
        begin_step(self, each, line);
    } else if (continues && field_equals(line, "event", "fault")) {
        meet_fault(self, each, line);
    } else if (continues && field_equals(line, "event", "verdict")) {
        meet_verdict(self, each, line);
    } else if (continues && field_equals(line, "event", "redo")) {
        meet_redo(self, each, line);
    } else if (continues && field_equals(line, "event", "end")) {
        end_step(self, each, line);
    }
}

replay_tally replay_journal(journal_reader *reader) {
    replayer self = {.reader = reader};
    for (const json_t *line; (line = journal_next(reader));) take_line(&self, line);
    for (int i = 0; i < MAX_RUNS; i++) free(self.runs[i]);
    return self.tally;
}
