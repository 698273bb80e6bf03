/* The stand-in's cuDNN knows float32 tensors of four dimensions, in any layout. */
#ifndef TESTS_STAND_IN_DESCRIPTORS_H
#define TESTS_STAND_IN_DESCRIPTORS_H

#include <cudnn.h>

#include "stand_in.h"

/* In the order N, C, H, W. A filter's N is its output channels. */
struct cudnnTensorStruct {
    int sides[4], strides[4];
};

struct cudnnFilterStruct {
    struct cudnnTensorStruct tensor;
    cudnnTensorFormat_t format;
};

/* Strides and dilation are 1. */
struct cudnnConvolutionStruct {
    int padding;
    cudnnMathType_t math;
};

static inline int elements_of(const struct cudnnTensorStruct *tensor) {
    return tensor->sides[0] * tensor->sides[1] * tensor->sides[2] * tensor->sides[3];
}

static inline int offset_in(const struct cudnnTensorStruct *tensor, int n, int c, int h, int w) {
    return n * tensor->strides[0] + c * tensor->strides[1] + h * tensor->strides[2] +
           w * tensor->strides[3];
}

/* Catches up with the stream. cuDNN has its own last error, so the caller's stays as it was. */
cudnnStatus_t stand_in_enter_cudnn(void);

#define ENTER_CUDNN()                                                                              \
    do {                                                                                           \
        cudnnStatus_t met = stand_in_enter_cudnn();                                                \
        if (met) return met;                                                                       \
    } while (0)

/* With a factor of 0 the old value is not read. */
static inline void blend(float *target, double value, const void *alpha, const void *beta) {
    float kept = *(const float *)beta == 0 ? 0 : *(const float *)beta * *target;
    *target = *(const float *)alpha * (float)value + kept;
}

#endif
