#include "network.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "examples/random.h"

static const float DROPOUT = 0.25F;
static const float MOMENTUM = 0.9F;
static const double BATCH_NORM_MOMENTUM = 0.1;

shape block_output(int b, int64_t count) {
    return (shape){count, INPUT_SIDE >> b, MAX_CHANNELS >> (BLOCKS - 1 - b)};
}

shape block_input(int b, int64_t count) {
    return (shape){count, INPUT_SIDE >> b, b == 0 ? 1 : block_output(b - 1, count).channels};
}

static void fill_randomly(float *weights, int count, int inputs, uint64_t *random) {
    for (int i = 0; i < count; i++)
        weights[i] = (float)((2 * random_fraction(random) - 1) / sqrt(inputs));
}

static void draw_model(model *first, uint64_t *random) {
    memset(first, 0, sizeof *first);
    for (int b = 0; b < BLOCKS; b++) {
        int inputs = PATCH_PIXELS * (int)block_input(b, 1).channels;
        int channels = (int)block_output(b, 1).channels;
        fill_randomly(first->weights.filters[b], inputs * channels, inputs, random);
        for (int c = 0; c < channels; c++)
            first->weights.affines[b].scale[c] = first->running[b].variance[c] = 1;
    }
    fill_randomly(first->weights.classifier, FEATURES * CLASSES, FEATURES, random);
}

/* A snapshot is host memory that any back end can copy from. */
static bf_status place_model(network *net) {
    const bf_backend *backend = bf_pool_backend(net->pool);
    TAKE(net->state, 1);
    bf_tensor placed = {net->state, sizeof(model), BF_BYTES};
    bf_tensor staged = placed;
    TRY(backend->allocate_snapshot(backend->context, sizeof(model), &staged.data));
    net->random = 1;
    draw_model(staged.data, &net->random);
    bf_status status = backend->copy(backend->context, &placed, &staged, 1);
    backend->release_snapshot(backend->context, staged.data, sizeof(model));
    return status;
}

bf_status network_init(network *net, const bf_backend *backend, bf_error *error) {
    TRY(bf_pool_create(backend, &net->pool, error));
    bf_status status = place_model(net);
    if (status != BF_OK)
        snprintf(error->message, sizeof error->message, "cannot place the model: %s",
                 bf_status_text(status));
    return status;
}

static bf_tensor as_tensor(parameters *values) {
    return (bf_tensor){values, PARAMETER_COUNT, BF_FLOAT32};
}

static bf_status register_state(network *net, bf_tuner *tuner, bf_error *error) {
    model *state = net->state;
    bf_tensor running = {state->running, sizeof state->running, BF_BYTES};
    bf_tensor random = {&net->random, sizeof net->random, BF_BYTES};
    TRY(bf_tuner_register_accumulator(tuner, as_tensor(&state->gradient),
                                      as_tensor(&state->slice_gradient), error));
    TRY(bf_tuner_register(tuner, BF_STATE, running, error));
    TRY(bf_tuner_register(tuner, BF_HOST_STATE, random, error));
    TRY(bf_tuner_register(tuner, BF_PARAMETER, as_tensor(&state->weights), error));
    return bf_tuner_register(tuner, BF_PARAMETER, as_tensor(&state->velocity), error);
}

bf_status network_create_tuner(network *net, bf_config config, bf_tuner **tuner, bf_error *error) {
    const bf_remedy *offered[REMEDIES + 1] = {NULL};
    for (int i = 0; i < REMEDIES && net->remedies[i].name; i++) offered[i] = &net->remedies[i];
    config.remedies = offered;
    config.pool = net->pool;
    TRY(bf_tuner_create(&config, tuner, error));
    return register_state(net, *tuner, error);
}

bf_status network_update(network *net, float learning_rate) {
    const bf_backend *backend = bf_pool_backend(net->pool);
    bf_tensor weights = as_tensor(&net->state->weights);
    bf_tensor velocity = as_tensor(&net->state->velocity);
    bf_tensor gradient = as_tensor(&net->state->gradient);
    TRY(backend->accumulate(backend->context, &velocity, &gradient, 1, MOMENTUM, 1));
    return backend->accumulate(backend->context, &weights, &velocity, 1, 1, -learning_rate);
}

void load_pixels(const sample *samples, int64_t count, float *pixels) {
    enum { BORDER = (INPUT_SIDE - IMAGE_SIDE) / 2 };
    memset(pixels, 0, (size_t)count * INPUT_PIXELS * sizeof *pixels);
    for (int64_t i = 0; i < count; i++, pixels += INPUT_PIXELS)
        for (int p = 0; p < IMAGE_PIXELS; p++) {
            int at = (BORDER + p / IMAGE_SIDE) * INPUT_SIDE + BORDER + p % IMAGE_SIDE;
            pixels[at] = (float)samples[i].pixels[p] / 255;
        }
}

void draw_dropout(network *net, int64_t count, float *factors) {
    for (int64_t i = 0; i < count; i++)
        factors[i] = (float)(random_fraction(&net->random) >= DROPOUT) / (1 - DROPOUT);
}

/* The statistics age by the same amount in each step, however many slices it has. */
double running_rate(const bf_slice *slice) {
    return 1 - pow(1 - BATCH_NORM_MOMENTUM, 1 / (double)slice->slices);
}

static int best_class(const float *logits) {
    int best = 0;
    for (int c = 1; c < CLASSES; c++)
        if (logits[c] > logits[best]) best = c;
    return best;
}

double cross_entropy(float *logits, const sample *samples, int64_t count) {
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

int64_t count_best_guesses(const float *logits, const sample *samples, int64_t count) {
    int64_t correct = 0;
    for (int64_t i = 0; i < count; i++)
        correct += best_class(logits + i * CLASSES) == samples[i].label;
    return correct;
}
