#include "layers.h"

#include <math.h>
#include <string.h>

enum { NO_WINNER = 4 };

/* The row of the pixel at one place of another's patch, or -1 outside the image. */
static int64_t neighbour_row(shape of, int64_t row, int64_t y, int64_t x, int place) {
    int64_t down = place / 3 - 1;
    int64_t right = place % 3 - 1;
    if (y + down < 0 || y + down >= of.side || x + right < 0 || x + right >= of.side) return -1;
    return row + down * of.side + right;
}

void im2col(const float *images, shape of, float *patches) {
    size_t pixel_bytes = (size_t)of.channels * sizeof *images;
    for (int64_t row = 0; row < shape_rows(of); row++) {
        int64_t y = row / of.side % of.side;
        int64_t x = row % of.side;
        for (int place = 0; place < PATCH_PIXELS; place++, patches += of.channels) {
            int64_t from = neighbour_row(of, row, y, x, place);
            if (from < 0)
                memset(patches, 0, pixel_bytes);
            else
                memcpy(patches, images + from * of.channels, pixel_bytes);
        }
    }
}

void col2im(const float *patches, shape of, float *images) {
    memset(images, 0, (size_t)shape_elements(of) * sizeof *images);
    for (int64_t row = 0; row < shape_rows(of); row++) {
        int64_t y = row / of.side % of.side;
        int64_t x = row % of.side;
        for (int place = 0; place < PATCH_PIXELS; place++, patches += of.channels) {
            int64_t to = neighbour_row(of, row, y, x, place);
            if (to < 0) continue;
            for (int64_t c = 0; c < of.channels; c++) images[to * of.channels + c] += patches[c];
        }
    }
}

moments measure_moments(const float *values, shape of) {
    double sums[MAX_CHANNELS] = {0};
    double squares[MAX_CHANNELS] = {0};
    for (int64_t row = 0; row < shape_rows(of); row++, values += of.channels)
        for (int64_t c = 0; c < of.channels; c++) {
            sums[c] += values[c];
            squares[c] += (double)values[c] * values[c];
        }
    moments measured = {{0}, {0}};
    for (int64_t c = 0; c < of.channels; c++) {
        double mean = sums[c] / (double)shape_rows(of);
        measured.mean[c] = (float)mean;
        measured.variance[c] = (float)fmax(squares[c] / (double)shape_rows(of) - mean * mean, 0);
    }
    return measured;
}

void normalise(float *values, shape of, const moments *by) {
    float gains[MAX_CHANNELS];
    for (int c = 0; c < MAX_CHANNELS; c++) gains[c] = 1 / sqrtf(by->variance[c] + EPSILON);
    for (int64_t row = 0; row < shape_rows(of); row++, values += of.channels)
        for (int64_t c = 0; c < of.channels; c++) values[c] = (values[c] - by->mean[c]) * gains[c];
}

/* Where one of the four pixels under a pooled pixel starts. */
static int64_t corner_offset(shape of, int64_t pooled_row, int corner) {
    int64_t half = of.side / 2;
    int64_t line = pooled_row / half * 2 + corner / 2;
    return (line * of.side + pooled_row % half * 2 + corner % 2) * of.channels;
}

void activate_and_pool(const float *normalised, shape of, const affine *by, float *pooled,
                       uint8_t *winners) {
    for (int64_t row = 0; row < shape_rows(of) / 4; row++) {
        float best[MAX_CHANNELS] = {0};
        int best_corner[MAX_CHANNELS] = {0};
        for (int corner = 0; corner < 4; corner++) {
            const float *pixel = normalised + corner_offset(of, row, corner);
            for (int64_t c = 0; c < of.channels; c++) {
                float value = pixel[c] * by->scale[c] + by->shift[c];
                /* Without a branch, which would often be mispredicted. */
                best_corner[c] += (value > best[c]) * (corner - best_corner[c]);
                best[c] = value > best[c] ? value : best[c];
            }
        }
        for (int64_t c = 0; c < of.channels; c++) {
            *pooled++ = best[c];
            *winners++ = (uint8_t)(best_corner[c] + !(best[c] > 0) * NO_WINNER);
        }
    }
}

static void sum_affine_gradient(const float *normalised, shape of, const uint8_t *winners,
                                const float *d_pooled, affine *d_affine) {
    affine sums = {{0}, {0}};
    for (int64_t row = 0; row < shape_rows(of) / 4; row++) {
        for (int corner = 0; corner < 4; corner++) {
            const float *pixel = normalised + corner_offset(of, row, corner);
            for (int64_t c = 0; c < of.channels; c++) {
                float d_output = (float)(winners[c] == corner) * d_pooled[c];
                sums.scale[c] += d_output * pixel[c];
                sums.shift[c] += d_output;
            }
        }
        winners += of.channels;
        d_pooled += of.channels;
    }
    *d_affine = sums;
}

void batch_norm_pool_backward(float *normalised, shape of, const moments *used, const affine *by,
                              const uint8_t *winners, const float *d_pooled, affine *d_affine) {
    sum_affine_gradient(normalised, of, winners, d_pooled, d_affine);
    float gains[MAX_CHANNELS];
    affine means;
    for (int c = 0; c < MAX_CHANNELS; c++) {
        gains[c] = by->scale[c] / sqrtf(used->variance[c] + EPSILON);
        means.scale[c] = d_affine->scale[c] / (float)shape_rows(of);
        means.shift[c] = d_affine->shift[c] / (float)shape_rows(of);
    }
    for (int64_t row = 0; row < shape_rows(of) / 4; row++) {
        for (int corner = 0; corner < 4; corner++) {
            float *pixel = normalised + corner_offset(of, row, corner);
            for (int64_t c = 0; c < of.channels; c++) {
                float d_output = (float)(winners[c] == corner) * d_pooled[c];
                pixel[c] = gains[c] * (d_output - means.shift[c] - pixel[c] * means.scale[c]);
            }
        }
        winners += of.channels;
        d_pooled += of.channels;
    }
}
