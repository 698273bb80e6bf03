#include <stdlib.h>
#include <string.h>

#include "convolution.h"
#include "core/error.h"
#include "core/hash.h"
#include "workspace.h"

/* Rankings are kept in sets of WAYS, chosen by hash. A full set loses its oldest. */
enum { SETS = 256, WAYS = 8 };

/* The levels of small_workspace. The one in the middle is there because an algorithm with a modest
 * workspace is often much faster than one with none. */
enum { ANY_WORKSPACE, QUARTER_WORKSPACE, LEAST_WORKSPACE };

/* A guess. No other remedy of its kind competes with it, so little depends on it. */
static const double SMALL_WORKSPACE_COST = 0.25;

typedef struct {
    bf_problem problem; /* all zero in an unused entry, which no real problem is */
    bf_ranking ranking;
} entry;

struct bf_governor {
    bf_governor_config config;
    bf_workspace workspace;
    bool is_remedy; /* and not a cache */
    int level;
    int64_t convolutions, slowed;
    entry entries[SETS][WAYS];
};

static size_t hash(const bf_problem *problem) {
    uint32_t words[sizeof *problem / sizeof(uint32_t)];
    memcpy(words, problem, sizeof words);
    uint64_t value = 0;
    for (size_t i = 0; i < BF_COUNT(words); i++) value = (value + words[i]) * BF_HASH_STRIDE;
    return (size_t)(value >> 40);
}

static cudnnStatus_t look_up(bf_governor *governor, const bf_convolution_call *call,
                             entry **found) {
    entry fresh;
    cudnnStatus_t status = bf_convolution_describe(call, &fresh.problem);
    if (status) return status;
    entry *set = governor->entries[hash(&fresh.problem) % SETS];
    for (*found = set; *found < set + WAYS; ++*found)
        if (memcmp(&(*found)->problem, &fresh.problem, sizeof(bf_problem)) == 0) break;
    bool is_known = *found < set + WAYS;
    if (is_known && !(*found)->ranking.setback) return status;
    status = bf_convolution_rank(call, governor->config.deterministic, &fresh.ranking);
    if (status) return status;
    if (!is_known) {
        memmove(set + 1, set, (WAYS - 1) * sizeof *set);
        *found = set;
    }
    **found = fresh;
    return status;
}

static size_t least_workspace(const bf_ranking *ranking) {
    size_t least = SIZE_MAX;
    for (int i = 0; i < ranking->count; i++)
        if (ranking->algorithms[i].workspace_bytes < least)
            least = ranking->algorithms[i].workspace_bytes;
    return least;
}

static size_t most_workspace(const bf_governor *governor, const bf_ranking *ranking) {
    size_t most = governor->level == ANY_WORKSPACE ? BF_NO_LIMIT
                  : governor->level == QUARTER_WORKSPACE
                      ? ranking->algorithms[0].workspace_bytes / 4
                      : 0;
    return most < governor->config.max_workspace_bytes ? most
                                                       : governor->config.max_workspace_bytes;
}

/* Gets the workspace of the fastest algorithm that is allowed. If that cannot be had, a cache goes
 * on to the next algorithm, and a remedy leaves the fault to the machine. */
static bf_status choose(bf_governor *governor, const bf_ranking *ranking, int *chosen) {
    size_t least = least_workspace(ranking);
    size_t most = most_workspace(governor, ranking);
    for (*chosen = 0; *chosen < ranking->count; ++*chosen) {
        size_t bytes = ranking->algorithms[*chosen].workspace_bytes;
        if (bytes > least && bytes > most) continue;
        if (governor->is_remedy) return bf_workspace_borrow(&governor->workspace, bytes);
        bf_status status = bf_workspace_reserve(&governor->workspace, bytes, bytes == least);
        if (status != BF_OUT_OF_MEMORY || bytes == least) return status;
    }
    return BF_FAILED;
}

static bf_status convolve(bf_governor *governor, bf_convolution_call call) {
    if (!governor || !call.descriptors) return BF_INVALID_ARGUMENT;
    call.handle = governor->config.handle;
    entry *known;
    cudnnStatus_t status = look_up(governor, &call, &known);
    if (status) return bf_cudnn_status(status);
    bf_ranking *ranking = &known->ranking;
    for (;;) {
        int chosen;
        bf_status reserved = choose(governor, ranking, &chosen);
        if (reserved != BF_OK) return reserved;
        bf_algorithm *algorithm = &ranking->algorithms[chosen];
        status = bf_convolution_run(&call, &known->problem, *algorithm, governor->workspace.data);
        if (governor->is_remedy) bf_workspace_release(&governor->workspace);
        governor->convolutions += !status;
        governor->slowed += !status && chosen > 0;
        if (!bf_cudnn_is_unsupported(status) || ranking->count == 1) return bf_cudnn_status(status);
        /* cuDNN lists some algorithms that it then refuses, before it has written anything. */
        bf_workspace_release(&governor->workspace);
        memmove(algorithm, algorithm + 1, (size_t)(--ranking->count - chosen) * sizeof *algorithm);
    }
}

bf_status bf_governor_forward(bf_governor *governor, const bf_convolution *convolution,
                              double alpha, const void *input, const void *filter, double beta,
                              void *output) {
    return convolve(governor, (bf_convolution_call){NULL, BF_FORWARD, convolution, alpha, beta,
                                                    input, filter, output});
}

bf_status bf_governor_backward_data(bf_governor *governor, const bf_convolution *convolution,
                                    double alpha, const void *filter, const void *d_output,
                                    double beta, void *d_input) {
    return convolve(governor, (bf_convolution_call){NULL, BF_BACKWARD_DATA, convolution, alpha,
                                                    beta, filter, d_output, d_input});
}

bf_status bf_governor_backward_filter(bf_governor *governor, const bf_convolution *convolution,
                                      double alpha, const void *input, const void *d_output,
                                      double beta, void *d_filter) {
    return convolve(governor, (bf_convolution_call){NULL, BF_BACKWARD_FILTER, convolution, alpha,
                                                    beta, input, d_output, d_filter});
}

size_t bf_governor_reclaim(void *governor) {
    return governor ? bf_workspace_give_up(&((bf_governor *)governor)->workspace) : 0;
}

static bf_status set_level(void *user, int level) {
    bf_governor *governor = user;
    governor->level = level;
    governor->workspace.usual_bytes = 0;
    return BF_OK;
}

bf_status bf_governor_make_remedy(bf_governor *governor, bf_remedy *remedy, bf_error *error) {
    if (!governor) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the governor is NULL");
    if (!remedy || !BF_IS_WHOLE(bf_remedy, remedy, user))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the remedy from BF_REMEDY_INIT");
    remedy->name = "small_workspace";
    remedy->cost = SMALL_WORKSPACE_COST;
    remedy->levels = LEAST_WORKSPACE;
    remedy->flags = BF_HELPS_SLICES | BF_HELPS_EVALUATION | BF_BEFORE_SLICING;
    remedy->apply = set_level;
    remedy->user = governor;
    bf_workspace_release(&governor->workspace);
    governor->is_remedy = true;
    return set_level(governor, ANY_WORKSPACE);
}

bf_status bf_governor_get_stats(const bf_governor *governor, bf_governor_stats *stats) {
    if (!governor || !stats || !BF_IS_WHOLE(bf_governor_stats, stats, slowed))
        return BF_INVALID_ARGUMENT;
    stats->workspace_bytes =
        governor->is_remedy ? governor->workspace.usual_bytes : governor->workspace.bytes;
    stats->convolutions = governor->convolutions;
    stats->slowed = governor->slowed;
    return BF_OK;
}

bf_status bf_governor_create(const bf_governor_config *config, bf_governor **created,
                             bf_error *error) {
    if (!created) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the place for the governor is NULL");
    *created = NULL;
    if (!config || !BF_IS_WHOLE(bf_governor_config, config, max_workspace_bytes))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the config from BF_GOVERNOR_CONFIG_INIT");
    if (!config->handle || !config->pool)
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "a governor needs config.handle and config.pool");
    bf_governor *governor = calloc(1, sizeof *governor);
    if (!governor) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for a governor");
    governor->config = *config;
    governor->workspace = bf_workspace_make(config->pool);
    *created = governor;
    return BF_OK;
}

void bf_governor_destroy(bf_governor *governor) {
    if (governor) bf_workspace_release(&governor->workspace);
    free(governor);
}
