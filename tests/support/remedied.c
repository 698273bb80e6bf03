#include "remedied.h"

enum { CARD_BYTES = 1 << 20 };

remedied_program program;

static int64_t resident_bytes(int parts_offloaded) {
    return program.state_bytes * (8 - parts_offloaded) / 8;
}

static bool slice_fits(int64_t count, int64_t size, const uint8_t *levels) {
    int64_t bytes = count * size * (20 - levels[RECOMPUTE]) * (8 - levels[OFFLOAD]) / 160;
    return bytes + resident_bytes(levels[OFFLOAD_OPTIMIZER]) <= program.room;
}

static bool update_fits(int parts_offloaded, int single_tensor) {
    return program.update_bytes / (single_tensor ? 4 : 1) + resident_bytes(parts_offloaded) <=
           program.room;
}

bool would_fit(int64_t count, int64_t size, const uint8_t levels[REMEDY_COUNT]) {
    return slice_fits(count, size, levels) &&
           update_fits(levels[OFFLOAD_OPTIMIZER], levels[SINGLE_TENSOR]);
}

static bf_status move_state(void *user, int level) {
    if (level < program.parts_offloaded && resident_bytes(level) > program.room)
        return BF_OUT_OF_MEMORY;
    program.parts_offloaded = level;
    return BF_OK;
}

static bf_status need_memory(rig *self, const bf_slice *slice) {
    if (program.disk_is_full && slice->remedies[OFFLOAD] > 0) {
        assert_ok(bf_tuner_fail_remedy(self->tuner, "offload"));
        return BF_OUT_OF_MEMORY;
    }
    assert_int_equal(slice->remedies[RECOMPUTE], bf_tuner_remedy_level(self->tuner, "recompute"));
    assert_true(program.parts_offloaded >= slice->remedies[OFFLOAD_OPTIMIZER]);
    if (slice_fits(slice->count, self->job.size, slice->remedies)) return BF_OK;
    if (program.faults_kill) be_killed();
    return BF_OUT_OF_MEMORY;
}

static bf_status update(void *user) {
    int single_tensor = bf_tuner_remedy_level(((rig *)user)->tuner, "single_tensor_update");
    if (!update_fits(program.parts_offloaded, single_tensor)) return BF_OUT_OF_MEMORY;
    program.updates++;
    return BF_OK;
}

/* The rest of the card is another process's. */
static void measure(void *context, int64_t *free_bytes, int64_t *total_bytes) {
    int64_t left = program.room - resident_bytes(program.parts_offloaded);
    *free_bytes = program.has_readings ? (left > 0 ? left : 0) : BF_UNKNOWN;
    *total_bytes = program.has_readings ? CARD_BYTES : BF_UNKNOWN;
}

void set_up_program(void) {
    const size_t size = sizeof(bf_remedy);
    const unsigned everywhere = BF_HELPS_SLICES | BF_HELPS_UPDATE | BF_HELPS_EVALUATION;
    program = (remedied_program){
        .room = CARD_BYTES,
        .remedies = {{size, "recompute", 0.3, 16, BF_HELPS_SLICES, "blocks", NULL, NULL},
                     {size, "offload", 0.5, 4, BF_HELPS_SLICES, NULL, NULL, NULL},
                     {size, "offload_optimizer", 1, 8, everywhere, "parts", move_state, NULL},
                     {size, "single_tensor_update", 0.05, 1, BF_HELPS_UPDATE, NULL, NULL, NULL}}};
}

int reset_program(void **state) {
    set_up_program();
    return enter_folder(state);
}

bf_status try_open_remedied(const char *policy, const char *const *options, rig **opened) {
    static float weight;
    bf_backend backend = BF_BACKEND_INIT;
    backend.measure = measure;
    bf_config config = BF_CONFIG_INIT;
    const bf_remedy *own = program.remedies;
    config.remedies = (const bf_remedy *[]){own, own + 1, own + 2, own + 3, NULL};
    config.backend = &backend;
    config.options = options;
    if (policy) write_text(config.policy = "policy.lua", policy);
    program.parts_offloaded = 0;
    bf_status status = rig_try_open(config, opened);
    if (status != BF_OK) return status;
    rig *run = *opened;
    run->job.samples = 32;
    run->job.size = 100;
    run->job.update = update;
    run->before_slice = need_memory;
    return bf_tuner_register(run->tuner, BF_PARAMETER, (bf_tensor){&weight, 1, BF_FLOAT32}, NULL);
}

rig *open_remedied(const char *policy, const char *const *options) {
    rig *run;
    if (try_open_remedied(policy, options, &run) != BF_OK) fail_msg("%s", run->error.message);
    return run;
}
