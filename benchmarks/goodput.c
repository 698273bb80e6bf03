/* Goodput: the cost of an oracle that always knows the best slice, over the cost that was paid.
 * It runs through the public interface, with and without memory readings.
 *
 * Usage: goodput [traces of each kind]. Fails if any trace misses its target. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <batchfit/batchfit.h>

#include "simulate/cost.h"
#include "simulate/hindsight.h"

/* LEAD is the goodput without readings, less that of the best fixed first slice. */
enum { SEEING, BLIND, LEAD, FIXED, HALVING, COLUMNS };

/* The least that any one trace may reach, in the first three columns. */
static const double targets[][LEAD + 1] = {[TRACE_CALM] = {0.98, 0.97, -0.03},
                                           [TRACE_SIZED] = {0.98, 0.95, -0.03},
                                           [TRACE_RESTLESS] = {0.98, 0, -0.03}};

static const double BYTES_PER_LOAD = 4096;

typedef struct {
    const trace_step *step;
    double base; /* room that a reading shows, and that a slice of any size needs */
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
            int64_t largest = largest_of_balanced(samples, slice);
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
    return slice->count <= trace_limit(run->step) ? BF_OK : BF_OUT_OF_MEMORY;
}

static void roll_back(void *user) {}

static void measure(void *context, int64_t *free_bytes, int64_t *total_bytes) {
    const simulation *run = context;
    *free_bytes = (int64_t)((run->base + run->step->room) * BYTES_PER_LOAD);
    *total_bytes = INT64_C(1) << 40;
}

/* Infinite if any step fails. */
static double batchfit_cost(const trace_step *steps, bool has_readings, double base) {
    simulation run = {steps, base, 0};
    bf_backend backend = BF_BACKEND_INIT;
    backend.context = &run;
    backend.measure = has_readings ? measure : NULL;
    bf_config config = BF_CONFIG_INIT;
    config.options = (const char *const[]){"log=quiet", NULL};
    config.backend = &backend;
    bf_tuner *tuner;
    bf_status status = bf_tuner_create(&config, &tuner, NULL);
    bf_job job = BF_JOB_INIT;
    job.run_slice = run_slice;
    job.roll_back = roll_back;
    job.user = &run;
    for (; run.step < steps + TRACE_STEPS && status == BF_OK; run.step++) {
        job.samples = run.step->samples;
        job.size = run.step->size;
        status = bf_step(tuner, &job, NULL);
    }
    bf_tuner_destroy(tuner);
    return status == BF_OK ? (double)run.cost : INFINITY;
}

static void score(int kind, long seed, double goodputs[COLUMNS]) {
    static trace_step steps[TRACE_STEPS];
    trace_make(kind, (uint64_t)seed, steps);
    double oracle = oracle_cost(steps);
    double base = steps[0].room * (double)(seed % 3) / 4;
    goodputs[SEEING] = oracle / batchfit_cost(steps, true, base);
    goodputs[BLIND] = oracle / batchfit_cost(steps, false, 0);
    goodputs[FIXED] = oracle / hindsight_best_slice(steps).cost;
    goodputs[HALVING] = oracle / halving_cost(steps);
    goodputs[LEAD] = goodputs[BLIND] - goodputs[FIXED];
}

/* Prints one row, and gives the number of traces that miss a target. */
static int compare(int kind, long traces) {
    double mean[COLUMNS] = {0};
    double worst[COLUMNS] = {1, 1, 1, 1, 1};
    int misses = 0;
    for (long seed = 0; seed < traces; seed++) {
        double goodputs[COLUMNS];
        score(kind, seed, goodputs);
        bool is_met = true;
        for (int i = 0; i < COLUMNS; i++) {
            mean[i] += goodputs[i] / (double)traces;
            worst[i] = fmin(worst[i], goodputs[i]);
            is_met &= i > LEAD || goodputs[i] >= targets[trace_family_of(kind)][i];
        }
        misses += !is_met;
    }
    printf("| %-17s | %8.3f | %5.3f | %5.3f | %5.3f | %10.3f | %+10.3f | %10.3f |\n",
           trace_title(kind), mean[SEEING], worst[SEEING], mean[BLIND], worst[BLIND], mean[FIXED],
           worst[LEAD], mean[HALVING]);
    return misses;
}

int main(int argc, char **argv) {
    long traces = argc > 1 ? strtol(argv[1], NULL, 10) : 100;
    if (traces < 1) {
        fprintf(stderr, "usage: goodput [traces of each kind, 1 or more]\n");
        return 2;
    }
    printf("| trace             | readings | worst | none  | worst | best fixed | worst lead | "
           "halve-only |\n"
           "|-------------------|----------|-------|-------|-------|------------|------------|-"
           "-----------|\n");
    int misses = 0;
    for (int kind = 0; kind < TRACE_KINDS; kind++)
        if (trace_family_of(kind) != TRACE_REMEDIED) misses += compare(kind, traces);
    printf("%d traces miss a target\n", misses);
    return misses > 0;
}
