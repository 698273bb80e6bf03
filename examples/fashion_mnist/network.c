#include "network.h"

#include <math.h>
#include <string.h>

#include "examples/random.h"

static const float DROPOUT = 0.25F;
static const float MOMENTUM = 0.9F;
static const double BATCH_NORM_MOMENTUM = 0.1;

/* Takes `count` elements from the pool, or leaves the function with the status. */
#define TAKE(pointer, count)                                                                       \
    do {                                                                                           \
        void *block;                                                                               \
        bf_status took = bf_pool_take(net->pool, (size_t)(count) * sizeof *(pointer), &block);     \
        if (took != BF_OK) return took;                                                            \
        (pointer) = block;                                                                         \
    } while (0)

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
    float *logits;
} pass;

static void fill_randomly(float *weights, int count, int inputs, uint64_t *random) {
    for (int i = 0; i < count; i++)
        weights[i] = (float)((2 * random_fraction(random) - 1) / sqrt(inputs));
}

void network_init(network *net, bf_pool *pool, uint64_t seed) {
    memset(net, 0, sizeof *net);
    net->pool = pool;
    net->random = seed;
    for (int b = 0, inputs = PATCH_PIXELS; b < BLOCKS; b++) {
        int channels = MAX_CHANNELS >> (BLOCKS - 1 - b);
        fill_randomly(net->weights.filters[b], inputs * channels, inputs, &net->random);
        for (int c = 0; c < channels; c++)
            net->weights.affines[b].scale[c] = net->running[b].variance[c] = 1;
        inputs = PATCH_PIXELS * channels;
    }
    fill_randomly(net->weights.classifier, FEATURES * CLASSES, FEATURES, &net->random);
}

static bf_tensor as_tensor(parameters *values) {
    return (bf_tensor){values, PARAMETER_COUNT, BF_FLOAT32};
}

bf_status network_register(network *net, bf_tuner *tuner, bf_error *error) {
    const struct {
        bf_role role;
        bf_tensor tensor;
    } changed[] = {
        {BF_STATE, {net->running, sizeof net->running, BF_BYTES}},
        {BF_HOST_STATE, {&net->random, sizeof net->random, BF_BYTES}},
        {BF_PARAMETER, as_tensor(&net->weights)},
        {BF_PARAMETER, as_tensor(&net->velocity)},
    };
    bf_status status = bf_tuner_register_accumulator(tuner, as_tensor(&net->gradient),
                                                     as_tensor(&net->slice_gradient), error);
    for (size_t i = 0; status == BF_OK && i < sizeof changed / sizeof changed[0]; i++)
        status = bf_tuner_register(tuner, changed[i].role, changed[i].tensor, error);
    return status;
}

/* Running statistics age by the same amount in each step, however many slices it has. */
static void update_running(moments *running, const moments *measured, int64_t slices) {
    float rate = (float)(1 - pow(1 - BATCH_NORM_MOMENTUM, 1 / (double)slices));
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
    linear(own->patches, net->weights.filters[b], rows, inputs, own->output.channels,
           own->normalised);
    own->used = training ? measure_moments(own->normalised, own->output) : net->running[b];
    normalise(own->normalised, own->output, &own->used);

    TAKE(run->features, shape_elements(own->output) / 4);
    TAKE(own->winners, shape_elements(own->output) / 4);
    activate_and_pool(own->normalised, own->output, &net->weights.affines[b], run->features,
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
    batch_norm_pool_backward(own->normalised, own->output, &own->used, &net->weights.affines[b],
                             own->winners, run->features, &net->slice_gradient.affines[b]);
    bf_pool_release(net->pool, run->features);

    int64_t rows = shape_rows(own->input);
    int64_t inputs = PATCH_PIXELS * own->input.channels;
    float *d_patches = NULL;
    if (b > 0) TAKE(d_patches, rows * inputs);
    linear_backward(own->patches, net->weights.filters[b], own->normalised, rows, inputs,
                    own->output.channels, net->slice_gradient.filters[b], d_patches);
    release_block(net, own);
    if (b == 0) return BF_OK;

    TAKE(run->features, shape_elements(own->input));
    col2im(d_patches, own->input, run->features);
    return bf_pool_release(net->pool, d_patches);
}

static bf_status forward(network *net, const sample *samples, int64_t count, bool training,
                         pass *run) {
    TAKE(run->features, count * IMAGE_PIXELS);
    for (int64_t i = 0; i < count; i++)
        for (int p = 0; p < IMAGE_PIXELS; p++)
            run->features[i * IMAGE_PIXELS + p] = (float)samples[i].pixels[p] / 255;

    shape input = {count, IMAGE_SIDE, 1};
    for (int b = 0; b < BLOCKS; b++) {
        shape output = {count, input.side, MAX_CHANNELS >> (BLOCKS - 1 - b)};
        run->blocks[b] = (block_pass){.input = input, .output = output};
        bf_status status = block_forward(net, b, training, run);
        if (status != BF_OK) return status;
        if (!training) release_block(net, &run->blocks[b]);
        input = (shape){count, output.side / 2, output.channels};
    }

    for (int64_t i = 0; training && i < count * FEATURES; i++)
        run->features[i] *= (float)(random_fraction(&net->random) >= DROPOUT) / (1 - DROPOUT);
    TAKE(run->logits, count * CLASSES);
    linear(run->features, net->weights.classifier, count, FEATURES, CLASSES, run->logits);
    return BF_OK;
}

static int best_class(const float *logits) {
    int best = 0;
    for (int c = 1; c < CLASSES; c++)
        if (logits[c] > logits[best]) best = c;
    return best;
}

/* Gives the mean cross-entropy, and overwrites the logits with its gradient. */
static double cross_entropy(float *logits, const sample *samples, int64_t count) {
    double loss = 0;
    for (int64_t i = 0; i < count; i++, logits += CLASSES) {
        float highest = logits[best_class(logits)];
        float sum = 0;
        for (int c = 0; c < CLASSES; c++) sum += expf(logits[c] - highest);
        loss += logf(sum) + highest - logits[samples[i].label];
        for (int c = 0; c < CLASSES; c++) {
            float probability = expf(logits[c] - highest) / sum;
            logits[c] = (probability - (float)(c == samples[i].label)) / (float)count;
        }
    }
    return loss / (double)count;
}

bf_status network_backward(network *net, const sample *batch, const bf_slice *slice, double *loss) {
    const sample *samples = batch + slice->first;
    pass run;
    bf_status status = forward(net, samples, slice->count, true, &run);
    if (status != BF_OK) return status;
    for (int b = 0; b < BLOCKS; b++)
        update_running(&net->running[b], &run.blocks[b].used, slice->slices);
    *loss = cross_entropy(run.logits, samples, slice->count);

    float *d_features;
    TAKE(d_features, slice->count * FEATURES);
    linear_backward(run.features, net->weights.classifier, run.logits, slice->count, FEATURES,
                    CLASSES, net->slice_gradient.classifier, d_features);
    /* A feature is 0 where dropout or ReLU stopped it, and then it passes no gradient back. */
    for (int64_t i = 0; i < slice->count * FEATURES; i++)
        run.features[i] = (float)(run.features[i] > 0) * d_features[i] / (1 - DROPOUT);
    bf_pool_release(net->pool, d_features);
    bf_pool_release(net->pool, run.logits);

    for (int b = BLOCKS - 1; b >= 0 && status == BF_OK; b--) status = block_backward(net, b, &run);
    return status;
}

bf_status network_count_correct(network *net, const sample *samples, int64_t count,
                                int64_t *correct) {
    pass run;
    bf_status status = forward(net, samples, count, false, &run);
    if (status != BF_OK) return status;
    *correct = 0;
    for (int64_t i = 0; i < count; i++)
        *correct += best_class(run.logits + i * CLASSES) == samples[i].label;
    bf_pool_release(net->pool, run.features);
    return bf_pool_release(net->pool, run.logits);
}

void network_update(network *net, float learning_rate) {
    bf_tensor weights = as_tensor(&net->weights);
    bf_tensor velocity = as_tensor(&net->velocity);
    bf_tensor gradient = as_tensor(&net->gradient);
    bf_tensors_accumulate(&velocity, &gradient, 1, MOMENTUM, 1);
    bf_tensors_accumulate(&weights, &velocity, 1, 1, -learning_rate);
}
