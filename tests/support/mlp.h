/* A float64 network of one hidden layer, whose every temporary comes from a pool. */
#ifndef TESTS_MLP_H
#define TESTS_MLP_H

#include <batchfit/batchfit.h>

enum { MLP_INPUTS = 5, MLP_HIDDEN = 7, MLP_SAMPLES = 37 };
enum { MLP_WEIGHTS = (MLP_INPUTS + 1) * MLP_HIDDEN };

/* Everything that a step changes, with no padding, so that it can be compared as bytes. */
typedef struct mlp_state {
    double weights[MLP_WEIGHTS];
    double velocity[MLP_WEIGHTS];
    double gradient[MLP_WEIGHTS];
    double running_mean[MLP_HIDDEN];
    uint64_t random;
    int64_t unregistered_count; /* restored by the job's roll_back */
} mlp_state;

typedef struct mlp {
    mlp_state state;
    int64_t committed_count;
    double inputs[MLP_SAMPLES][MLP_INPUTS];
    double targets[MLP_SAMPLES];
    const double *sample_weights; /* or NULL */
    bool has_dropout;
    bf_pool *pool;
} mlp;

void mlp_init(mlp *net, bf_pool *pool, bool has_dropout);
bf_status mlp_register(mlp *net, bf_tuner *tuner);

/* After a committed step, the caller sets committed_count. */
bf_job mlp_job(mlp *net);

/* The loss of one sample, without dropout. */
double mlp_loss(const mlp *net, int64_t sample);

/* A step over the given number of balanced slices, by a plain loop with no tuner. */
void mlp_plain_step(mlp *net, int64_t slices);

#endif
