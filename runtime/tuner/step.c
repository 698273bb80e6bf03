/* bf_step and bf_map: checks the job, runs it, and fills in the result. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "actions.h"
#include "host/reload.h"

/* The first release's result ended before its remedies. */
static bool is_initialised(const bf_result *result) {
    return result->struct_size >= offsetof(bf_result, remedies);
}

/* The first release's job ended before these, and a later one's before its min_slice. */
static bool has_coupling_and_sizes(const bf_job *job) {
    return job->struct_size >= offsetof(bf_job, min_slice);
}

static bf_coupling coupling_of(const bf_job *job) {
    return has_coupling_and_sizes(job) ? job->coupling : BF_SAMPLES_UNCHECKED;
}

static void list_remedies(const bf_tuner *tuner, bf_remedy_set remedies, bf_result *result) {
    if (!BF_IS_WHOLE(bf_result, result, remedies)) return;
    result->remedies[0] = '\0';
    if (remedies.bits == 0) return;
    char names[BF_MESSAGE_BYTES];
    bf_remedies_list(&tuner->host->machine.offers.names, remedies, ",", names);
    memcpy(result->remedies, names, strlen(names) + 1);
}

static bf_status read_job(const bf_tuner *tuner, const bf_job *job, bf_request *request,
                          bf_error *error) {
    static const bf_slicing slicings[] = {[BF_SAMPLES_UNCHECKED] = BF_SLICING_UNCHECKED,
                                          [BF_SAMPLES_INDEPENDENT] = BF_SLICING_EXACT,
                                          [BF_SAMPLES_MEET] = BF_SLICING_INEXACT};
    if (!job) return BF_FAIL(error, BF_INVALID_ARGUMENT, "the job is NULL");
    if (job->struct_size < offsetof(bf_job, coupling))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the job from BF_JOB_INIT");
    if (!job->run_slice) return BF_FAIL(error, BF_INVALID_ARGUMENT, "job.run_slice is NULL");
    if (job->name) request->name = job->name;
    request->samples = job->samples;
    request->size = job->size;
    if (BF_IS_WHOLE(bf_job, job, min_slice)) request->min_slice = job->min_slice;
    if (bf_request_check(request, "job.", error) != BF_OK) return BF_INVALID_ARGUMENT;
    if (has_coupling_and_sizes(job) && job->sizes &&
        bf_request_take_sizes(request, job->sizes, "job.", error) != BF_OK)
        return BF_INVALID_ARGUMENT;
    if (job->reduction != BF_MEAN && job->reduction != BF_SUM)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "job.reduction must be BF_MEAN or BF_SUM");
    if ((size_t)coupling_of(job) >= BF_COUNT(slicings))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "job.coupling must be BF_SAMPLES_UNCHECKED, BF_SAMPLES_INDEPENDENT or "
                       "BF_SAMPLES_MEET");
    request->verdict.slicing = slicings[coupling_of(job)];
    if (!(job->max_grad_norm >= 0))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "job.max_grad_norm must be 0 or more, not %g",
                       job->max_grad_norm);
    if ((job->check_finite || job->max_grad_norm > 0) &&
        tuner->registry.roles[BF_GRADIENT].count == 0)
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "job.check_finite and job.max_grad_norm need registered gradients");
    return BF_OK;
}

static bf_status weigh_batch(const bf_job *job, double *weight, bf_error *error) {
    double sum = job->weights ? 0 : (double)job->samples;
    for (int64_t i = 0; job->weights && i < job->samples; i++) {
        if (!(job->weights[i] >= 0 && isfinite(job->weights[i])))
            return BF_FAIL(error, BF_INVALID_ARGUMENT,
                           "job.weights[%" PRId64 "] must be finite and 0 or more, not %g", i,
                           job->weights[i]);
        sum += job->weights[i];
    }
    if (!isfinite(sum))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "the sum of job.weights overflows");
    *weight = sum;
    return BF_OK;
}

static bf_status admit(bf_tuner *tuner, const bf_job *job, const bf_result *result,
                       bool is_pool_taken, bf_request *request, double *weight, bf_error *error) {
    if (is_pool_taken)
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "another thread is running a step on the same pool; give each thread a "
                       "pool of its own");
    if (result && !is_initialised(result))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the result from BF_RESULT_INIT");
    if (read_job(tuner, job, request, error) != BF_OK || weigh_batch(job, weight, error) != BF_OK)
        return BF_INVALID_ARGUMENT;
    const bf_backend *backend = &tuner->registry.backend;
    error->message[0] = '\0';
    return backend->admit_step(backend->context, error);
}

/* A step starts on all ranks or on none, and its slices are weighted over all. */
static bf_status admit_together(bf_agreement *agreement, bf_status admitted, double *weight,
                                bf_error *error) {
    bf_outcome agreed = bf_agreement_reach(agreement, &(bf_outcome){.status = admitted}, weight);
    if (admitted != BF_OK || agreed.status == BF_OK) return admitted;
    if (agreement->is_cut_off) return BF_FAIL(error, BF_FAILED, BF_CUT_OFF);
    return BF_FAIL(error, BF_FAILED, "rank %d could not start the step: %s", agreed.blame.rank,
                   bf_status_text(agreed.status));
}

/* Tells whether there is a result to carry the message. */
static bool write_refusal(bf_result *result, const char *message) {
    if (!result || !is_initialised(result)) return false;
    memcpy(result, &(bf_result){.struct_size = result->struct_size}, offsetof(bf_result, remedies));
    if (BF_IS_WHOLE(bf_result, result, remedies)) result->remedies[0] = '\0';
    snprintf(result->message, sizeof result->message, "%s", message);
    return true;
}

static bf_status turn_away(bf_tuner *tuner, bf_result *result, bf_obstacle obstacle) {
    if (!write_refusal(result, bf_obstacle_text(obstacle))) bf_tuner_warn(tuner, obstacle);
    return BF_INVALID_ARGUMENT;
}

static void fill_result(const bf_run *run, bf_result *result) {
    const bf_step_state *step = run->step;
    result->slices = step->slices_done;
    result->slice = step->largest_done;
    result->samples_done = step->first;
    result->attempts = step->attempts;
    result->waited_seconds = step->waited_seconds;
    result->grad_norm = run->grad_norm;
    result->cause = step->fault.status;
    result->exact = bf_step_kept_exactness(step);
    result->message[0] = '\0';
    list_remedies(run->tuner, step->batch.remedies, result);
}

static bf_identity identify(const bf_tuner *tuner) {
    const bf_backend *backend = &tuner->registry.backend;
    bf_identity identity = {bf_registry_hash_model(&tuner->registry), BF_UNKNOWN};
    int64_t free_bytes;
    backend->measure(backend->context, &free_bytes, &identity.capacity);
    return identity;
}

static bf_status run_job(bf_tuner *tuner, const bf_job *job, bool evaluates, bool is_pool_taken,
                         bf_result *result) {
    bf_error error; /* left unwritten: clearing it would cost more than the rest of a quiet step */
    bf_request request = {.name = evaluates ? "eval" : "train",
                          .evaluates = evaluates,
                          .across_ranks = !evaluates && tuner->agreement.ballots,
                          .levels = tuner->host->machine.offers.levels};
    double weight = 0;
    bf_status admitted = admit(tuner, job, result, is_pool_taken, &request, &weight, &error);
    if (request.across_ranks)
        admitted = admit_together(&tuner->agreement, admitted, &weight, &error);
    if (admitted != BF_OK) {
        if (!write_refusal(result, error.message))
            bf_log_write(&tuner->host->log, BF_LOG_WARNING, "%s", error.message);
        return admitted;
    }

    double total_weight = job->reduction == BF_MEAN && weight > 0 ? weight : 1;
    bf_run run = {.tuner = tuner, .step = &tuner->host->machine.step, .total_weight = total_weight};
    memcpy(&run.job, job, offsetof(bf_job, coupling));
    if (bf_reload_is_on(tuner->host)) bf_reload_if_changed(tuner->host);
    tuner->in_step = true;
    if (bf_records_want_identity(&tuner->host->records))
        tuner->host->records.identity = identify(tuner);
    bf_run_to_finish(&run, bf_host_begin(tuner->host, &request));
    tuner->in_step = false;
    if (bf_claim_is_inherited(&tuner->claim)) return turn_away(tuner, result, BF_FORKED);
    if (result) fill_result(&run, result);
    if (run.step->status != BF_OK)
        bf_host_report_failure(tuner->host, result ? result->message : error.message,
                               BF_MESSAGE_BYTES);
    return run.step->status;
}

/* A step inside another tuner's callback may share its pool, since their attempts nest. */
static bf_status claim_and_run(bf_tuner *tuner, const bf_job *job, bool evaluates,
                               bf_result *result) {
    if (!tuner) {
        write_refusal(result, "the tuner is NULL");
        return BF_INVALID_ARGUMENT;
    }
    bf_obstacle obstacle = bf_claim_take(&tuner->claim);
    if (obstacle != BF_NO_OBSTACLE) return turn_away(tuner, result, obstacle);
    bf_claim *pool = tuner->pool ? bf_pool_claim(tuner->pool) : NULL;
    obstacle = pool ? bf_claim_take(pool) : BF_NO_OBSTACLE;
    bf_status status = run_job(tuner, job, evaluates, obstacle == BF_OTHER_THREAD, result);
    if (pool && obstacle == BF_NO_OBSTACLE) bf_claim_release(pool);
    bf_claim_release(&tuner->claim);
    return status;
}

bf_status bf_step(bf_tuner *tuner, const bf_job *job, bf_result *result) {
    return claim_and_run(tuner, job, false, result);
}

bf_status bf_map(bf_tuner *tuner, const bf_job *job, bf_result *result) {
    return claim_and_run(tuner, job, true, result);
}
