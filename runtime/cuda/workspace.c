#include "workspace.h"

/* One part in MARGIN of the headroom is left alone, since not all free memory can be had. */
enum { MAX_PAUSE = 256, MARGIN = 8 };

static int64_t now(const bf_workspace *workspace) {
    bf_pool_stats stats = BF_POOL_STATS_INIT;
    bf_pool_get_stats(workspace->pool, &stats);
    return stats.rounds;
}

void bf_workspace_release(bf_workspace *workspace) {
    bf_pool_release(workspace->pool, workspace->data);
    workspace->data = NULL;
    workspace->bytes = 0;
}

static bf_status take(bf_workspace *workspace, size_t bytes) {
    bf_workspace_release(workspace);
    bf_status status = bf_pool_take(workspace->pool, bytes, &workspace->data);
    if (status == BF_OK) workspace->bytes = bytes;
    return status;
}

/* A shortage in the very round of growth shows that the headroom misled, as it does when a step
 * also allocates outside the pool. */
static void restrict_to(bf_workspace *workspace, size_t allowed_bytes) {
    int64_t round = now(workspace);
    workspace->allowed_bytes = allowed_bytes;
    if (workspace->review_at > round + 1) return;
    bool misled = workspace->grown_at == round;
    if (!misled) workspace->pause = 1;
    if (misled && workspace->pause < MAX_PAUSE) workspace->pause *= 2;
    workspace->review_at = round + workspace->pause;
}

static bool may_grow_to(bf_workspace *workspace, size_t bytes) {
    int64_t round = now(workspace);
    if (bytes > workspace->allowed_bytes && round >= workspace->review_at) {
        int64_t headroom = bf_pool_headroom(workspace->pool);
        workspace->allowed_bytes = headroom == BF_UNKNOWN
                                       ? BF_NO_LIMIT
                                       : workspace->bytes + (size_t)(headroom - headroom / MARGIN);
        workspace->review_at = round + 1;
    }
    if (bytes > workspace->allowed_bytes) return false;
    workspace->grown_at = round;
    return true;
}

bf_workspace bf_workspace_make(bf_pool *pool) {
    return (bf_workspace){.pool = pool, .allowed_bytes = BF_NO_LIMIT, .grown_at = -1, .pause = 1};
}

bf_status bf_workspace_reserve(bf_workspace *workspace, size_t bytes, bool is_essential) {
    if (bytes <= workspace->bytes) return BF_OK;
    if (!is_essential && !may_grow_to(workspace, bytes)) return BF_OUT_OF_MEMORY;
    bf_status status = take(workspace, bytes);
    if (status == BF_OUT_OF_MEMORY && !is_essential) restrict_to(workspace, bytes - 1);
    if (status != BF_OK) return status;
    return bf_pool_keep(workspace->pool, workspace->data);
}

/* The pool reuses only a block of the very size, so one size for all keeps its cache small. */
bf_status bf_workspace_borrow(bf_workspace *workspace, size_t bytes) {
    if (bytes == 0) return BF_OK;
    bf_status status = BF_OUT_OF_MEMORY;
    if (workspace->usual_bytes > bytes) status = take(workspace, workspace->usual_bytes);
    if (status == BF_OUT_OF_MEMORY) status = take(workspace, bytes);
    workspace->usual_bytes = workspace->bytes;
    return status;
}

size_t bf_workspace_give_up(bf_workspace *workspace) {
    size_t bytes = workspace->bytes;
    bf_workspace_release(workspace);
    restrict_to(workspace, 0);
    return bytes;
}
