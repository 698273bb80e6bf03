#include "mlp.h"

#include "testing.h"

enum { OUTPUT_WEIGHTS = MLP_INPUTS * MLP_HIDDEN };

void mlp_init(mlp *net, bf_pool *pool, bool has_dropout) {
    *net = (mlp){.state.random = 7, .has_dropout = has_dropout, .pool = pool};
    uint64_t *random = &net->state.random;
    for (int i = 0; i < MLP_WEIGHTS; i++) net->state.weights[i] = random_fraction(random) - 0.5;
    for (int s = 0; s < MLP_SAMPLES; s++) {
        for (int i = 0; i < MLP_INPUTS; i++) net->inputs[s][i] = random_fraction(random) * 2 - 1;
        net->targets[s] = random_fraction(random);
    }
}

bf_status mlp_register(mlp *net, bf_tuner *tuner) {
    mlp_state *state = &net->state;
    const bf_role roles[] = {BF_PARAMETER, BF_PARAMETER, BF_GRADIENT, BF_STATE, BF_HOST_STATE};
    const bf_tensor tensors[] = {{state->weights, MLP_WEIGHTS, BF_FLOAT64},
                                 {state->velocity, MLP_WEIGHTS, BF_FLOAT64},
                                 {state->gradient, MLP_WEIGHTS, BF_FLOAT64},
                                 {state->running_mean, MLP_HIDDEN, BF_FLOAT64},
                                 {&state->random, sizeof state->random, BF_BYTES}};
    bf_status status = BF_OK;
    for (size_t i = 0; i < BF_COUNT(roles) && status == BF_OK; i++)
        status = bf_tuner_register(tuner, roles[i], tensors[i], NULL);
    return status;
}

static double activation(const mlp *net, int64_t sample, int unit) {
    double sum = 0;
    for (int i = 0; i < MLP_INPUTS; i++)
        sum += net->state.weights[unit * MLP_INPUTS + i] * net->inputs[sample][i];
    return tanh(sum);
}

static double miss(const mlp *net, int64_t sample, const double *hidden) {
    double output = 0;
    for (int h = 0; h < MLP_HIDDEN; h++)
        output += net->state.weights[OUTPUT_WEIGHTS + h] * hidden[h];
    return output - net->targets[sample];
}

double mlp_loss(const mlp *net, int64_t sample) {
    double hidden[MLP_HIDDEN];
    for (int h = 0; h < MLP_HIDDEN; h++) hidden[h] = activation(net, sample, h);
    return pow(miss(net, sample, hidden), 2) / 2;
}

static double sample_weight(const mlp *net, int64_t sample) {
    return net->sample_weights ? net->sample_weights[sample] : 1;
}

static void forward(mlp *net, const bf_slice *slice, double *hidden) {
    for (int64_t s = 0; s < slice->count; s++)
        for (int h = 0; h < MLP_HIDDEN; h++, hidden++) {
            bool dropped = net->has_dropout && random_fraction(&net->state.random) < 0.3;
            *hidden = dropped ? 0 : activation(net, slice->first + s, h);
            net->state.running_mean[h] += 0.01 * (*hidden - net->state.running_mean[h]);
        }
}

/* State and gradients change between the allocations, and a failure releases nothing. */
static bf_status run_slice(void *user, const bf_slice *slice) {
    mlp *net = user;
    size_t count = (size_t)slice->count;
    void *blocks[3];
    net->state.unregistered_count++;
    if (bf_pool_take(net->pool, count * MLP_HIDDEN * sizeof(double), &blocks[0]))
        return BF_OUT_OF_MEMORY;
    double(*hidden)[MLP_HIDDEN] = blocks[0];
    forward(net, slice, blocks[0]);

    if (bf_pool_take(net->pool, count * sizeof(double), &blocks[1])) return BF_OUT_OF_MEMORY;
    double *d_output = blocks[1];
    double slice_weight = 0;
    for (int64_t s = 0; s < slice->count; s++) slice_weight += sample_weight(net, slice->first + s);
    for (int64_t s = 0; s < slice->count; s++) {
        double share = slice->weight * sample_weight(net, slice->first + s) / slice_weight;
        d_output[s] = share * miss(net, slice->first + s, hidden[s]);
        for (int h = 0; h < MLP_HIDDEN; h++)
            net->state.gradient[OUTPUT_WEIGHTS + h] += d_output[s] * hidden[s][h];
    }

    if (bf_pool_take(net->pool, MLP_HIDDEN * sizeof(double), &blocks[2])) return BF_OUT_OF_MEMORY;
    double *d_sum = blocks[2];
    for (int64_t s = 0; s < slice->count; s++)
        for (int h = 0; h < MLP_HIDDEN; h++) {
            double slope = hidden[s][h] == 0 ? 0 : 1 - hidden[s][h] * hidden[s][h];
            d_sum[h] = d_output[s] * net->state.weights[OUTPUT_WEIGHTS + h] * slope;
            for (int i = 0; i < MLP_INPUTS; i++)
                net->state.gradient[h * MLP_INPUTS + i] +=
                    d_sum[h] * net->inputs[slice->first + s][i];
        }
    for (int i = 0; i < 3; i++) assert_ok(bf_pool_release(net->pool, blocks[i]));
    return BF_OK;
}

/* As optimizers do, it allocates after it has changed some of the weights. */
static bf_status update(void *user) {
    mlp *net = user;
    for (int first = 0; first < MLP_WEIGHTS; first += MLP_WEIGHTS / 2) {
        void *scratch;
        if (bf_pool_take(net->pool, 16 + (size_t)first, &scratch)) return BF_OUT_OF_MEMORY;
        for (int i = first; i < first + MLP_WEIGHTS / 2; i++) {
            net->state.velocity[i] = 0.9 * net->state.velocity[i] + net->state.gradient[i];
            net->state.weights[i] -= 0.1 * net->state.velocity[i];
        }
        assert_ok(bf_pool_release(net->pool, scratch));
    }
    return BF_OK;
}

static void roll_back(void *user) {
    mlp *net = user;
    net->state.unregistered_count = net->committed_count;
}

bf_job mlp_job(mlp *net) {
    bf_job job = BF_JOB_INIT;
    job.samples = MLP_SAMPLES;
    job.run_slice = run_slice;
    job.update = update;
    job.roll_back = roll_back;
    job.weights = net->sample_weights;
    job.user = net;
    return job;
}

void mlp_plain_step(mlp *net, int64_t slices) {
    memset(net->state.gradient, 0, sizeof net->state.gradient);
    bf_slice slice = {.first = 0};
    for (int64_t i = 0; i < slices; i++, slice.first += slice.count) {
        slice.count = MLP_SAMPLES / slices + (i < MLP_SAMPLES % slices);
        slice.weight = (double)slice.count / MLP_SAMPLES;
        assert_ok(run_slice(net, &slice));
    }
    assert_ok(update(net));
}
