/* cuDNN's three convolution passes, behind one set of calls. */
#ifndef BF_CUDA_CONVOLUTION_H
#define BF_CUDA_CONVOLUTION_H

#include <batchfit/cudnn.h>

/* cuDNN may list each of a pass's algorithms once for each kind of arithmetic. */
enum { BF_MAX_ALGORITHMS = 32 };

typedef enum bf_pass { BF_FORWARD, BF_BACKWARD_DATA, BF_BACKWARD_FILTER } bf_pass;

/* All that cuDNN's choice depends on. It has no padding, and is compared as bytes. */
typedef struct bf_problem {
    bf_pass pass;
    struct bf_problem_tensor {
        cudnnDataType_t type;
        int rank, sides[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
    } input, output;
    cudnnDataType_t filter_type, compute_type;
    cudnnTensorFormat_t filter_format;
    cudnnConvolutionMode_t mode;
    cudnnMathType_t math;
    int filter_rank, filter_sides[CUDNN_DIM_MAX];
    int groups, rank, padding[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX], dilation[CUDNN_DIM_MAX];
} bf_problem;

typedef struct bf_algorithm {
    int id;
    size_t workspace_bytes;
} bf_algorithm;

/* Fastest first, by cuDNN's estimate. */
typedef struct bf_ranking {
    int count;
    cudnnStatus_t setback; /* kept a candidate out, but may pass, as a lack of memory does */
    bf_algorithm algorithms[BF_MAX_ALGORITHMS];
} bf_ranking;

typedef struct bf_convolution_call {
    cudnnHandle_t handle;
    bf_pass pass;
    const bf_convolution *descriptors;
    double alpha, beta;
    const void *first, *second;
    void *result;
} bf_convolution_call;

cudnnStatus_t bf_convolution_describe(const bf_convolution_call *call, bf_problem *problem);

/* Lists the algorithms that can do it, each once. It times nothing, so the list is repeatable. If
 * there are none, it gives their reason. */
cudnnStatus_t bf_convolution_rank(const bf_convolution_call *call, bool deterministic,
                                  bf_ranking *ranking);

cudnnStatus_t bf_convolution_run(const bf_convolution_call *call, const bf_problem *problem,
                                 bf_algorithm algorithm, void *workspace);

static inline bool bf_cudnn_is_unsupported(cudnnStatus_t status) {
    return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED;
}

#endif
