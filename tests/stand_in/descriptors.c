#include "descriptors.h"

#include <stdlib.h>
#include <string.h>

cudnnStatus_t stand_in_enter_cudnn(void) {
    stand_in_catch_up();
    cudaError_t error = stand_in_enter();
    if (error == cudaSuccess) return CUDNN_STATUS_SUCCESS;
    (void)cudaGetLastError();
    if (error == cudaErrorMemoryAllocation)
        return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    return CUDNN_STATUS_EXECUTION_FAILED_CUDART;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): types cannot be parenthesised. */
#define DEFINE_OBJECT(name, type)                                                                  \
    cudnnStatus_t cudnnCreate##name(type *created) {                                               \
        ENTER_CUDNN();                                                                             \
        *created = calloc(1, 64);                                                                  \
        stand_in.live_objects++;                                                                   \
        return CUDNN_STATUS_SUCCESS;                                                               \
    }                                                                                              \
    cudnnStatus_t cudnnDestroy##name(type destroyed) {                                             \
        free(destroyed);                                                                           \
        stand_in.live_objects--;                                                                   \
        return CUDNN_STATUS_SUCCESS;                                                               \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_OBJECT(, cudnnHandle_t)
DEFINE_OBJECT(TensorDescriptor, cudnnTensorDescriptor_t)
DEFINE_OBJECT(FilterDescriptor, cudnnFilterDescriptor_t)
DEFINE_OBJECT(ConvolutionDescriptor, cudnnConvolutionDescriptor_t)
DEFINE_OBJECT(ActivationDescriptor, cudnnActivationDescriptor_t)
DEFINE_OBJECT(PoolingDescriptor, cudnnPoolingDescriptor_t)

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
    if (n < 1 || type != CUDNN_DATA_FLOAT) return CUDNN_STATUS_BAD_PARAM;
    if ((int64_t)n * c * h * w > INT32_MAX) return CUDNN_STATUS_NOT_SUPPORTED;
    *tensor = (struct cudnnTensorStruct){{n, c, h, w}, {c * h * w, h * w, w, 1}};
    if (format == CUDNN_TENSOR_NHWC)
        *tensor = (struct cudnnTensorStruct){{n, c, h, w}, {c * h * w, 1, w * c, c}};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int requested,
                                         cudnnDataType_t *type, int *rank, int sides[],
                                         int strides[]) {
    if (!tensor) return CUDNN_STATUS_BAD_PARAM;
    *type = CUDNN_DATA_FLOAT;
    *rank = 4;
    memcpy(sides, tensor->sides, sizeof tensor->sides);
    memcpy(strides, tensor->strides, sizeof tensor->strides);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
    filter->format = format;
    return cudnnSetTensor4dDescriptor(&filter->tensor, format, type, k, c, h, w);
}

cudnnStatus_t cudnnGetFilterNdDescriptor(cudnnFilterDescriptor_t filter, int requested,
                                         cudnnDataType_t *type, cudnnTensorFormat_t *format,
                                         int *rank, int sides[]) {
    *format = filter->format;
    return cudnnGetTensorNdDescriptor(&filter->tensor, requested, type, rank, sides, (int[4]){0});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t convolution, int pad_h,
                                              int pad_w, int u, int v, int dilation_h,
                                              int dilation_w, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t type) {
    convolution->padding = pad_h;
    bool is_plain =
        pad_h == pad_w && u * v * dilation_h * dilation_w == 1 && mode == CUDNN_CROSS_CORRELATION;
    return is_plain ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
}

cudnnStatus_t cudnnGetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t convolution,
                                              int requested, int *rank, int padding[],
                                              int strides[], int dilation[],
                                              cudnnConvolutionMode_t *mode, cudnnDataType_t *type) {
    if (requested > CUDNN_DIM_MAX - 2) return CUDNN_STATUS_NOT_SUPPORTED;
    *rank = 2;
    padding[0] = padding[1] = convolution->padding;
    strides[0] = strides[1] = dilation[0] = dilation[1] = 1;
    *mode = CUDNN_CROSS_CORRELATION;
    *type = CUDNN_DATA_FLOAT;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionGroupCount(cudnnConvolutionDescriptor_t convolution, int *groups) {
    *groups = 1;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t convolution,
                                          cudnnMathType_t math) {
    convolution->math = math;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionMathType(cudnnConvolutionDescriptor_t convolution,
                                          cudnnMathType_t *math) {
    *math = convolution->math;
    return CUDNN_STATUS_SUCCESS;
}
