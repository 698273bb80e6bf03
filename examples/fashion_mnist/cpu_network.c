#include <stdlib.h>

#include "network.h"

/* What a block's forward pass leaves for its backward pass. */
typedef struct {
    shape input, output;
    float *patches, *normalised;
    uint8_t *winners;
    moments used;
} block_pass;

typedef struct {
    block_pass blocks[BLOCKS];
    float *features; /* the latest layer's output; on the way back, its gradient */
    float *dropout, *logits;
} pass;

static void update_running(moments *running, const moments *measured, float rate) {
    for (int c = 0; c < MAX_CHANNELS; c++) {
        running->mean[c] += rate * (measured->mean[c] - running->mean[c]);
        running->variance[c] += rate * (measured->variance[c] - running->variance[c]);
    }
}

static bf_status block_forward(network *net, int b, bool training, pass *run) {
    block_pass *own = &run->blocks[b];
    int64_t rows = shape_rows(own->input);
    int64_t inputs = PATCH_PIXELS * own->input.channels;
    TAKE(own->patches, rows * inputs);
    im2col(run->features, own->input, own->patches);
    bf_pool_release(net->pool, run->features);

    TAKE(own->normalised, shape_elements(own->output));
    linear(own->patches, net->state->weights.filters[b], rows, inputs, own->output.channels,
           own->normalised);
    own->used = training ? measure_moments(own->normalised, own->output) : net->state->running[b];
    normalise(own->normalised, own->output, &own->used);

    TAKE(run->features, shape_elements(own->output) / 4);
    TAKE(own->winners, shape_elements(own->output) / 4);
    activate_and_pool(own->normalised, own->output, &net->state->weights.affines[b], run->features,
                      own->winners);
    return BF_OK;
}

static void release_block(network *net, const block_pass *own) {
    bf_pool_release(net->pool, own->patches);
    bf_pool_release(net->pool, own->normalised);
    bf_pool_release(net->pool, own->winners);
}

static bf_status block_backward(network *net, int b, pass *run) {
    block_pass *own = &run->blocks[b];
    batch_norm_pool_backward(own->normalised, own->output, &own->used,
                             &net->state->weights.affines[b], own->winners, run->features,
                             &net->state->slice_gradient.affines[b]);
    bf_pool_release(net->pool, run->features);

    int64_t rows = shape_rows(own->input);
    int64_t inputs = PATCH_PIXELS * own->input.channels;
    float *d_patches = NULL;
    if (b > 0) TAKE(d_patches, rows * inputs);
    linear_backward(own->patches, net->state->weights.filters[b], own->normalised, rows, inputs,
                    own->output.channels, net->state->slice_gradient.filters[b], d_patches);
    release_block(net, own);
    if (b == 0) return BF_OK;

    TAKE(run->features, shape_elements(own->input));
    col2im(d_patches, own->input, run->features);
    return bf_pool_release(net->pool, d_patches);
}

static bf_status forward(network *net, const sample *samples, int64_t count, bool training,
                         pass *run) {
    TAKE(run->features, count * INPUT_PIXELS);
    load_pixels(samples, count, run->features);
    for (int b = 0; b < BLOCKS; b++) {
        run->blocks[b] =
            (block_pass){.input = block_input(b, count), .output = block_output(b, count)};
        TRY(block_forward(net, b, training, run));
        if (!training) release_block(net, &run->blocks[b]);
    }
    if (training) {
        TAKE(run->dropout, count * FEATURES);
        draw_dropout(net, count * FEATURES, run->dropout);
        for (int64_t i = 0; i < count * FEATURES; i++) run->features[i] *= run->dropout[i];
    }
    TAKE(run->logits, count * CLASSES);
    linear(run->features, net->state->weights.classifier, count, FEATURES, CLASSES, run->logits);
    return BF_OK;
}

static bf_status backward(network *net, const sample *batch, const bf_slice *slice, double *loss) {
    model *state = net->state;
    pass run;
    TRY(forward(net, batch + slice->first, slice->count, true, &run));
    for (int b = 0; b < BLOCKS; b++)
        update_running(&state->running[b], &run.blocks[b].used, (float)running_rate(slice));
    *loss = cross_entropy(run.logits, batch + slice->first, slice->count);

    linear_backward(run.features, state->weights.classifier, run.logits, slice->count, FEATURES,
                    CLASSES, state->slice_gradient.classifier, run.features);
    for (int64_t i = 0; i < slice->count * FEATURES; i++) run.features[i] *= run.dropout[i];
    bf_pool_release(net->pool, run.dropout);
    bf_pool_release(net->pool, run.logits);
    for (int b = BLOCKS - 1; b >= 0; b--) TRY(block_backward(net, b, &run));
    return BF_OK;
}

static bf_status count_correct(network *net, const sample *samples, int64_t count,
                               int64_t *correct) {
    pass run;
    TRY(forward(net, samples, count, false, &run));
    *correct = count_best_guesses(run.logits, samples, count);
    bf_pool_release(net->pool, run.features);
    return bf_pool_release(net->pool, run.logits);
}

static void destroy(network *net) {
    bf_pool_destroy(net->pool);
    free(net);
}

bf_status cpu_network_create(network **created, bf_error *error) {
    network *net = *created = malloc(sizeof *net);
    if (!net) return BF_OUT_OF_MEMORY;
    *net = (network){.device = "the CPU",
                     .backward = backward,
                     .count_correct = count_correct,
                     .destroy = destroy};
    bf_status status = network_init(net, NULL, error);
    if (status == BF_OK) return BF_OK;
    destroy(net);
    *created = NULL;
    return status;
}
