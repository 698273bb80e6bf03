#include "score.h"

#include "cost.h"
#include "failure.h"

/* A lost batch earns nothing, and costs as if it ran in slices of one. So losing it is always
 * worse than running it, however clumsily. */
static double cost_of_loss(const trace_step *batch) {
    return trace_limit(batch) > 0 ? (double)cost_of_clean_step(batch->samples, 1) : 0;
}

static int64_t most_room(const track *job) {
    int64_t most = 1;
    for (size_t i = 0; i < job->count; i++) most = bf_max(most, job->stretches[i].batch.room);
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
    total->skips += step->status == BF_SKIPPED;
    total->give_ups += step->status == BF_GAVE_UP;
    if (step->status == BF_OK)
        total->earned += (double)cost_of_oracle(&at->batch);
    else
        total->cost += cost_of_loss(&at->batch);
    return step->status != BF_GAVE_UP || at->outlives_give_up;
}

static void run_track(score *total, simulator *host, const track *job) {
    bool goes_on = true;
    for (size_t i = 0; i < job->count; i++) {
        const stretch *at = &job->stretches[i];
        int64_t left = at->steps;
        for (; left > 0 && goes_on; left--)
            goes_on = take_step(total, host, job, at) && !simulator_has_failed(host);
        total->steps += at->steps;
        total->cost += (double)left * cost_of_loss(&at->batch);
    }
    total->cost += host->cost;
}

bool score_policy(score *total, const track *job, const char *policy, bool with_readings,
                  phrase *error) {
    simulator *host = simulator_create(policy, error);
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
        double cost = (double)at->steps * (double)cost_of_oracle(&at->batch);
        total->steps += at->steps;
        *(cost > 0 ? &total->committed : &total->skips) += at->steps;
        total->earned += cost;
        total->cost += cost;
        total->waited_seconds += (double)at->steps * at->blocked_seconds;
    }
}

double score_goodput(const score *total) {
    return total->cost > 0 ? total->earned / total->cost : 0;
}
