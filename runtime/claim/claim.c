#include "claim.h"

#include "system/system.h"

void bf_claim_tie_to_process(bf_claim *claim) {
    claim->process = bf_system_process();
}

bool bf_claim_is_inherited(const bf_claim *claim) {
    return claim->process != 0 && claim->process != bf_system_process();
}

static bf_obstacle obstacle_of(uintptr_t holder) {
    if (holder == 0) return BF_NO_OBSTACLE;
    return holder == bf_system_thread() ? BF_OWN_CALL : BF_OTHER_THREAD;
}

static bf_obstacle take_if_free(bf_claim *claim) {
    uintptr_t holder = 0;
    atomic_compare_exchange_strong(&claim->thread, &holder, bf_system_thread());
    return obstacle_of(holder);
}

bf_obstacle bf_claim_look(const bf_claim *claim) {
    return bf_claim_is_inherited(claim) ? BF_FORKED : obstacle_of(atomic_load(&claim->thread));
}

bf_obstacle bf_claim_take(bf_claim *claim) {
    return bf_claim_is_inherited(claim) ? BF_FORKED : take_if_free(claim);
}

bf_obstacle bf_claim_take_to_destroy(bf_claim *claim) {
    bf_obstacle obstacle = take_if_free(claim);
    return obstacle != BF_NO_OBSTACLE && bf_claim_is_inherited(claim) ? BF_FORKED : obstacle;
}

const char *bf_obstacle_text(bf_obstacle obstacle) {
    static const char *const texts[] = {
        [BF_NO_OBSTACLE] = "",
        [BF_OWN_CALL] = "the tuner is in the middle of a step or another call, and calls are not "
                        "re-entrant; use a second tuner inside a callback",
        [BF_OTHER_THREAD] = "another thread is using the tuner; give each thread a tuner of its "
                            "own, or let them take turns",
        [BF_FORKED] = "the tuner belongs to the process that this one was forked from; create a "
                      "new tuner after the fork"};
    return texts[obstacle];
}
