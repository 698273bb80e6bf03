/* Apart from the other layers, since only it needs OpenBLAS. */
#include <cblas.h>

#include "layers.h"

void linear(const float *input, const float *weights, int64_t rows, int64_t inputs, int64_t outputs,
            float *output) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)rows, (int)outputs, (int)inputs, 1,
                input, (int)inputs, weights, (int)inputs, 0, output, (int)outputs);
}

void linear_backward(const float *input, const float *weights, const float *d_output, int64_t rows,
                     int64_t inputs, int64_t outputs, float *d_weights, float *d_input) {
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, (int)outputs, (int)inputs, (int)rows, 1,
                d_output, (int)outputs, input, (int)inputs, 0, d_weights, (int)inputs);
    if (!d_input) return;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)rows, (int)inputs, (int)outputs, 1,
                d_output, (int)outputs, weights, (int)inputs, 0, d_input, (int)inputs);
}
