/* Every algorithm computes the same plain sum. They differ in what they claim and need. */
#include <stdlib.h>

#include "descriptors.h"

/* Fastest first, and indexed by their ids. The workspace is this many times the output's size. */
static const struct {
    size_t workspace_outputs;
    enum { WORKS, FAILED_CANDIDATE, REFUSES_SIZE, REFUSES_RUN } flaw;
    cudnnDeterminism_t determinism;
} algorithms[] = {
    {0, FAILED_CANDIDATE, CUDNN_DETERMINISTIC},
    {0, REFUSES_SIZE, CUDNN_DETERMINISTIC},
    {8, REFUSES_RUN, CUDNN_DETERMINISTIC},
    {8, WORKS, CUDNN_NON_DETERMINISTIC},
    {2, WORKS, CUDNN_DETERMINISTIC},
    {0, WORKS, CUDNN_DETERMINISTIC},
};

enum { ALGORITHMS = sizeof algorithms / sizeof algorithms[0] };

typedef enum { OUTPUT, INPUT, FILTER } operand;

typedef struct {
    cudnnTensorDescriptor_t descriptors[3];
    const float *data[3];
    int padding;
} operands;

static cudnnStatus_t size_workspace(int algorithm, cudnnTensorDescriptor_t output, size_t *bytes) {
    if (algorithms[algorithm].flaw == FAILED_CANDIDATE) abort();
    *bytes = algorithms[algorithm].workspace_outputs * sizeof(float) * (size_t)elements_of(output);
    return algorithms[algorithm].flaw == REFUSES_SIZE ? CUDNN_STATUS_NOT_SUPPORTED
                                                      : CUDNN_STATUS_SUCCESS;
}

/* Each of the three operands is a sum of products of the other two. */
static void add_products(const operands *all, operand unknown, double *sums, int n, int k, int y,
                         int x) {
    const int *filter = all->descriptors[FILTER]->sides;
    const int *input = all->descriptors[INPUT]->sides;
    operand left = (unknown + 1) % 3;
    operand right = (unknown + 2) % 3;
    for (int tap = 0; tap < filter[2] * filter[3]; tap++) {
        int row = y + tap / filter[3] - all->padding;
        int column = x + tap % filter[3] - all->padding;
        if (row < 0 || row >= input[2] || column < 0 || column >= input[3]) continue;
        int at[] = {offset_in(all->descriptors[OUTPUT], n, k, y, x),
                    offset_in(all->descriptors[INPUT], n, 0, row, column),
                    offset_in(all->descriptors[FILTER], k, 0, tap / filter[3], tap % filter[3])};
        for (int c = 0; c < filter[1]; c++) {
            sums[at[unknown]] += (double)all->data[left][at[left]] * all->data[right][at[right]];
            at[INPUT] += all->descriptors[INPUT]->strides[1];
            at[FILTER] += all->descriptors[FILTER]->strides[1];
        }
    }
}

static cudnnStatus_t convolve(operands all, operand unknown, float *result, int algorithm,
                              void *workspace, size_t workspace_bytes, const void *alpha,
                              const void *beta) {
    ENTER_CUDNN();
    size_t needed;
    if (size_workspace(algorithm, all.descriptors[OUTPUT], &needed) || algorithms[algorithm].flaw)
        return CUDNN_STATUS_NOT_SUPPORTED;
    if (workspace_bytes < needed) return CUDNN_STATUS_BAD_PARAM_SIZE_INSUFFICIENT;
    all.data[unknown] = result;
    if (needed > 0 && !stand_in_holds(workspace, workspace_bytes)) abort();
    for (int i = 0; i < 3; i++)
        if (!stand_in_holds(all.data[i], sizeof(float) * (size_t)elements_of(all.descriptors[i])))
            abort();
    stand_in.algorithm = algorithm;
    int count = elements_of(all.descriptors[unknown]);
    double *sums = calloc((size_t)count, sizeof *sums);
    const int *output = all.descriptors[OUTPUT]->sides;
    for (int n = 0; n < output[0]; n++)
        for (int k = 0; k < output[1]; k++)
            for (int pixel = 0; pixel < output[2] * output[3]; pixel++)
                add_products(&all, unknown, sums, n, k, pixel / output[3], pixel % output[3]);
    for (int i = 0; i < count; i++) blend(&result[i], sums[i], alpha, beta);
    free(sums);
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t status_of(int candidate) {
    if (algorithms[candidate].flaw == FAILED_CANDIDATE) return CUDNN_STATUS_NOT_SUPPORTED;
    bool is_starved = candidate < stand_in.starved_candidates;
    return is_starved ? CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED : CUDNN_STATUS_SUCCESS;
}

/* Lists each algorithm twice, and leaves `memory` 0, which only the size query gets right. */
/* NOLINTBEGIN(bugprone-macro-parentheses): types cannot be parenthesised. */
#define DEFINE_QUERIES(pass, kind, first_type, second_type, last_type, output)                     \
    cudnnStatus_t cudnnGetConvolution##pass##Algorithm_v7(                                         \
        cudnnHandle_t handle, first_type first, second_type second,                                \
        cudnnConvolutionDescriptor_t convolution, last_type last, int requested, int *count,       \
        cudnnConvolution##kind##AlgoPerf_t *listed) {                                              \
        ENTER_CUDNN();                                                                             \
        stand_in.rankings++;                                                                       \
        for (*count = 0; *count < requested && *count < 2 * ALGORITHMS; ++*count)                  \
            listed[*count] = (cudnnConvolution##kind##AlgoPerf_t){                                 \
                .algo = (cudnnConvolution##kind##Algo_t)(*count / 2),                              \
                .status = status_of(*count / 2),                                                   \
                .determinism = algorithms[*count / 2].determinism};                                \
        return CUDNN_STATUS_SUCCESS;                                                               \
    }                                                                                              \
    cudnnStatus_t cudnnGetConvolution##pass##WorkspaceSize(                                        \
        cudnnHandle_t handle, first_type first, second_type second,                                \
        cudnnConvolutionDescriptor_t convolution, last_type last,                                  \
        cudnnConvolution##kind##Algo_t algorithm, size_t *bytes) {                                 \
        ENTER_CUDNN();                                                                             \
        return size_workspace((int)algorithm, output, bytes);                                      \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

typedef cudnnTensorDescriptor_t tensor_t;
typedef cudnnFilterDescriptor_t filter_t;

DEFINE_QUERIES(Forward, Fwd, tensor_t, filter_t, tensor_t, last)
DEFINE_QUERIES(BackwardData, BwdData, filter_t, tensor_t, tensor_t, second)
DEFINE_QUERIES(BackwardFilter, BwdFilter, tensor_t, tensor_t, filter_t, second)

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void *alpha, tensor_t input,
                                      const void *x, filter_t filter, const void *w,
                                      cudnnConvolutionDescriptor_t convolution,
                                      cudnnConvolutionFwdAlgo_t algorithm, void *workspace,
                                      size_t bytes, const void *beta, tensor_t output, void *y) {
    operands all = {{output, input, &filter->tensor}, {NULL, x, w}, convolution->padding};
    return convolve(all, OUTPUT, y, (int)algorithm, workspace, bytes, alpha, beta);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void *alpha, filter_t filter,
                                           const void *w, tensor_t output, const void *dy,
                                           cudnnConvolutionDescriptor_t convolution,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void *workspace,
                                           size_t bytes, const void *beta, tensor_t input,
                                           void *dx) {
    operands all = {{output, input, &filter->tensor}, {dy, NULL, w}, convolution->padding};
    return convolve(all, INPUT, dx, (int)algorithm, workspace, bytes, alpha, beta);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void *alpha,
                                             tensor_t input, const void *x, tensor_t output,
                                             const void *dy,
                                             cudnnConvolutionDescriptor_t convolution,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void *workspace, size_t bytes, const void *beta,
                                             filter_t filter, void *dw) {
    operands all = {{output, input, &filter->tensor}, {dy, x, NULL}, convolution->padding};
    return convolve(all, FILTER, dw, (int)algorithm, workspace, bytes, alpha, beta);
}
