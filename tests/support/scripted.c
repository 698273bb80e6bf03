#include "scripted.h"

#include <inttypes.h>

enum { CARD_BYTES = 1 << 20, MAX_MOVES = 20000 };

scripted_host scripted;

static void append(char *text, const char *word) {
    size_t length = strlen(text);
    snprintf(text + length, RIG_TEXT_BYTES - length, "%s%s", length ? " " : "", word);
}

static void record(void *user, bf_log_level level, const char *message) {
    scripted.warnings += level == BF_LOG_WARNING;
    append(scripted.log, message);
}

void scripted_open(bf_slicing truth, int64_t room, const char *policy, const char *const *options) {
    bf_host_destroy(scripted.host);
    scripted = (scripted_host){.request = {"train", 32, 100, .levels.levels = {4},
                                           .verdict.slicing = BF_SLICING_UNKNOWN, .checks = true},
                               .truth.slicing = truth,
                               .room = room};
    bf_remedy recompute = {
        sizeof recompute, "recompute", 0.3, 4, BF_HELPS_SLICES | BF_HELPS_EVALUATION,
        "blocks",         NULL,        NULL};
    bf_config config = BF_CONFIG_INIT;
    config.remedies = (const bf_remedy *[]){&recompute, NULL};
    config.options = options;
    config.log = record;
    if (policy) write_text(config.policy = "policy.lua", policy);
    bf_error error;
    if (bf_host_create("pytorch", &config, &scripted.host, &error) != BF_OK)
        fail_msg("%s", error.message);
    scripted.step = &scripted.host->machine.step;
}

int scripted_close(void **state) {
    bf_host_destroy(scripted.host);
    scripted.host = NULL;
    return state ? leave_folder(state) : 0;
}

static bf_status take(int64_t samples, int64_t more_bytes) {
    const bf_step_state *step = scripted.step;
    int64_t bytes = samples * step->request.size * (5 - step->batch.remedies.levels[0]) / 5;
    return bytes + more_bytes <= scripted.room ? BF_OK : BF_OUT_OF_MEMORY;
}

static void check(bf_outcome *outcome) {
    if (scripted.step->verdict.slicing == BF_SLICING_UNKNOWN)
        outcome->status = take(2, scripted.check_bytes);
    outcome->verdict = scripted.truth;
    outcome->samples = scripted.step->first == 0 ? scripted.true_samples : 0;
    outcome->size = scripted.step->request.size;
}

static void run_slice(bf_outcome *outcome) {
    const bf_step_state *step = scripted.step;
    bool is_checked = bf_step_slices(step) > 1 && bf_step_exactness(step) == BF_EXACT;
    bool is_heavy = is_checked && step->verdict.slicing == BF_SLICING_EXACT_WITH_BATCH;
    outcome->status = take(step->count, is_heavy ? scripted.batch_bytes : 0);
    if (scripted.largest_slice > 0 && step->count > scripted.largest_slice)
        outcome->status = BF_TOO_LARGE;
    outcome->redo = is_checked && step->request.checks && outcome->status == BF_OK &&
                    step->slice_index > 0 && scripted.doubts > 0;
    scripted.doubts -= outcome->redo;
}

static void note(bf_action action, const bf_outcome *outcome) {
    const bf_step_state *step = scripted.step;
    const char *mark = outcome->status != BF_OK ? "!" : outcome->redo ? "~" : "";
    int level = step->batch.remedies.levels[0];
    char word[48];
    if (action == BF_RUN_SLICE)
        snprintf(word, sizeof word, "%" PRId64 "%s%.0d%s", step->count, level ? "+" : "", level,
                 mark);
    else
        snprintf(word, sizeof word, "%s%s", action == BF_CHECK ? "?" : "w", mark);
    if (action == BF_RUN_SLICE || action == BF_CHECK || action == BF_WAIT)
        append(scripted.trail, word);
    if (action == BF_ROLL_BACK && !step->request.evaluates)
        scripted.samples_kept = 0;
    else if (action == BF_ROLL_BACK && step->fault.is_drill)
        scripted.samples_kept -= step->count;
    if (action != BF_RUN_SLICE || *mark) return;
    assert_int_equal(step->first, scripted.samples_kept);
    scripted.samples_kept += step->count;
}

static bf_outcome carry_out(bf_action action) {
    bf_outcome outcome = {.undoable = true, .reading = BF_NO_READING};
    if (scripted.has_readings) {
        outcome.reading.free_bytes = scripted.room;
        outcome.reading.total_bytes = CARD_BYTES;
    }
    if (action == BF_CHECK) check(&outcome);
    if (action == BF_RUN_SLICE) run_slice(&outcome);
    if (scripted.meddle) scripted.meddle(action, &outcome);
    note(action, &outcome);
    return outcome;
}

bf_status scripted_step(void) {
    scripted.trail[0] = '\0';
    scripted.samples_kept = scripted.moves = 0;
    bf_action action = bf_host_begin(scripted.host, &scripted.request);
    bf_host_state_cause(scripted.host, "BatchNorm2d in stem.1");
    while (action != BF_FINISH) {
        bf_outcome outcome = carry_out(action);
        action = bf_host_report(scripted.host, &outcome);
        if (++scripted.moves > MAX_MOVES) fail_msg("the step does not end: %.900s", scripted.trail);
    }
    if (!scripted.forgets_verdict) scripted.request.verdict = scripted.step->verdict;
    scripted.request.samples = scripted.step->request.samples;
    return scripted.step->status;
}

int64_t scripted_run(int steps, bf_exactness exactness) {
    int64_t faults = 0;
    for (int i = 0; i < steps; i++) {
        assert_ok(scripted_step());
        if (bf_step_exactness(scripted.step) != exactness)
            fail_msg("step %" PRId64 " ran as %s", scripted.step->index, scripted.trail);
        faults += scripted.step->faults;
    }
    return faults;
}

static uint64_t random_state;
static int64_t stray_percent;

static int64_t draw(int64_t low, int64_t high) {
    return random_between(&random_state, low, high);
}

static bf_verdict draw_verdict(void) {
    return (bf_verdict){(bf_slicing)draw(BF_SLICING_UNKNOWN, BF_SLICING_IMPOSSIBLE),
                        draw(0, 3) ? 0 : draw(2, 6)};
}

static void stray(bf_action action, bf_outcome *outcome) {
    if (draw(1, 100) > stray_percent) return;
    if (action == BF_CHECK && draw(0, 3))
        outcome->verdict = draw_verdict();
    else if (action == BF_CHECK || ((action == BF_RUN_SLICE || action == BF_UPDATE) && !draw(0, 9)))
        outcome->status = BF_OUT_OF_MEMORY;
    if (action == BF_CHECK && !draw(0, 9) && scripted.step->first == 0)
        outcome->samples = draw(1, 48);
    outcome->freed_own_cache = action == BF_RECLAIM;
}

void scripted_open_at_random(uint64_t seed, const char *option) {
    static const char *const policies[] = {
        NULL, NULL, "return { on_oom = function(step) return step.slice // 2 end }",
        "return { plan = function(step) return step.index % 4 == 0 and 5 end }"};
    static const char *const settings[] = {
        "grow=true",        "grow=false",        "drill=0.3",
        "max_slice=12",     "min_slice=3",       "remedies=none",
        "slice_multiple=4", "on_exhausted=skip", "policy=powers_of_two",
        "policy=patient"};
    random_state = seed;
    const char *policy = policies[draw(0, BF_COUNT(policies) - 1)];
    const char *setting = settings[draw(0, BF_COUNT(settings) - (policy ? 3 : 1))];
    const char *exact = seed % 3 == 0   ? "exact=require"
                        : seed % 7 == 0 ? "exact=off"
                                        : "exact=prefer";
    scripted_open(draw_verdict().slicing, draw(100, 4000), policy,
                  OPTIONS("max_wait_seconds=1", setting, exact, option));
    scripted.has_readings = draw(0, 1);
    scripted.forgets_verdict = !draw(0, 4);
    scripted.meddle = stray;
    stray_percent = draw(0, 1) ? 0 : draw(0, 3) ? 10 : 90;
}

void scripted_change_at_random(void) {
    if (!draw(0, 9)) scripted.room = draw(10, 1 << draw(5, 13));
    if (!draw(0, 29)) scripted.truth = draw_verdict();
    if (!draw(0, 19)) scripted.request.verdict = (bf_verdict){BF_SLICING_UNKNOWN, 0};
    if (!draw(0, 29)) scripted.batch_bytes = draw(0, 1500);
    if (!draw(0, 29)) scripted.check_bytes = draw(0, 1) * draw(0, 1500);
    if (!draw(0, 59)) scripted.largest_slice = draw(0, 1) * draw(1, 40);
    if (!draw(0, 9)) scripted.request.samples = draw(1, 48);
    scripted.doubts = draw(0, 9) ? 0 : (int)draw(1, 12);
    scripted.request.size = draw(0, 19) ? 100 : draw(1, 400);
    scripted.request.evaluates = !draw(0, 4);
    scripted.request.name = scripted.request.evaluates ? "eval" : "train";
    scripted.log[0] = '\0';
}
