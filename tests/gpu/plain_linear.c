/* The CPU network's linear layer without OpenBLAS, which a GPU machine may lack. */
#include "examples/fashion_mnist/layers.h"

static float dot(const float *left, int64_t left_stride, const float *right, int64_t right_stride,
                 int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)left[i * left_stride] * right[i * right_stride];
    return (float)sum;
}

void linear(const float *input, const float *weights, int64_t rows, int64_t inputs, int64_t outputs,
            float *output) {
    for (int64_t at = 0; at < rows * outputs; at++)
        output[at] =
            dot(input + at / outputs * inputs, 1, weights + at % outputs * inputs, 1, inputs);
}

void linear_backward(const float *input, const float *weights, const float *d_output, int64_t rows,
                     int64_t inputs, int64_t outputs, float *d_weights, float *d_input) {
    for (int64_t at = 0; at < outputs * inputs; at++)
        d_weights[at] = dot(d_output + at / inputs, outputs, input + at % inputs, inputs, rows);
    for (int64_t at = 0; d_input && at < rows * inputs; at++)
        d_input[at] =
            dot(d_output + at / inputs * outputs, 1, weights + at % inputs, inputs, outputs);
}
