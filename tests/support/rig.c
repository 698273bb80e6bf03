#include "rig.h"

#include <inttypes.h>

#include "system/system.h"

static rig only;

static void append(char *text, const char *separator, const char *word) {
    size_t length = strlen(text);
    snprintf(text + length, RIG_TEXT_BYTES - length, "%s%s", length ? separator : "", word);
}

static bf_status try_slice(rig *self, const bf_slice *slice) {
    bf_status status = self->before_slice ? self->before_slice(self, slice) : BF_OK;
    if (status != BF_OK) return status;
    if (slice->count > self->limit) return self->failure;
    void *block;
    status = bf_pool_take(self->pool, (size_t)slice->count * self->bytes_per_sample, &block);
    return status == BF_OK ? bf_pool_release(self->pool, block) : status;
}

static bf_status run_slice(void *user, const bf_slice *slice) {
    rig *self = user;
    bf_status status = try_slice(self, slice);
    char word[32];
    snprintf(word, sizeof word, "%" PRId64 "%s", slice->count, status == BF_OK ? "" : "!");
    append(self->trail, " ", word);
    if (status != BF_OK) return status;
    for (int64_t i = slice->first; i < slice->first + slice->count && i < RIG_MAX_SAMPLES; i++)
        self->times_seen[i]++;
    self->weight_seen += slice->weight;
    return BF_OK;
}

static bf_status update(void *user) {
    append(((rig *)user)->trail, " ", "update");
    return BF_OK;
}

static void clear_tally(rig *self) {
    memset(self->times_seen, 0, sizeof self->times_seen);
    self->weight_seen = 0;
}

static void roll_back_step(void *user) {
    clear_tally(user);
    ((rig *)user)->roll_backs++;
}

static void give_up(void *user, const char *message) {
    assert_true(strstr(message, "gave up") || strstr(message, "stopped"));
    ((rig *)user)->give_ups++;
}

static void record(void *user, bf_log_level level, const char *message) {
    rig *self = user;
    self->warnings += level == BF_LOG_WARNING;
    append(self->log, "\n", message);
}

int rig_close(void **state) {
    bf_tuner_destroy(only.tuner);
    bf_pool_destroy(only.pool);
    only = (rig){.job = BF_JOB_INIT, .result = BF_RESULT_INIT, .error = BF_ERROR_INIT};
    return 0;
}

bf_status rig_try_open(bf_config config, rig **opened) {
    rig_close(NULL);
    *opened = &only;
    only.limit = INT64_MAX;
    only.failure = BF_OUT_OF_MEMORY;
    only.job.samples = 256;
    only.job.run_slice = run_slice;
    only.job.update = update;
    only.job.roll_back = roll_back_step;
    only.job.give_up = give_up;
    only.job.user = config.log_user = &only;
    assert_ok(bf_pool_create(config.backend, &only.pool, NULL));
    config.pool = only.pool;
    config.log = record;
    return bf_tuner_create(&config, &only.tuner, &only.error);
}

bf_status rig_try_option(const char *option, rig **opened) {
    bf_config config = BF_CONFIG_INIT;
    config.options = OPTIONS(option);
    return rig_try_open(config, opened);
}

rig *rig_open_on(const bf_backend *backend, const char *const *options) {
    bf_config config = BF_CONFIG_INIT;
    config.backend = backend;
    config.options = options;
    rig *opened;
    if (rig_try_open(config, &opened) != BF_OK) fail_msg("%s", opened->error.message);
    return opened;
}

rig *rig_open(const char *const *options) {
    return rig_open_on(NULL, options);
}

bf_status rig_try_policy(const char *text, size_t length, const char *const *options,
                         rig **opened) {
    char folder[48];
    snprintf(folder, sizeof folder, "mes r\xC3\xA8gles %" PRId64, bf_system_process());
    make_folder(folder);
    char path[64];
    snprintf(path, sizeof path, "%s/my policy.lua", folder);
    FILE *file = open_file(path, "wb");
    assert_int_equal(fwrite(text, 1, length, file), length);
    fclose(file);
    bf_config config = BF_CONFIG_INIT;
    config.policy = path;
    config.options = options;
    bf_status status = rig_try_open(config, opened);
    remove_folder(folder);
    return status;
}

rig *rig_open_policy(const char *text, const char *const *options) {
    rig *opened;
    if (rig_try_policy(text, strlen(text), options, &opened) != BF_OK)
        fail_msg("%s", opened->error.message);
    return opened;
}

bf_status rig_step(rig *self) {
    self->trail[0] = '\0';
    clear_tally(self);
    return bf_step(self->tuner, &self->job, &self->result);
}

bf_status rig_map(rig *self) {
    self->trail[0] = '\0';
    clear_tally(self);
    bf_job job = self->job;
    job.roll_back = NULL;
    return bf_map(self->tuner, &job, &self->result);
}

int64_t rig_run(rig *self, int steps) {
    int64_t faults = 0;
    for (int i = 0; i < steps; i++) {
        assert_ok(rig_step(self));
        faults += self->result.attempts - 1;
    }
    return faults;
}

int rig_steps_until(rig *self, int64_t slice, int most) {
    for (int steps = 0; steps <= most; steps++) {
        assert_ok(rig_step(self));
        if (self->result.slice == slice) return steps;
    }
    fail_msg("no slice of %" PRId64 " in %d steps; the last ran as %s", slice, most, self->trail);
    return most;
}
