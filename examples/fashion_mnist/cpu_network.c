#include <stdlib.h>

#include "blocks.h"

/* What a block's forward pass leaves for its backward pass. */
typedef struct {
    float *patches, *normalised;
    uint8_t *winners;
    moments used;
} activations;

typedef struct {
    network net;
    activations held[BLOCKS];
} cpu_network;

static activations *activations_of(network *net, int b) {
    return &((cpu_network *)net)->held[b];
}

static void update_running(moments *running, const moments *measured, float rate) {
    for (int c = 0; c < MAX_CHANNELS; c++) {
        running->mean[c] += rate * (measured->mean[c] - running->mean[c]);
        running->variance[c] += rate * (measured->variance[c] - running->variance[c]);
    }
}

static bf_status block_forward(network *net, const pass *run, int b, purpose why, float *output) {
    activations *own = activations_of(net, b);
    shape input = block_input(b, run->count);
    shape full = block_output(b, run->count);
    TAKE(own->patches, PATCH_PIXELS * shape_elements(input));
    im2col(run->values[b], input, own->patches);

    TAKE(own->normalised, shape_elements(full));
    linear(own->patches, net->state->weights.filters[b], shape_rows(input),
           PATCH_PIXELS * input.channels, full.channels, own->normalised);
    moments *running = &net->state->running[b];
    own->used = why == EVALUATING ? *running : measure_moments(own->normalised, full);
    if (why == TRAINING) update_running(running, &own->used, (float)running_rate(run->slice));
    normalise(own->normalised, full, &own->used);

    TAKE(own->winners, shape_elements(full) / 4);
    activate_and_pool(own->normalised, full, &net->state->weights.affines[b], output, own->winners);
    return BF_OK;
}

/* Each gradient goes where its value lay. */
static bf_status block_backward(network *net, const pass *run, int b) {
    const activations *own = activations_of(net, b);
    shape input = block_input(b, run->count);
    shape full = block_output(b, run->count);
    parameters *gradient = &net->state->slice_gradient;
    batch_norm_pool_backward(own->normalised, full, &own->used, &net->state->weights.affines[b],
                             own->winners, run->values[b + 1], &gradient->affines[b]);
    float *d_patches = b > 0 ? own->patches : NULL;
    linear_backward(own->patches, net->state->weights.filters[b], own->normalised,
                    shape_rows(input), PATCH_PIXELS * input.channels, full.channels,
                    gradient->filters[b], d_patches);
    if (d_patches) col2im(d_patches, input, run->values[b]);
    return BF_OK;
}

static void block_drop(network *net, int b) {
    const activations *own = activations_of(net, b);
    bf_pool_release(net->pool, own->patches);
    bf_pool_release(net->pool, own->normalised);
    bf_pool_release(net->pool, own->winners);
}

static const block_functions CPU_BLOCKS = {block_forward, block_backward, block_drop};

static void apply_dropout(const pass *run) {
    for (int64_t i = 0; i < run->count * FEATURES; i++) run->values[BLOCKS][i] *= run->dropout[i];
}

static bf_status forward(network *net, const sample *samples, pass *run) {
    int64_t count = run->count;
    TAKE(run->values[0], count * INPUT_PIXELS);
    load_pixels(samples, count, run->values[0]);
    TRY(blocks_forward(net, run));
    if (run->slice) {
        TAKE(run->dropout, count * FEATURES);
        draw_dropout(net, count * FEATURES, run->dropout);
        apply_dropout(run);
    }
    TAKE(run->logits, count * CLASSES);
    linear(run->values[BLOCKS], net->state->weights.classifier, count, FEATURES, CLASSES,
           run->logits);
    return BF_OK;
}

static bf_status backward(network *net, const sample *batch, const bf_slice *slice, double *loss) {
    pass run = {.blocks = &CPU_BLOCKS, .count = slice->count, .slice = slice};
    TRY(forward(net, batch + slice->first, &run));
    *loss = cross_entropy(run.logits, batch + slice->first, slice->count);

    float *features = run.values[BLOCKS];
    linear_backward(features, net->state->weights.classifier, run.logits, slice->count, FEATURES,
                    CLASSES, net->state->slice_gradient.classifier, features);
    apply_dropout(&run);
    bf_pool_release(net->pool, run.dropout);
    bf_pool_release(net->pool, run.logits);
    return blocks_backward(net, &run);
}

static bf_status count_correct(network *net, const sample *samples, int64_t count,
                               int64_t *correct) {
    pass run = {.blocks = &CPU_BLOCKS, .count = count};
    TRY(forward(net, samples, &run));
    *correct = count_best_guesses(run.logits, samples, count);
    bf_pool_release(net->pool, run.values[BLOCKS]);
    return bf_pool_release(net->pool, run.logits);
}

static void destroy(network *net) {
    bf_pool_destroy(net->pool);
    free(net);
}

bf_status cpu_network_create(network **created, bf_error *error) {
    *created = NULL;
    cpu_network *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return BF_OUT_OF_MEMORY;
    cpu->net = (network){.device = "the CPU",
                         .remedies[RECOMPUTE] = recompute_remedy(),
                         .backward = backward,
                         .count_correct = count_correct,
                         .destroy = destroy};
    bf_status status = network_init(&cpu->net, NULL, error);
    if (status == BF_OK)
        *created = &cpu->net;
    else
        destroy(&cpu->net);
    return status;
}
