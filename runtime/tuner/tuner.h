/* A C program's tuner: a host, and the memory that the program has put in its care. */
#ifndef BF_TUNER_TUNER_H
#define BF_TUNER_TUNER_H

#include <stdatomic.h>

#include "agreement.h"
#include "claim/claim.h"
#include "host/host.h"
#include "host/own_remedies.h"
#include "memory/caches.h"
#include "memory/registry.h"

struct bf_tuner {
    atomic_bool interrupted;
    bf_claim claim;
    bool in_step, is_warning;
    bf_host *host;
    bf_pool *pool;
    bf_registry registry;
    bf_caches caches;
    bf_own_remedies remedies;
    bf_agreement agreement;
};

/* Tells why a call is refused, where that call has no place for a message. */
void bf_tuner_warn(bf_tuner *tuner, bf_obstacle obstacle);

#endif
