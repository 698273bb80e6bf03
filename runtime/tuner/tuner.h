/* A C program's tuner: a host, and the memory that the program has put in its care. */
#ifndef BF_TUNER_TUNER_H
#define BF_TUNER_TUNER_H

#include <stdatomic.h>

#include "agreement.h"
#include "host/host.h"
#include "host/own_remedies.h"
#include "memory/caches.h"
#include "memory/registry.h"

struct bf_tuner {
    atomic_bool interrupted;
    bool in_step;
    bf_host *host;
    bf_pool *pool;
    bf_registry registry;
    bf_caches caches;
    bf_own_remedies remedies;
    bf_agreement agreement;
};

/* Refuses a tuner that is NULL or in the middle of a step. */
bf_status bf_tuner_check_idle(const bf_tuner *tuner, bf_error *error);

#endif
