#include "diagnosis.h"

enum {
    /* A fault makes a leak likelier, so it takes fewer milestones than a warning does. */
    MILESTONES_AT_A_FAULT = 3,
    MILESTONES_TO_WARN = 4,
    /* A rise matters once it has taken one part in this of the room that there was. */
    ROOM_SHARE = 16,
    /* Where the true limit is unknown, one part in this of what is held, and the minimum, do. */
    HELD_SHARE = 64,
    MIN_RISE_BYTES = 1 << 20,
    /* The warning is repeated when the room has fallen to one part in this. */
    REMINDER_SHARE = 8,
    /* One part in this of the device is more than a context and libraries take. */
    CROWDED_SHARE = 3,
    /* A context and its libraries take no more than one part in this, nor more than the maximum. */
    CONTEXT_SHARE = 10,
    MAX_CONTEXT_BYTES = 3 << 29,
    /* The usual size is a mean over about this many steps. */
    SIZE_MEMORY = 32,
};

static const double OUTLIER_FACTOR = 1.5;

static bool takes_room(int64_t rise, const bf_reading *reading) {
    return rise > 0 && reading->free_bytes != BF_UNKNOWN &&
           rise >= reading->free_bytes / (ROOM_SHARE - 1);
}

static bool explains_fault(int64_t rise, const bf_reading *reading) {
    bool knows_limit = reading->free_bytes != BF_UNKNOWN && !reading->of_host;
    return takes_room(rise, reading) ||
           (!knows_limit && rise >= bf_max(reading->held_bytes / HELD_SHARE, MIN_RISE_BYTES));
}

/* What the streak has added, or 0 if it is too short, or most of that has been freed. */
static int64_t leaked_bytes(const bf_history *history, const bf_reading *reading, int milestones) {
    const bf_trend *trend = &history->trend;
    if (bf_trend_streak(trend, history->steps_begun) < milestones) return 0;
    int64_t rise = reading->held_bytes - trend->first.bytes;
    return rise > (trend->last.bytes - trend->first.bytes) / 2 ? rise : 0;
}

/* Tells whether a warning is due. */
static bool name_leak(bf_history *history, bf_step_state *step, const bf_reading *reading,
                      int64_t bytes) {
    int64_t bytes_per_step = bf_max((int64_t)bf_trend_bytes_per_step(&history->trend), 1);
    int64_t free_bytes = reading->free_bytes;
    step->diagnosis = (bf_diagnosis){
        .cause = BF_CAUSE_LEAK,
        .holdings = step->diagnosis.holdings,
        .reading = *reading,
        .bytes = bytes,
        .bytes_per_step = bytes_per_step,
        .steps_left = free_bytes == BF_UNKNOWN ? BF_UNKNOWN : free_bytes / bytes_per_step};
    bool is_due =
        free_bytes != BF_UNKNOWN && free_bytes < history->told_free_bytes / REMINDER_SHARE;
    if (history->told_of_leak && !is_due) return false;
    history->told_of_leak = true;
    history->told_free_bytes = free_bytes;
    return true;
}

static bool has_usual_others(const bf_history *history, const bf_reading *reading) {
    return history->knows_others && history->others_are_of_host == reading->of_host;
}

static void note_surroundings(bf_history *history, const bf_reading *reading) {
    history->most_total_bytes = bf_max(history->most_total_bytes, reading->total_bytes);
    if (reading->other_bytes == BF_UNKNOWN || history->steps_committed == 0) return;
    if (!has_usual_others(history, reading) || reading->other_bytes < history->usual_other_bytes)
        history->usual_other_bytes = reading->other_bytes;
    history->knows_others = true;
    history->others_are_of_host = reading->of_host;
}

bool bf_diagnosis_wants_room(const bf_history *history) {
    return history->steps_committed < 2 ||
           bf_trend_streak(&history->trend, history->steps_begun) >= MILESTONES_AT_A_FAULT;
}

static bool survey(bf_history *history, bf_step_state *step, const bf_reading *reading) {
    if (history->updates == 0) history->first_held_bytes = bf_max(reading->held_bytes, 0);
    if (history->updates == 1 && history->first_held_bytes > 0)
        history->first_update_took_room =
            takes_room(reading->held_bytes - history->first_held_bytes, reading);
    note_surroundings(history, reading);
    bf_trend_note(&history->trend, history->steps_begun, reading);
    int64_t leaked = leaked_bytes(history, reading, MILESTONES_TO_WARN);
    return takes_room(leaked, reading) && name_leak(history, step, reading, leaked);
}

static double load_of(const bf_step_state *step) {
    return (double)step->plan.slice * (double)bf_max(step->request.size, 1);
}

static void note_fit(const bf_step_state *step) {
    bf_job_record *job = step->job;
    double size = (double)step->request.size;
    job->usual_size += job->heaviest_fit > 0 ? (size - job->usual_size) / SIZE_MEMORY : size;
    if (load_of(step) > job->heaviest_fit) job->heaviest_fit = load_of(step);
    job->largest_size = bf_max(job->largest_size, step->request.size);
}

/* A host that has plenty free was not what refused the memory, whoever uses the rest of it. */
static bool may_blame_others(const bf_reading *reading) {
    return reading->other_bytes != BF_UNKNOWN &&
           (!reading->of_host || reading->free_bytes < reading->total_bytes / 4);
}

static void offer(bf_diagnosis *best, bf_cause cause, int64_t bytes) {
    if (bytes <= best->bytes) return;
    best->cause = cause;
    best->bytes = bytes;
}

/* Of the things that take memory away over time, the one that has taken the most. */
static void find_change(const bf_history *history, bf_diagnosis *best) {
    const bf_reading *reading = &best->reading;
    int64_t leaked = leaked_bytes(history, reading, MILESTONES_AT_A_FAULT);
    if (explains_fault(leaked, reading)) offer(best, BF_CAUSE_LEAK, leaked);
    int64_t taken = reading->other_bytes - history->usual_other_bytes;
    if (may_blame_others(reading) && has_usual_others(history, reading) &&
        takes_room(taken, reading))
        offer(best, BF_CAUSE_OTHER_PROCESS, taken);
    int64_t lowered = history->most_total_bytes - reading->total_bytes;
    if (takes_room(lowered, reading)) offer(best, BF_CAUSE_LOWER_LIMIT, lowered);
    int64_t state = reading->held_bytes - history->first_held_bytes;
    if (history->updates == 1 && history->first_held_bytes > 0 && explains_fault(state, reading))
        offer(best, BF_CAUSE_OPTIMIZER_STATE, state);
}

/* Some memory is always stranded when a small request is refused, so it must be much. */
static bool is_fragmented(const bf_reading *reading) {
    return reading->refused_bytes != BF_UNKNOWN &&
           reading->stranded_bytes >= reading->refused_bytes &&
           reading->stranded_bytes >= bf_max(reading->total_bytes, 0) / 8;
}

static void find_cause(const bf_history *history, const bf_step_state *step, bf_diagnosis *found) {
    const bf_fault *fault = &step->fault;
    const bf_job_record *job = step->job;
    const bf_reading *reading = &found->reading;
    bool is_untried = !fault->in_update && !fault->had_fit;
    bool is_heaviest = is_untried && load_of(step) > job->heaviest_fit;
    bool is_outlier = is_untried && job->usual_size > 0 &&
                      (double)step->request.size >= OUTLIER_FACTOR * job->usual_size;
    bool is_about_memory = fault->status != BF_TOO_LARGE;
    bool is_smallest = step->smallest_failed <= bf_step_smallest_slice(step);

    if (is_about_memory && !(is_outlier && is_heaviest)) find_change(history, found);
    if (found->cause != BF_CAUSE_UNKNOWN) return;
    if (is_outlier)
        found->cause = BF_CAUSE_OUTLIER_INPUT;
    else if (is_about_memory && is_fragmented(reading))
        found->cause = BF_CAUSE_FRAGMENTATION;
    else if (is_about_memory && (is_heaviest || fault->in_update) && may_blame_others(reading) &&
             reading->other_bytes >= reading->total_bytes / CROWDED_SHARE)
        found->cause = BF_CAUSE_OTHER_PROCESS;
    else if (fault->in_update)
        found->cause = BF_CAUSE_OPTIMIZER_STATE;
    else if (step->is_kept_whole && is_heaviest)
        found->cause = BF_CAUSE_WHOLE_BATCH;
    else if (is_smallest && job->heaviest_fit == 0 && job->stats.steps == 0)
        found->cause = is_about_memory && found->holdings.fit ? BF_CAUSE_SAMPLE_TOO_LARGE
                                                              : BF_CAUSE_MODEL_TOO_LARGE;
    else if (is_heaviest && !is_smallest)
        found->cause = BF_CAUSE_LARGE_SLICE;
}

/* Memory is worth waiting for unless the step asks for more than ever fit, and nobody has taken
 * any. The system's figures need not be the limit that was met, so with those it takes an outlier.
 */
static bool is_alone(const bf_history *history, const bf_step_state *step) {
    const bf_diagnosis *found = &step->diagnosis;
    const bf_reading *reading = &found->reading;
    const bf_job_record *job = step->job;
    bool is_new = job->heaviest_fit == 0
                      ? job->stats.steps == 0
                      : !step->fault.in_update && step->request.size > job->largest_size;
    if (!is_new || step->fault.blame.is_another_ranks || reading->other_bytes == BF_UNKNOWN)
        return false;
    if (reading->of_host)
        return found->cause == BF_CAUSE_OUTLIER_INPUT && !may_blame_others(reading);
    return reading->total_bytes >= history->most_total_bytes &&
           reading->other_bytes <= bf_min(reading->total_bytes / CONTEXT_SHARE, MAX_CONTEXT_BYTES);
}

static bool diagnose_fault(bf_history *history, bf_step_state *step, bf_outcome *outcome) {
    const bf_reading *reading = &outcome->reading;
    bf_diagnosis found = {.holdings = step->diagnosis.holdings, .reading = *reading};
    if (step->fault.is_drill)
        found.cause = BF_CAUSE_DRILL;
    else if (!step->fault.blame.is_another_ranks)
        find_cause(history, step, &found);
    step->diagnosis = found;
    outcome->is_alone = is_alone(history, step);
    return found.cause == BF_CAUSE_LEAK && name_leak(history, step, reading, found.bytes);
}

bool bf_diagnosis_begin_step(bf_history *history, const bf_request *request) {
    return (!request->evaluates || history->updates == 0) &&
           ++history->steps_begun >= history->trend.next_survey;
}

bool bf_diagnosis_see(bf_history *history, bf_step_state *step, bf_action done,
                      bf_outcome *outcome) {
    if (done == BF_SURVEY) return survey(history, step, &outcome->reading);
    if (done == BF_RECLAIM) return diagnose_fault(history, step, outcome);
    bool is_last_slice = done == BF_RUN_SLICE && step->slice_index == step->plan.slices - 1;
    if (is_last_slice && outcome->status == BF_OK && !outcome->redo && !outcome->is_outrun)
        note_fit(step);
    return false;
}

void bf_diagnosis_end_step(bf_history *history, const bf_step_state *step) {
    history->steps_committed += step->status == BF_OK;
    history->updates += step->status == BF_OK && !step->request.evaluates;
}
