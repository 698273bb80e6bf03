/* The layers' arithmetic, on the CPU. Images are stored as count x side x side x channels, so that
 * a batch is a matrix with one row for each pixel. Nothing here allocates. */
#ifndef FASHION_MNIST_LAYERS_H
#define FASHION_MNIST_LAYERS_H

#include <stdint.h>

enum { PATCH_PIXELS = 9, MAX_CHANNELS = 48 };

/* BatchNorm adds it to the variance. */
#define EPSILON 1e-5F

typedef struct shape {
    int64_t count;
    int64_t side;
    int64_t channels;
} shape;

static inline int64_t shape_rows(shape of) {
    return of.count * of.side * of.side;
}

static inline int64_t shape_elements(shape of) {
    return shape_rows(of) * of.channels;
}

/* One row for each pixel's 3 x 3 patch, padded with zeros: a convolution is then a linear layer. */
void im2col(const float *images, shape of, float *patches);
void col2im(const float *patches, shape of, float *images);

/* `weights` is outputs x inputs. `d_input` may be NULL, or `input` itself. */
void linear(const float *input, const float *weights, int64_t rows, int64_t inputs, int64_t outputs,
            float *output);
void linear_backward(const float *input, const float *weights, const float *d_output, int64_t rows,
                     int64_t inputs, int64_t outputs, float *d_weights, float *d_input);

typedef struct moments {
    float mean[MAX_CHANNELS];
    float variance[MAX_CHANNELS];
} moments;

/* BatchNorm's learned scale and shift, or their gradients. */
typedef struct affine {
    float scale[MAX_CHANNELS];
    float shift[MAX_CHANNELS];
} affine;

moments measure_moments(const float *values, shape of);
void normalise(float *values, shape of, const moments *by);

/* Scale and shift, ReLU, and 2 x 2 max pooling. `winners` tells which of the four pixels won. */
void activate_and_pool(const float *normalised, shape of, const affine *by, float *pooled,
                       uint8_t *winners);

/* Back through pooling, ReLU and BatchNorm. Overwrites `normalised` with the input's gradient. */
void batch_norm_pool_backward(float *normalised, shape of, const moments *used, const affine *by,
                              const uint8_t *winners, const float *d_pooled, affine *d_affine);

#endif
