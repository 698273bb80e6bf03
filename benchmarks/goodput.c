/* Goodput: the cost of an oracle that always knows the best slice, over the cost that was paid.
 * It runs through the public interface, without memory readings.
 *
 * Usage: goodput [traces of each kind]. Fails if any trace is below the target. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <batchfit/batchfit.h>

#include "simulate/cost.h"

static const double TARGET = 0.97;

typedef struct {
    int64_t limit;
    int64_t cost;
} simulation;

static double oracle_cost(const trace_step *steps) {
    int64_t cost = 0;
    for (int i = 0; i < TRACE_STEPS; i++) cost += cost_of_oracle(&steps[i]);
    return (double)cost;
}

/* Halves the slice on a fault, and never grows it again. */
static double halving_cost(const trace_step *steps) {
    int64_t cost = 0;
    int64_t slice = INT32_MAX;
    for (int i = 0; i < TRACE_STEPS; i++) {
        int64_t samples = steps[i].samples;
        for (;;) {
            int64_t largest = divide_up(samples, divide_up(samples, slice));
            if (largest <= trace_limit(&steps[i])) break;
            cost += cost_of_slice(largest);
            slice = divide_up(largest, 2);
        }
        cost += cost_of_clean_step(samples, slice);
    }
    return (double)cost;
}

static bf_status run_slice(void *user, const bf_slice *slice) {
    simulation *run = user;
    run->cost += cost_of_slice(slice->count);
    return slice->count <= run->limit ? BF_OK : BF_OUT_OF_MEMORY;
}

static void roll_back(void *user) {}

/* Infinite if any step fails. */
static double batchfit_cost(const trace_step *steps) {
    bf_config config = BF_CONFIG_INIT;
    config.options = (const char *const[]){"log=quiet", NULL};
    bf_tuner *tuner;
    bf_status status = bf_tuner_create(&config, &tuner, NULL);
    simulation run = {0, 0};
    bf_job job = BF_JOB_INIT;
    job.run_slice = run_slice;
    job.roll_back = roll_back;
    job.user = &run;
    for (int i = 0; i < TRACE_STEPS && status == BF_OK; i++) {
        job.samples = steps[i].samples;
        job.size = steps[i].size;
        run.limit = trace_limit(&steps[i]);
        status = bf_step(tuner, &job, NULL);
    }
    bf_tuner_destroy(tuner);
    return status == BF_OK ? (double)run.cost : INFINITY;
}

/* Prints one row, and gives batchfit's worst goodput. */
static double compare(int kind, long traces) {
    static trace_step steps[TRACE_STEPS];
    double mean[2] = {0, 0};
    double worst[2] = {1, 1};
    for (long seed = 0; seed < traces; seed++) {
        trace_make(kind, (uint64_t)seed, steps);
        double costs[2] = {batchfit_cost(steps), halving_cost(steps)};
        for (int rule = 0; rule < 2; rule++) {
            double goodput = oracle_cost(steps) / costs[rule];
            mean[rule] += goodput / (double)traces;
            worst[rule] = fmin(worst[rule], goodput);
        }
    }
    printf("| %-17s | %13.3f | %5.3f | %15.3f | %5.3f |\n", trace_title(kind), mean[0], worst[0],
           mean[1], worst[1]);
    return worst[0];
}

int main(int argc, char **argv) {
    long traces = argc > 1 ? strtol(argv[1], NULL, 10) : 100;
    if (traces < 1) {
        fprintf(stderr, "usage: goodput [traces of each kind, 1 or more]\n");
        return 2;
    }
    printf("| trace             | batchfit mean | worst | halve-only mean | worst |\n"
           "|-------------------|---------------|-------|-----------------|-------|\n");
    double worst = 1;
    for (int kind = 0; kind < TRACE_KINDS; kind++) worst = fmin(worst, compare(kind, traces));
    printf("worst of %ld traces: %.3f (target %.2f)\n", traces * TRACE_KINDS, worst, TARGET);
    return worst >= TARGET ? 0 : 1;
}
