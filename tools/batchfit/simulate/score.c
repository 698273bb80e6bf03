#include "score.h"

#include <math.h>

#include "failure.h"

static double most_room(const track *job) {
    double most = 1;
    for (size_t i = 0; i < job->count; i++) most = fmax(most, job->stretches[i].batch.room);
    return most;
}

/* False if the job ends here. */
static bool take_step(score *total, simulator *host, const track *job, const stretch *at) {
    const bf_step_state *step =
        simulator_step(host, &(scene){.batch = at->batch,
                                      .name = job->name,
                                      .min_slice = job->min_slice,
                                      .evaluates = job->evaluates,
                                      .blocked_seconds = at->blocked_seconds});
    total->faults += step->faults;
    total->waited_seconds += step->waited_seconds;
    total->committed += step->status == BF_OK;
    total->steps_with_remedies += step->status == BF_OK && step->batch.remedies.bits != 0;
    total->inexact_steps += bf_step_kept_exactness(step) == BF_INEXACT && step->status == BF_OK;
    total->skips += step->status == BF_SKIPPED;
    total->give_ups += step->status == BF_GAVE_UP;
    total->stops += step->status == BF_STOPPED;
    if (step->status == BF_OK)
        total->earned += at->price.cost;
    else
        total->cost += at->price.cost_of_loss;
    return step->status != BF_STOPPED && (step->status != BF_GAVE_UP || at->outlives_give_up);
}

static void run_track(score *total, simulator *host, const track *job) {
    bool goes_on = true;
    for (size_t i = 0; i < job->count; i++) {
        const stretch *at = &job->stretches[i];
        int64_t left = at->steps;
        for (; left > 0 && goes_on; left--)
            goes_on = take_step(total, host, job, at) && !simulator_has_failed(host);
        total->steps += at->steps;
        total->cost += (double)left * at->price.cost_of_loss;
    }
    total->cost += host->cost;
}

bool score_policy(score *total, const track *job, const char *policy, bool with_readings,
                  phrase *error) {
    simulator *host = simulator_create(policy, &job->remedies, error);
    if (!host) return false;
    if (with_readings) host->card_room = most_room(job);
    run_track(total, host, job);
    bool failed = simulator_has_failed(host);
    if (failed) *error = explain_failure(host);
    simulator_destroy(host);
    return !failed;
}

void score_oracle(score *total, const track *job) {
    for (size_t i = 0; i < job->count; i++) {
        const stretch *at = &job->stretches[i];
        double cost = (double)at->steps * at->price.cost;
        total->steps += at->steps;
        *(cost > 0 ? &total->committed : &total->skips) += at->steps;
        if (at->price.has_remedies) total->steps_with_remedies += at->steps;
        if (at->price.is_inexact) total->inexact_steps += at->steps;
        total->earned += cost;
        total->cost += cost;
        total->waited_seconds += (double)at->steps * at->blocked_seconds;
    }
}

double score_goodput(const score *total) {
    return total->cost > 0 ? total->earned / total->cost : 0;
}
