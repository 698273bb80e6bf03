#include "tuner.h"

#include <stdlib.h>
#include <string.h>

#include "memory/backend.h"
#include "memory/pool.h"

static bf_status set_up(bf_tuner *tuner, const bf_config *config, bf_error *error) {
    atomic_init(&tuner->interrupted, false);
    tuner->pool = config->pool;
    const bf_backend *backend = config->backend;
    if (!backend && config->pool) backend = bf_pool_backend(config->pool);
    bf_status status = bf_backend_complete(backend, &tuner->registry.backend, error);
    if (status == BF_OK && config->ranks)
        status = bf_agreement_set_up(&tuner->agreement, config->ranks, error);
    if (status == BF_OK) status = bf_host_create("c", config, &tuner->host, error);
    if (status == BF_OK) bf_own_remedies_set_up(&tuner->remedies, config->remedies);
    return status;
}

bf_status bf_tuner_create(const bf_config *config, bf_tuner **created, bf_error *error) {
    bf_config whole = BF_CONFIG_INIT;
    if (!created) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the place for the tuner is NULL");
    *created = NULL;
    if (config && config->struct_size < offsetof(bf_config, ranks))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the config from BF_CONFIG_INIT");
    if (config)
        memcpy(&whole, config,
               BF_IS_WHOLE(bf_config, config, remedies)
                   ? sizeof whole
                   : config->struct_size - config->struct_size % sizeof(void *));
    config = &whole;
    bf_tuner *tuner = calloc(1, sizeof *tuner);
    if (!tuner) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for a tuner");
    bf_status status = set_up(tuner, config, error);
    if (status == BF_OK)
        *created = tuner;
    else
        bf_tuner_destroy(tuner);
    return status;
}

void bf_tuner_destroy(bf_tuner *tuner) {
    if (!tuner) return;
    if (tuner->in_step) {
        bf_log_write(&tuner->host->log, BF_LOG_WARNING,
                     "a tuner cannot be destroyed inside its own step");
        return;
    }
    bf_host_destroy(tuner->host);
    bf_registry_free(&tuner->registry);
    bf_caches_free(&tuner->caches);
    bf_agreement_free(&tuner->agreement);
    free(tuner);
}

bf_status bf_tuner_check_idle(const bf_tuner *tuner, bf_error *error) {
    if (!tuner) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the tuner is NULL");
    if (!tuner->in_step) return BF_OK;
    return BF_FAIL(error, BF_INVALID_ARGUMENT,
                   "the tuner is in the middle of a step, and calls are not re-entrant");
}

bf_status bf_tuner_set_option(bf_tuner *tuner, const char *name, const char *value,
                              bf_error *error) {
    if (bf_tuner_check_idle(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    return bf_host_set_option(tuner->host, name, value, error);
}

static void note_change(bf_tuner *tuner, bf_role role) {
    if (role == BF_GRADIENT || role == BF_PARAMETER) bf_host_forget_sizes(tuner->host);
}

static bf_status add_tensor(bf_tuner *tuner, bf_role role, bf_tensor tensor,
                            const bf_tensor *slice_gradient, bf_error *error) {
    if (bf_tuner_check_idle(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bf_status status = bf_registry_add(&tuner->registry, role, tensor, slice_gradient, error);
    if (status == BF_OK) note_change(tuner, role);
    return status;
}

bf_status bf_tuner_register(bf_tuner *tuner, bf_role role, bf_tensor tensor, bf_error *error) {
    return add_tensor(tuner, role, tensor, NULL, error);
}

bf_status bf_tuner_register_accumulator(bf_tuner *tuner, bf_tensor gradient,
                                        bf_tensor slice_gradient, bf_error *error) {
    return add_tensor(tuner, BF_GRADIENT, gradient, &slice_gradient, error);
}

bf_status bf_tuner_unregister(bf_tuner *tuner, const void *data, bf_error *error) {
    if (bf_tuner_check_idle(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bf_role role;
    if (!bf_registry_remove(&tuner->registry, data, &role))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "no registered tensor starts at that address");
    note_change(tuner, role);
    return BF_OK;
}

bf_status bf_tuner_add_cache(bf_tuner *tuner, bf_reclaim_fn reclaim, void *user, bf_error *error) {
    if (bf_tuner_check_idle(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    if (!reclaim) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the reclaim function is NULL");
    if (bf_caches_add(&tuner->caches, (bf_cache){reclaim, user})) return BF_OK;
    return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory to add a cache");
}

bf_status bf_tuner_remove_cache(bf_tuner *tuner, bf_reclaim_fn reclaim, void *user,
                                bf_error *error) {
    if (bf_tuner_check_idle(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    if (bf_caches_remove(&tuner->caches, (bf_cache){reclaim, user})) return BF_OK;
    return BF_FAIL(error, BF_INVALID_ARGUMENT, "that cache was not added");
}

int bf_tuner_remedy_level(const bf_tuner *tuner, const char *name) {
    return tuner && name ? bf_own_remedies_level(&tuner->host->machine, name) : 0;
}

bf_status bf_tuner_fail_remedy(bf_tuner *tuner, const char *name) {
    bool is_in_force = tuner && name && tuner->in_step &&
                       bf_own_remedies_fail(&tuner->remedies, &tuner->host->machine, name);
    return is_in_force ? BF_OK : BF_INVALID_ARGUMENT;
}

bf_status bf_tuner_forget(bf_tuner *tuner, bf_error *error) {
    if (bf_tuner_check_idle(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bf_host_forget_sizes(tuner->host);
    return BF_OK;
}

void bf_tuner_interrupt(bf_tuner *tuner) {
    if (tuner) atomic_store(&tuner->interrupted, true);
}

bf_status bf_tuner_get_stats(const bf_tuner *tuner, const char *name, bf_stats *stats) {
    if (!tuner || !stats || !BF_IS_WHOLE(bf_stats, stats, waited_seconds))
        return BF_INVALID_ARGUMENT;
    bf_stats counted = bf_jobs_stats(&tuner->host->machine.jobs, name);
    counted.struct_size = stats->struct_size;
    *stats = counted;
    return BF_OK;
}
