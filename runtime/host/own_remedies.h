/* Carries out the levels that the state machine gives a program's own remedies. */
#ifndef BF_HOST_OWN_REMEDIES_H
#define BF_HOST_OWN_REMEDIES_H

#include "core/machine.h"

typedef struct bf_own_remedies {
    struct {
        bf_status (*apply)(void *user, int level);
        void *user;
    } items[BF_MAX_REMEDIES];
    bf_remedy_set applied;
    bf_remedy_set failed; /* a mask: what the running callback has reported */
} bf_own_remedies;

/* For a list that the host has accepted. */
void bf_own_remedies_set_up(bf_own_remedies *own, const bf_remedy *const *remedies);

/* Before an attempt's first slice. Returns the first failure of a callback, or BF_OK. */
bf_status bf_own_remedies_apply(bf_own_remedies *own, const bf_batch *batch);

/* As bf_tuner_remedy_level. */
int bf_own_remedies_level(const bf_machine *machine, const char *name);

/* Blames the running callback's fault on a remedy. False if no such remedy is in force. */
bool bf_own_remedies_fail(bf_own_remedies *own, const bf_machine *machine, const char *name);

/* For the outcome of that callback's action. */
static inline bf_remedy_set bf_own_remedies_take_failed(bf_own_remedies *own) {
    bf_remedy_set failed = own->failed;
    own->failed = BF_NO_REMEDIES;
    return failed;
}

#endif
