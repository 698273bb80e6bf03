#include "convolution.h"

#include <string.h>

#include "errors.h"

typedef struct {
    int id;
    cudnnStatus_t status;
    bool is_deterministic;
} candidate;

bf_status bf_cudnn_status(cudnnStatus_t status) {
    switch (status) {
    case CUDNN_STATUS_SUCCESS: return BF_OK;
    case CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED:
    case CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED:
        return bf_cuda_settle(BF_OUT_OF_MEMORY);
    /* What a tensor of 2^31 elements gets. The other codes of this category name other causes. */
    case CUDNN_STATUS_NOT_SUPPORTED: return bf_cuda_settle(BF_TOO_LARGE);
    case CUDNN_STATUS_INTERNAL_ERROR:
    case CUDNN_STATUS_EXECUTION_FAILED:
    case CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER:
    case CUDNN_STATUS_EXECUTION_FAILED_CUBLAS:
    case CUDNN_STATUS_EXECUTION_FAILED_CUDART: return bf_cuda_settle_internal();
    default: return bf_cuda_settle(BF_FAILED);
    }
}

static cudnnStatus_t describe_tensor(cudnnTensorDescriptor_t tensor, struct bf_problem_tensor *as) {
    return cudnnGetTensorNdDescriptor(tensor, CUDNN_DIM_MAX, &as->type, &as->rank, as->sides,
                                      as->strides);
}

cudnnStatus_t bf_convolution_describe(const bf_convolution_call *call, bf_problem *problem) {
    const bf_convolution *of = call->descriptors;
    memset(problem, 0, sizeof *problem);
    problem->pass = call->pass;
    cudnnStatus_t status = describe_tensor(of->input, &problem->input);
    if (!status) status = describe_tensor(of->output, &problem->output);
    if (!status)
        status = cudnnGetFilterNdDescriptor(of->filter, CUDNN_DIM_MAX, &problem->filter_type,
                                            &problem->filter_format, &problem->filter_rank,
                                            problem->filter_sides);
    /* Asking for more than the spatial dimensions is an error. */
    if (!status)
        status = cudnnGetConvolutionNdDescriptor(
            of->convolution, CUDNN_DIM_MAX - 2, &problem->rank, problem->padding, problem->strides,
            problem->dilation, &problem->mode, &problem->compute_type);
    if (!status) status = cudnnGetConvolutionGroupCount(of->convolution, &problem->groups);
    if (!status) status = cudnnGetConvolutionMathType(of->convolution, &problem->math);
    return status;
}

/* The three passes report in structs that differ only in name. */
#define LIST_CANDIDATES(type, function, ...)                                                       \
    do {                                                                                           \
        type listed[BF_MAX_ALGORITHMS];                                                            \
        status = function(call->handle, __VA_ARGS__, BF_MAX_ALGORITHMS, count, listed);            \
        for (int i = 0; !status && i < *count; i++)                                                \
            candidates[i] = (candidate){(int)listed[i].algo, listed[i].status,                     \
                                        listed[i].determinism == CUDNN_DETERMINISTIC};             \
    } while (0)

static cudnnStatus_t list_candidates(const bf_convolution_call *call, candidate *candidates,
                                     int *count) {
    const bf_convolution *of = call->descriptors;
    cudnnStatus_t status;
    if (call->pass == BF_FORWARD)
        LIST_CANDIDATES(cudnnConvolutionFwdAlgoPerf_t, cudnnGetConvolutionForwardAlgorithm_v7,
                        of->input, of->filter, of->convolution, of->output);
    else if (call->pass == BF_BACKWARD_DATA)
        LIST_CANDIDATES(cudnnConvolutionBwdDataAlgoPerf_t,
                        cudnnGetConvolutionBackwardDataAlgorithm_v7, of->filter, of->output,
                        of->convolution, of->input);
    else
        LIST_CANDIDATES(cudnnConvolutionBwdFilterAlgoPerf_t,
                        cudnnGetConvolutionBackwardFilterAlgorithm_v7, of->input, of->output,
                        of->convolution, of->filter);
    return status;
}

/* A candidate's own figure is for its kind of arithmetic. This one is for the caller's, which
 * decides on precision and so is never changed. */
static cudnnStatus_t ask_for_workspace(const bf_convolution_call *call, bf_algorithm *algorithm) {
    const bf_convolution *of = call->descriptors;
    size_t *bytes = &algorithm->workspace_bytes;
    if (call->pass == BF_FORWARD)
        return cudnnGetConvolutionForwardWorkspaceSize(
            call->handle, of->input, of->filter, of->convolution, of->output,
            (cudnnConvolutionFwdAlgo_t)algorithm->id, bytes);
    if (call->pass == BF_BACKWARD_DATA)
        return cudnnGetConvolutionBackwardDataWorkspaceSize(
            call->handle, of->filter, of->output, of->convolution, of->input,
            (cudnnConvolutionBwdDataAlgo_t)algorithm->id, bytes);
    return cudnnGetConvolutionBackwardFilterWorkspaceSize(
        call->handle, of->input, of->output, of->convolution, of->filter,
        (cudnnConvolutionBwdFilterAlgo_t)algorithm->id, bytes);
}

static bool is_ranked(const bf_ranking *ranking, int id) {
    for (int i = 0; i < ranking->count; i++)
        if (ranking->algorithms[i].id == id) return true;
    return false;
}

cudnnStatus_t bf_convolution_rank(const bf_convolution_call *call, bool deterministic,
                                  bf_ranking *ranking) {
    candidate candidates[BF_MAX_ALGORITHMS] = {{0}};
    int count = 0;
    cudnnStatus_t status = list_candidates(call, candidates, &count);
    *ranking = (bf_ranking){.count = 0};
    for (const candidate *next = candidates; !status && next < candidates + count; next++) {
        if ((deterministic && !next->is_deterministic) || is_ranked(ranking, next->id)) continue;
        bf_algorithm algorithm = {next->id, 0};
        cudnnStatus_t verdict = next->status ? next->status : ask_for_workspace(call, &algorithm);
        if (!verdict) ranking->algorithms[ranking->count++] = algorithm;
        if (!next->status && !bf_cudnn_is_unsupported(verdict)) status = verdict;
        if (CUDNN_STATUS_CATEGORY(verdict) == CUDNN_STATUS_INTERNAL_ERROR)
            ranking->setback = verdict;
    }
    if (status || ranking->count > 0) return status;
    return ranking->setback ? ranking->setback : count > 0 ? candidates[0].status : status;
}

cudnnStatus_t bf_convolution_run(const bf_convolution_call *call, const bf_problem *problem,
                                 bf_algorithm algorithm, void *workspace) {
    const bf_convolution *of = call->descriptors;
    /* The factors are doubles for float64 tensors, and floats for all others. */
    const float narrow[] = {(float)call->alpha, (float)call->beta};
    bool is_wide = problem->input.type == CUDNN_DATA_DOUBLE;
    const void *alpha = is_wide ? (const void *)&call->alpha : &narrow[0];
    const void *beta = is_wide ? (const void *)&call->beta : &narrow[1];
    size_t bytes = algorithm.workspace_bytes;
    if (call->pass == BF_FORWARD)
        return cudnnConvolutionForward(call->handle, alpha, of->input, call->first, of->filter,
                                       call->second, of->convolution,
                                       (cudnnConvolutionFwdAlgo_t)algorithm.id, workspace, bytes,
                                       beta, of->output, call->result);
    if (call->pass == BF_BACKWARD_DATA)
        return cudnnConvolutionBackwardData(call->handle, alpha, of->filter, call->first,
                                            of->output, call->second, of->convolution,
                                            (cudnnConvolutionBwdDataAlgo_t)algorithm.id, workspace,
                                            bytes, beta, of->input, call->result);
    return cudnnConvolutionBackwardFilter(call->handle, alpha, of->input, call->first, of->output,
                                          call->second, of->convolution,
                                          (cudnnConvolutionBwdFilterAlgo_t)algorithm.id, workspace,
                                          bytes, beta, of->filter, call->result);
}
