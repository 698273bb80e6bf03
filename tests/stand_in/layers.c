/* What else the example network calls: ReLU, 2 x 2 max pooling, BatchNorm and two cuBLAS products.
 */
#include <math.h>

#include <cublas_v2.h>

#include "descriptors.h"

typedef cudnnTensorDescriptor_t tensor_t;

#define FLOATS(data) ((float *)(data))

cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t activation,
                                           cudnnActivationMode_t mode, cudnnNanPropagation_t nan,
                                           double ceiling) {
    return mode == CUDNN_ACTIVATION_RELU ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t activation,
                                     const void *alpha, tensor_t input, const void *x,
                                     const void *beta, tensor_t output, void *y) {
    ENTER_CUDNN();
    for (int i = 0; i < elements_of(input); i++)
        blend(&FLOATS(y)[i], fmaxf(FLOATS(x)[i], 0), alpha, beta);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnActivationBackward(cudnnHandle_t handle, cudnnActivationDescriptor_t activation,
                                      const void *alpha, tensor_t output, const void *y,
                                      tensor_t d_output, const void *dy, tensor_t input,
                                      const void *x, const void *beta, tensor_t d_input, void *dx) {
    ENTER_CUDNN();
    for (int i = 0; i < elements_of(input); i++)
        blend(&FLOATS(dx)[i], FLOATS(x)[i] > 0 ? FLOATS(dy)[i] : 0, alpha, beta);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t pooling, cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t nan, int height, int width,
                                          int pad_h, int pad_w, int stride_h, int stride_w) {
    bool is_plain =
        height == 2 && width == 2 && pad_h + pad_w == 0 && stride_h == 2 && stride_w == 2;
    return is_plain ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

/* Where the largest input under the output at this offset lies. */
static int find_winner(tensor_t input, const float *x, tensor_t output, int offset) {
    int at[4];
    for (int axis = 0; axis < 4; axis++)
        at[axis] = offset / output->strides[axis] % output->sides[axis];
    int winner = offset_in(input, at[0], at[1], 2 * at[2], 2 * at[3]);
    for (int corner = 1; corner < 4; corner++) {
        int rival = offset_in(input, at[0], at[1], 2 * at[2] + corner / 2, 2 * at[3] + corner % 2);
        if (x[rival] > x[winner]) winner = rival;
    }
    return winner;
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t pooling,
                                  const void *alpha, tensor_t input, const void *x,
                                  const void *beta, tensor_t output, void *y) {
    ENTER_CUDNN();
    for (int i = 0; i < elements_of(output); i++)
        blend(&FLOATS(y)[i], FLOATS(x)[find_winner(input, x, output, i)], alpha, beta);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t pooling,
                                   const void *alpha, tensor_t output, const void *y,
                                   tensor_t d_output, const void *dy, tensor_t input, const void *x,
                                   const void *beta, tensor_t d_input, void *dx) {
    ENTER_CUDNN();
    for (int i = 0; i < elements_of(input); i++) blend(&FLOATS(dx)[i], 0, alpha, beta);
    for (int i = 0; i < elements_of(output); i++) {
        int winner = find_winner(input, x, output, i);
        if (FLOATS(x)[winner] != FLOATS(y)[i]) return CUDNN_STATUS_BAD_PARAM;
        FLOATS(dx)[winner] += *FLOATS(alpha) * FLOATS(dy)[i];
    }
    return CUDNN_STATUS_SUCCESS;
}

/* BatchNorm is for NHWC alone, where the offsets i of channel c are evenly spaced. */
#define FOR_CHANNEL(tensor) for (int i = c; i < elements_of(tensor); i += (tensor)->sides[1])

cudnnStatus_t cudnnBatchNormalizationForwardInference(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void *alpha, const void *beta,
    tensor_t input, const void *x, tensor_t output, void *y, tensor_t channels, const void *scale,
    const void *shift, const void *mean, const void *variance, double epsilon) {
    ENTER_CUDNN();
    if (input->strides[1] != 1) return CUDNN_STATUS_NOT_SUPPORTED_LAYOUT;
    for (int c = 0; c < channels->sides[1]; c++) {
        double gain = FLOATS(scale)[c] / sqrt(FLOATS(variance)[c] + epsilon);
        FOR_CHANNEL(input) {
            blend(&FLOATS(y)[i], (FLOATS(x)[i] - FLOATS(mean)[c]) * gain + FLOATS(shift)[c], alpha,
                  beta);
        }
    }
    return CUDNN_STATUS_SUCCESS;
}

/* What it saves for the backward pass is its own affair: here the mean and the variance. */
cudnnStatus_t cudnnBatchNormalizationForwardTraining(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void *alpha, const void *beta,
    tensor_t input, const void *x, tensor_t output, void *y, tensor_t channels, const void *scale,
    const void *shift, double rate, void *running_mean, void *running_variance, double epsilon,
    void *mean, void *variance) {
    ENTER_CUDNN();
    if (!running_mean != !running_variance) return CUDNN_STATUS_BAD_PARAM;
    double count = (double)elements_of(input) / channels->sides[1];
    for (int c = 0; c < channels->sides[1]; c++) {
        double average = 0;
        double spread = 0;
        FOR_CHANNEL(input) {
            average += FLOATS(x)[i] / count;
        }
        FOR_CHANNEL(input) {
            spread += pow(FLOATS(x)[i] - average, 2);
        }
        FLOATS(mean)[c] = (float)average;
        FLOATS(variance)[c] = (float)(spread / count);
        if (!running_mean) continue;
        FLOATS(running_mean)[c] += (float)(rate * (average - FLOATS(running_mean)[c]));
        FLOATS(running_variance)
        [c] += (float)(rate * (spread / (count - 1) - FLOATS(running_variance)[c]));
    }
    return cudnnBatchNormalizationForwardInference(handle, mode, alpha, beta, input, x, output, y,
                                                   channels, scale, shift, mean, variance, epsilon);
}

cudnnStatus_t
cudnnBatchNormalizationBackward(cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void *alpha,
                                const void *beta, const void *parameter_alpha,
                                const void *parameter_beta, tensor_t input, const void *x,
                                tensor_t d_output, const void *dy, tensor_t d_input, void *dx,
                                tensor_t channels, const void *scale, void *d_scale, void *d_shift,
                                double epsilon, const void *mean, const void *variance) {
    ENTER_CUDNN();
    double count = (double)elements_of(input) / channels->sides[1];
    for (int c = 0; c < channels->sides[1]; c++) {
        double gain = 1 / sqrt(FLOATS(variance)[c] + epsilon);
        double by_scale = 0;
        double by_shift = 0;
        FOR_CHANNEL(input) {
            by_scale += FLOATS(dy)[i] * (FLOATS(x)[i] - FLOATS(mean)[c]) * gain;
            by_shift += FLOATS(dy)[i];
        }
        blend(&FLOATS(d_scale)[c], by_scale, parameter_alpha, parameter_beta);
        blend(&FLOATS(d_shift)[c], by_shift, parameter_alpha, parameter_beta);
        FOR_CHANNEL(input) {
            double pull = (by_shift + (FLOATS(x)[i] - FLOATS(mean)[c]) * gain * by_scale) / count;
            blend(&FLOATS(dx)[i], FLOATS(scale)[c] * gain * (FLOATS(dy)[i] - pull), alpha, beta);
        }
    }
    return CUDNN_STATUS_SUCCESS;
}

static cublasStatus_t enter_cublas(void) {
    cudnnStatus_t met = stand_in_enter_cudnn();
    if (met == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)
        return CUBLAS_STATUS_ALLOC_FAILED;
    return met ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    cublasStatus_t status = enter_cublas();
    if (!status) *handle = (cublasHandle_t)&stand_in;
    stand_in.live_objects += !status;
    return status;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    stand_in.live_objects--;
    return CUBLAS_STATUS_SUCCESS;
}

/* Matrices are stored by column. */
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t turn_a,
                           cublasOperation_t turn_b, int m, int n, int k, const float *alpha,
                           const float *a, int lda, const float *b, int ldb, const float *beta,
                           float *c, int ldc) {
    cublasStatus_t status = enter_cublas();
    for (int at = 0; !status && at < m * n; at++) {
        int row = at % m;
        int column = at / m;
        double sum = 0;
        for (int i = 0; i < k; i++)
            sum += (double)a[turn_a ? i + row * lda : row + i * lda] *
                   b[turn_b ? column + i * ldb : i + column * ldb];
        blend(&c[row + column * ldc], sum, alpha, beta);
    }
    return status;
}

cublasStatus_t cublasSdgmm(cublasHandle_t handle, cublasSideMode_t side, int m, int n,
                           const float *a, int lda, const float *x, int incx, float *c, int ldc) {
    cublasStatus_t status = enter_cublas();
    for (int at = 0; !status && at < m * n; at++)
        c[at % m + at / m * ldc] =
            a[at % m + at / m * lda] * x[(side == CUBLAS_SIDE_LEFT ? at % m : at / m) * incx];
    return status;
}
