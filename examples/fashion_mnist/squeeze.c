#include "squeeze.h"

#include <stdio.h>

enum { KIB = 1 << 10, MIB = 1 << 20, BELOW_ONE_SAMPLE = 0 };

static const struct {
    int from_percent;
    size_t limit_mib;
} phases[] = {{0, 128}, {20, 16}, {35, BELOW_ONE_SAMPLE}, {45, 44}, {65, 128}};

/* With the smallest workspace, so that only recomputing can need less. */
static bf_status run_one_sample(network *net, int recomputed_blocks) {
    static const sample blank;
    const bf_remedy *workspace = &net->remedies[SMALL_WORKSPACE];
    if (workspace->name) TRY(workspace->apply(workspace->user, workspace->levels));
    const uint8_t levels[REMEDIES] = {[RECOMPUTE] = (uint8_t)recomputed_blocks};
    double loss;
    return net->backward(net, &blank, &(bf_slice){.count = 1, .slices = 1, .remedies = levels},
                         &loss);
}

static bf_status measure_peak(network_maker create, bool recomputes, size_t *bytes,
                              bf_error *error) {
    network *net;
    TRY(create(&net, error));
    bf_status status = run_one_sample(net, recomputes ? net->remedies[RECOMPUTE].levels : 0);
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    bf_pool_get_stats(net->pool, &stats);
    *bytes = stats.peak_bytes;
    net->destroy(net);
    if (status != BF_OK)
        snprintf(error->message, sizeof error->message, "cannot measure what one sample needs: %s",
                 bf_status_text(status));
    return status;
}

bf_status squeeze_measure(squeeze *needs, network_maker create, bf_error *error) {
    TRY(measure_peak(create, false, &needs->plain_bytes, error));
    return measure_peak(create, true, &needs->recomputed_bytes, error);
}

static void set_limit(const squeeze *needs, bf_pool *pool, size_t limit_mib) {
    if (limit_mib != BELOW_ONE_SAMPLE) {
        bf_pool_set_limit(pool, limit_mib * MIB);
        printf("-- the memory limit is now %zu MiB\n", limit_mib);
        return;
    }
    size_t bytes = (needs->plain_bytes + needs->recomputed_bytes) / 2;
    bf_pool_set_limit(pool, bytes);
    printf("-- the memory limit is now %zu KiB, and the model with one sample needs %zu KiB: "
           "no slice is small enough\n",
           bytes / KIB, needs->plain_bytes / KIB);
}

void squeeze_follow(const squeeze *needs, bf_pool *pool, int64_t step, int64_t steps) {
    for (size_t i = 0; i < sizeof phases / sizeof phases[0]; i++)
        if (step == steps * phases[i].from_percent / 100)
            set_limit(needs, pool, phases[i].limit_mib);
}
