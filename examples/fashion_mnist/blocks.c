/* Recomputing. A block's activations are several times the size of its input, and normally those of
 * all blocks are held from forward until backward. At level n, the first n blocks keep only their
 * input. When backward comes to one of them, the later blocks' memory is free again, and the block
 * runs forward a second time.
 *
 * The last block is never recomputed, since backward starts there. Dropout comes after it, so no
 * random number is drawn twice. */
#include "blocks.h"

bf_remedy recompute_remedy(void) {
    bf_remedy remedy = BF_REMEDY_INIT;
    remedy.name = "recompute";
    remedy.levels = BLOCKS - 1;
    remedy.unit = "blocks";
    remedy.flags = BF_HELPS_SLICES;
    remedy.cost = 0.3; /* forward is about a third of a step, and nearly all of it runs again */
    return remedy;
}

static bool is_recomputed(const pass *run, int b) {
    return b < run->slice->remedies[RECOMPUTE];
}

static bf_status run_block(network *net, const pass *run, int b, purpose why, float **output) {
    TAKE(*output, shape_elements(block_output(b, run->count)) / 4);
    return run->blocks->forward(net, run, b, why, *output);
}

bf_status blocks_forward(network *net, pass *run) {
    purpose why = run->slice ? TRAINING : EVALUATING;
    for (int b = 0; b < BLOCKS; b++) {
        TRY(run_block(net, run, b, why, &run->values[b + 1]));
        if (why == EVALUATING || is_recomputed(run, b)) run->blocks->drop(net, b);
        if (why == EVALUATING) bf_pool_release(net->pool, run->values[b]);
    }
    return BF_OK;
}

/* Only the activations are wanted: the output's place holds its gradient by now. */
static bf_status recompute(network *net, const pass *run, int b) {
    float *output;
    TRY(run_block(net, run, b, RECOMPUTING, &output));
    return bf_pool_release(net->pool, output);
}

bf_status blocks_backward(network *net, pass *run) {
    for (int b = BLOCKS - 1; b >= 0; b--) {
        if (is_recomputed(run, b)) TRY(recompute(net, run, b));
        TRY(run->blocks->backward(net, run, b));
        run->blocks->drop(net, b);
        bf_pool_release(net->pool, run->values[b + 1]);
    }
    return bf_pool_release(net->pool, run->values[0]);
}
