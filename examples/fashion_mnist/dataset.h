/* Reads Fashion-MNIST, or any set of 28 x 28 images in ten classes, from IDX files. */
#ifndef FASHION_MNIST_DATASET_H
#define FASHION_MNIST_DATASET_H

#include <stdbool.h>
#include <stdint.h>

enum { IMAGE_SIDE = 28, IMAGE_PIXELS = IMAGE_SIDE * IMAGE_SIDE, CLASSES = 10 };

typedef struct sample {
    uint8_t pixels[IMAGE_PIXELS];
    uint8_t label;
} sample;

typedef struct dataset {
    sample *samples; /* the caller frees it */
    int64_t count;
} dataset;

/* `part` is "train" or "t10k". The files may be gzipped or not. On failure it prints the cause to
 * standard error, and leaves nothing to free. */
bool dataset_load(const char *folder, const char *part, dataset *data);

#endif
