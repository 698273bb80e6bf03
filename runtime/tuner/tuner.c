#include "tuner.h"

#include <stdlib.h>
#include <string.h>

#include "host/reload.h"
#include "memory/backend.h"
#include "memory/pool.h"
#include "system/system.h"

static bf_status set_up(bf_tuner *tuner, const bf_config *config, bf_error *error) {
    atomic_init(&tuner->interrupted, false);
    bf_claim_tie_to_process(&tuner->claim);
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

/* The program's log function is not made for a second thread or process. It may also be the very
 * caller that is refused. */
void bf_tuner_warn(bf_tuner *tuner, bf_obstacle obstacle) {
    if (obstacle != BF_OWN_CALL) {
        bf_system_write_line(bf_obstacle_text(obstacle));
    } else if (!tuner->is_warning) {
        tuner->is_warning = true;
        bf_log_write(&tuner->host->log, BF_LOG_WARNING, "%s", bf_obstacle_text(obstacle));
        tuner->is_warning = false;
    }
}

void bf_tuner_destroy(bf_tuner *tuner) {
    if (!tuner) return;
    bf_obstacle obstacle = bf_claim_take_to_destroy(&tuner->claim);
    if (obstacle != BF_NO_OBSTACLE) {
        if (obstacle != BF_FORKED) bf_tuner_warn(tuner, obstacle);
        return;
    }
    bf_host_destroy(tuner->host);
    bf_registry_free(&tuner->registry);
    bf_caches_free(&tuner->caches);
    bf_agreement_free(&tuner->agreement);
    free(tuner);
}

/* After BF_OK, the call must return through `leave`. */
static bf_status enter(bf_tuner *tuner, bf_error *error) {
    if (!tuner) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the tuner is NULL");
    bf_obstacle obstacle = bf_claim_take(&tuner->claim);
    if (obstacle == BF_NO_OBSTACLE) return BF_OK;
    return BF_FAIL(error, BF_INVALID_ARGUMENT, "%s", bf_obstacle_text(obstacle));
}

static bf_status leave(bf_tuner *tuner, bf_status status) {
    bf_claim_release(&tuner->claim);
    return status;
}

/* For the calls that a callback may make. Gives BF_OWN_CALL to those. */
static bf_obstacle look_in(const bf_tuner *tuner) {
    bf_obstacle obstacle = bf_claim_look(&tuner->claim);
    if (bf_obstacle_is_foreign(obstacle)) bf_system_write_line(bf_obstacle_text(obstacle));
    return obstacle;
}

bf_status bf_tuner_set_option(bf_tuner *tuner, const char *name, const char *value,
                              bf_error *error) {
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    return leave(tuner, bf_host_set_option(tuner->host, name, value, error));
}

bf_status bf_tuner_reload_policy(bf_tuner *tuner, bf_error *error) {
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    return leave(tuner, bf_reload_now(tuner->host, error));
}

static void note_change(bf_tuner *tuner, bf_role role) {
    if (role == BF_GRADIENT || role == BF_PARAMETER) bf_host_forget_sizes(tuner->host);
}

static bf_status add_tensor(bf_tuner *tuner, bf_role role, bf_tensor tensor,
                            const bf_tensor *slice_gradient, bf_error *error) {
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bf_status status = bf_registry_add(&tuner->registry, role, tensor, slice_gradient, error);
    if (status == BF_OK) note_change(tuner, role);
    return leave(tuner, status);
}

bf_status bf_tuner_register(bf_tuner *tuner, bf_role role, bf_tensor tensor, bf_error *error) {
    return add_tensor(tuner, role, tensor, NULL, error);
}

bf_status bf_tuner_register_accumulator(bf_tuner *tuner, bf_tensor gradient,
                                        bf_tensor slice_gradient, bf_error *error) {
    return add_tensor(tuner, BF_GRADIENT, gradient, &slice_gradient, error);
}

bf_status bf_tuner_unregister(bf_tuner *tuner, const void *data, bf_error *error) {
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bf_role role;
    if (!bf_registry_remove(&tuner->registry, data, &role))
        return leave(tuner, BF_FAIL(error, BF_INVALID_ARGUMENT,
                                    "no registered tensor starts at that address"));
    note_change(tuner, role);
    return leave(tuner, BF_OK);
}

bf_status bf_tuner_add_cache(bf_tuner *tuner, bf_reclaim_fn reclaim, void *user, bf_error *error) {
    if (!reclaim) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the reclaim function is NULL");
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    if (bf_caches_add(&tuner->caches, (bf_cache){reclaim, user})) return leave(tuner, BF_OK);
    return leave(tuner, BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory to add a cache"));
}

bf_status bf_tuner_remove_cache(bf_tuner *tuner, bf_reclaim_fn reclaim, void *user,
                                bf_error *error) {
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    if (bf_caches_remove(&tuner->caches, (bf_cache){reclaim, user})) return leave(tuner, BF_OK);
    return leave(tuner, BF_FAIL(error, BF_INVALID_ARGUMENT, "that cache was not added"));
}

/* It has no way to refuse, and a false 0 would turn the remedy off for a slice's own threads. */
int bf_tuner_remedy_level(const bf_tuner *tuner, const char *name) {
    return tuner && name ? bf_own_remedies_level(&tuner->host->machine, name) : 0;
}

bf_status bf_tuner_fail_remedy(bf_tuner *tuner, const char *name) {
    bool is_in_force = tuner && name && look_in(tuner) == BF_OWN_CALL && tuner->in_step &&
                       bf_own_remedies_fail(&tuner->remedies, &tuner->host->machine, name);
    return is_in_force ? BF_OK : BF_INVALID_ARGUMENT;
}

bf_status bf_tuner_forget(bf_tuner *tuner, bf_error *error) {
    if (enter(tuner, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bf_host_forget_sizes(tuner->host);
    return leave(tuner, BF_OK);
}

void bf_tuner_interrupt(bf_tuner *tuner) {
    if (tuner) atomic_store(&tuner->interrupted, true);
}

bf_status bf_tuner_get_stats(const bf_tuner *tuner, const char *name, bf_stats *stats) {
    if (!tuner || !stats || !BF_IS_WHOLE(bf_stats, stats, waited_seconds) ||
        bf_obstacle_is_foreign(look_in(tuner)))
        return BF_INVALID_ARGUMENT;
    bf_stats counted = bf_jobs_stats(&tuner->host->machine.jobs, name);
    counted.struct_size = stats->struct_size;
    *stats = counted;
    return BF_OK;
}
