/* A tuner runs steps, and remembers which slice sizes fit.
 *
 * One thread at a time may use a tuner, and it may be another for each call. A call returns
 * BF_INVALID_ARGUMENT while another thread's is under way, and in a forked child. So does one that
 * changes the tuner, from inside its own callbacks. The message says which, on standard error or in
 * the log if the call has no place for one. Exceptions are noted below. */
#ifndef BATCHFIT_TUNER_H
#define BATCHFIT_TUNER_H

#include <batchfit/pool.h>
#include <batchfit/ranks.h>
#include <batchfit/remedy.h>

typedef struct bf_tuner bf_tuner;

typedef enum bf_log_level { BF_LOG_WARNING = 0, BF_LOG_INFO = 1, BF_LOG_DEBUG = 2 } bf_log_level;

typedef struct bf_config {
    size_t struct_size;
    const char *policy;         /* a shipped name or a path; NULL for "default" */
    const char *const *options; /* "name=value" strings, then NULL */
    bf_pool *pool;              /* borrowed; gives memory readings, and is cleaned after a fault */
    const bf_backend *backend;  /* holds the registered tensors; NULL for the pool's, or the host */
    /* Gets each message as one line without a newline. NULL writes to standard error. */
    void (*log)(void *user, bf_log_level level, const char *message);
    void *log_user;
    const bf_ranks *ranks; /* copied; NULL for a process that trains alone */
    /* Copied: up to BF_MAX_REMEDIES, then NULL. */
    const bf_remedy *const *remedies;
} bf_config;

#define BF_CONFIG_INIT                                                                             \
    { sizeof(bf_config), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL }

/* What a registered tensor is, and so what the tuner does with it. */
typedef enum bf_role {
    /* Zeroed before every attempt. */
    BF_GRADIENT = 0,
    /* Changed by slices, such as running statistics: saved before a step, restored on rollback. */
    BF_STATE = 1,
    /* The same, but in ordinary memory whatever the back end, such as a random generator. */
    BF_HOST_STATE = 2,
    /* Changed by the update, such as weights and momentum: saved just before it. Registering one
     * declares that everything the update changes is registered, so that a failed update is
     * undone instead of torn. */
    BF_PARAMETER = 3
} bf_role;

typedef struct bf_stats {
    size_t struct_size;
    int64_t steps;   /* committed */
    int64_t samples; /* in committed steps */
    int64_t attempts;
    int64_t faults;           /* attempts that ran out of memory or were too large */
    int64_t faults_recovered; /* of those, the ones in steps that went on to commit */
    int64_t skips;
    int64_t samples_skipped;
    int64_t give_ups;
    double waited_seconds;
} bf_stats;

#define BF_STATS_INIT                                                                              \
    { sizeof(bf_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0.0 }

/* The caller owns the tuner; *tuner is NULL on failure. `config` may be NULL, and is not kept.
 * Returns BF_OK, BF_POLICY_ERROR, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY. */
BF_API bf_status bf_tuner_create(const bf_config *config, bf_tuner **tuner, bf_error *error);

/* NULL is ignored. During another call of the tuner, it only gives a warning. A forked child may
 * destroy its copy, which leaves the journal and the profile alone. */
BF_API void bf_tuner_destroy(bf_tuner *tuner);

/* Sets any option but `policy`. The environment still wins. A new journal or profile is opened at
 * once. Returns BF_OK, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY; a failure changes nothing. */
BF_API bf_status bf_tuner_set_option(bf_tuner *tuner, const char *name, const char *value,
                                     bf_error *error);

/* Reads the policy's file again, and takes its options and hooks in place of the old ones. The
 * option `reload_seconds` does so without a call. Returns BF_OK, BF_POLICY_ERROR,
 * BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY; a failure changes nothing. */
BF_API bf_status bf_tuner_reload_policy(bf_tuner *tuner, bf_error *error);

/* The memory stays the caller's, and must last until it is unregistered or the tuner destroyed.
 * The snapshot is allocated here, in host memory, so that no step has to. A change of gradients
 * or parameters means another model: the tuner forgets which sizes fit.
 * Returns BF_OK, BF_OUT_OF_MEMORY or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_tuner_register(bf_tuner *tuner, bf_role role, bf_tensor tensor,
                                   bf_error *error);

/* Registers a gradient for a backward pass that overwrites its output. Each slice writes its own
 * mean gradient to `slice_gradient`, and the tuner adds slice->weight times that to `gradient`.
 * Ownership and statuses are those of bf_tuner_register. */
BF_API bf_status bf_tuner_register_accumulator(bf_tuner *tuner, bf_tensor gradient,
                                               bf_tensor slice_gradient, bf_error *error);

/* Takes the `data` of a registered tensor. Returns BF_OK or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_tuner_unregister(bf_tuner *tuner, const void *data, bf_error *error);

/* Frees what can be rebuilt, and returns how many bytes that was. */
typedef size_t (*bf_reclaim_fn)(void *user);

/* `reclaim` runs after each memory fault, before slices shrink.
 * Returns BF_OK, BF_OUT_OF_MEMORY or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_tuner_add_cache(bf_tuner *tuner, bf_reclaim_fn reclaim, void *user,
                                    bf_error *error);

/* Returns BF_OK, or BF_INVALID_ARGUMENT if this pair was not added. */
BF_API bf_status bf_tuner_remove_cache(bf_tuner *tuner, bf_reclaim_fn reclaim, void *user,
                                       bf_error *error);

/* The remedy's level in the running attempt, or else in the latest. 0 if it is off or unknown.
 * It is never refused, so that the threads that a callback waits for may ask too. */
BF_API int bf_tuner_remedy_level(const bf_tuner *tuner, const char *name);

/* From a callback that is about to return BF_OUT_OF_MEMORY: it is the remedy that cannot work, as
 * when the disk is full. The step rolls back and goes on without it. Returns BF_OK, or
 * BF_INVALID_ARGUMENT if no such remedy is in force. */
BF_API bf_status bf_tuner_fail_remedy(bf_tuner *tuner, const char *name);

/* Forgets which sizes fit, as after a change of model. BF_OK or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_tuner_forget(bf_tuner *tuner, bf_error *error);

/* Makes the running step, or else the next one, roll back and return BF_INTERRUPTED. An update
 * that has begun is finished first. Safe from any thread and from a signal handler. */
BF_API void bf_tuner_interrupt(bf_tuner *tuner);

/* Counts for one job name, or for all when `name` is NULL. BF_OK or BF_INVALID_ARGUMENT. */
BF_API bf_status bf_tuner_get_stats(const bf_tuner *tuner, const char *name, bf_stats *stats);

#endif
