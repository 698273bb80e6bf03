/* Keeps a second caller out of a tuner or a pool.
 *
 * A call takes the claim when it starts and releases it when it returns, so any thread may make the
 * next one, and sees all that the last has written. Nobody waits: a caller that meets an obstacle
 * is refused. None of this makes a system call. */
#ifndef BF_CLAIM_CLAIM_H
#define BF_CLAIM_CLAIM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* All zero, it is free, and any process may take it. */
typedef struct bf_claim {
    atomic_uintptr_t thread; /* that holds it, or 0 */
    int64_t process;         /* the only one that may, or 0 */
} bf_claim;

typedef enum bf_obstacle {
    BF_NO_OBSTACLE,
    BF_OWN_CALL, /* this thread holds the claim, further up its stack */
    BF_OTHER_THREAD,
    BF_FORKED
} bf_obstacle;

/* Such a caller may not even read. */
static inline bool bf_obstacle_is_foreign(bf_obstacle obstacle) {
    return obstacle == BF_OTHER_THREAD || obstacle == BF_FORKED;
}

/* From now on, a forked child meets BF_FORKED. */
void bf_claim_tie_to_process(bf_claim *claim);

bool bf_claim_is_inherited(const bf_claim *claim);

/* What taking it would meet. For a call that only reads, and so should keep nobody out. */
bf_obstacle bf_claim_look(const bf_claim *claim);

/* Only BF_NO_OBSTACLE gives the claim. */
bf_obstacle bf_claim_take(bf_claim *claim);

/* The same, in order to destroy the owner. A forked child may, unless the fork came during a call,
 * which may have left its copy half changed. */
bf_obstacle bf_claim_take_to_destroy(bf_claim *claim);

static inline void bf_claim_release(bf_claim *claim) {
    atomic_store_explicit(&claim->thread, 0, memory_order_release);
}

/* Why a call of a tuner is refused. */
const char *bf_obstacle_text(bf_obstacle obstacle);

#endif
