#include "simulator.h"

#include <math.h>
#include <stdlib.h>

#include "cost.h"
#include "diagnosis/diagnosis.h"
#include "host/settings.h"
#include "output.h"
#include "system/system.h"

static const int64_t CARD_BYTES = INT64_C(16) << 30;
static const int64_t MODEL_BYTES = INT64_C(4) << 30;
static const double SAMPLE_MICROSECONDS = 100;

static void drop_message(void *context, bf_log_level level, const char *text) {}

static bf_status load_policy(simulator *host, const char *policy, bf_error *error) {
    bf_file_facts file;
    if (bf_file_examine(policy, &file) == 0 && file.is_pipe)
        return BF_FAIL(error, BF_POLICY_ERROR,
                       "policy '%.200s': it is loaded many times, so give a file, not a pipe",
                       policy);
    bf_status status =
        bf_options_set(&host->options, "policy", bf_text_value(policy), BF_FROM_CODE, error);
    if (status != BF_OK) return status;
    bf_script_source source = {0};
    return bf_policy_load(&host->options, &source, (bf_policy_output){drop_message, NULL},
                          &host->policy, error);
}

simulator *simulator_create(const char *policy, const savings *remedies, phrase *error) {
    simulator *host = allocate(1, sizeof *host);
    bf_options_init(&host->options);
    bf_error cause = BF_ERROR_INIT;
    host->remedies = *remedies;
    host->machine.offers = remedies->offers;
    if (load_policy(host, policy, &cause) != BF_OK ||
        bf_settings_allow_remedies(&host->options, &host->machine.offers, &cause) != BF_OK) {
        *error = phrase_of("%s", cause.message);
        simulator_destroy(host);
        return NULL;
    }
    host->machine.options = &host->options;
    host->clock = bf_clock_make();
    bf_policy_advise(host->policy, &host->machine, &host->clock);
    return host;
}

void simulator_destroy(simulator *host) {
    if (host) bf_policy_destroy(host->policy);
    free(host);
}

/* What is not yet used up of a scene. */
typedef struct {
    scene left;
    double peak_load;
} progress;

static double room_now(const scene *left) {
    return left->blocked_seconds > 0 ? 0 : left->batch.room;
}

static int64_t bytes_of(const simulator *host, double load) {
    return (int64_t)(fmin(load / host->card_room, 1) * (double)(CARD_BYTES - MODEL_BYTES));
}

static bf_reading read_memory(const simulator *host, const progress *step) {
    bf_reading reading = BF_NO_READING;
    if (host->card_room == 0) return reading;
    reading.total_bytes = CARD_BYTES;
    reading.held_bytes = MODEL_BYTES;
    reading.free_bytes = bytes_of(host, room_now(&step->left));
    reading.peak_bytes = bytes_of(host, step->peak_load);
    return reading;
}

/* The first of those in force takes the blame. */
static void fail_remedy(bf_remedy_set remedies, bf_outcome *outcome) {
    int place = 0;
    while (remedies.levels[place] == 0) place++;
    outcome->failed_remedies.levels[place] = BF_MAX_REMEDY_LEVELS;
    outcome->status = BF_OUT_OF_MEMORY;
}

static void run_slice(simulator *host, progress *step, bf_outcome *outcome) {
    const bf_step_state *state = &host->machine.step;
    bf_remedy_set remedies = state->batch.remedies;
    host->cost += (double)cost_of_slice(state->count) * savings_slowdown(&host->remedies, remedies);
    double share_left = savings_memory_left(&host->remedies, remedies,
                                            step->left.evaluates ? WORK_EVALUATION : WORK_SLICES);
    trace_step batch = step->left.batch;
    batch.room = room_now(&step->left);
    if (state->slice_index == 0)
        step->peak_load = fmin(
            (double)state->plan.slice * (double)trace_sample_load(&batch) * share_left, batch.room);
    if (remedies.bits != 0 && step->left.remedy_faults > 0) {
        step->left.remedy_faults--;
        fail_remedy(remedies, outcome);
    } else if (state->count > trace_limit_with(&batch, share_left)) {
        outcome->status = step->left.refusal == BF_OK ? BF_OUT_OF_MEMORY : step->left.refusal;
        outcome->suspect = step->left.suspect;
    }
}

static void update(const simulator *host, progress *step, bf_outcome *outcome) {
    double share_left =
        savings_memory_left(&host->remedies, host->machine.step.batch.remedies, WORK_UPDATE);
    outcome->undoable = true;
    if (step->left.update_faults-- > 0 || !trace_update_fits(&step->left.batch, share_left))
        outcome->status = BF_OUT_OF_MEMORY;
}

static void pass_time(simulator *host, progress *step) {
    double seconds = host->machine.step.wait_seconds;
    step->left.blocked_seconds -= seconds;
    host->clock.pretended_seconds += seconds;
}

static void carry_out(simulator *host, bf_action action, progress *step, bf_outcome *outcome) {
    switch (action) {
    case BF_MEASURE:
    case BF_RECLAIM: outcome->reading = read_memory(host, step); break;
    case BF_RUN_SLICE: run_slice(host, step, outcome); break;
    case BF_UPDATE: update(host, step, outcome); break;
    case BF_WAIT: pass_time(host, step); break;
    default: break;
    }
}

const bf_step_state *simulator_step(simulator *host, const scene *met) {
    bf_request request = {.name = met->name        ? met->name
                                  : met->evaluates ? "eval"
                                                   : "train",
                          .samples = met->batch.samples,
                          .size = met->batch.size,
                          .min_slice = met->min_slice,
                          .evaluates = met->evaluates,
                          .levels = host->remedies.offers.levels,
                          .verdict.slicing = met->batch.samples_meet ? BF_SLICING_INEXACT
                                             : met->is_unchecked     ? BF_SLICING_UNCHECKED
                                                                     : BF_SLICING_EXACT};
    request.surveys = bf_diagnosis_begin_step(&host->history, &request);
    double cost_before = host->cost;
    progress step = {.left = *met};
    if (host->policy) bf_clock_begin_step(&host->clock);
    for (bf_action action = bf_machine_begin(&host->machine, &request); action != BF_FINISH;) {
        bf_outcome outcome = {.status = BF_OK, .reading = BF_NO_READING};
        carry_out(host, action, &step, &outcome);
        outcome.microseconds = (int64_t)((host->cost - cost_before) * SAMPLE_MICROSECONDS);
        bf_diagnosis_see(&host->history, &host->machine.step, action, &outcome);
        action = bf_machine_report(&host->machine, &outcome);
    }
    bf_diagnosis_end_step(&host->history, &host->machine.step);
    return &host->machine.step;
}
