#include "dataset.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <zlib.h>

enum { MAX_SAMPLES = 1000000, IMAGES_MAGIC = 0x803, LABELS_MAGIC = 0x801 };

typedef struct {
    gzFile stream;
    char path[4096];
} idx_file;

static bool refuse(const idx_file *file, const char *cause) {
    fprintf(stderr, "%s: %s\n", file->path, cause);
    return false;
}

static bool open_idx(idx_file *file, const char *folder, const char *part, const char *kind) {
    static const char *const endings[] = {"", ".gz"};
    for (int i = 0; i < 2 && !file->stream; i++) {
        snprintf(file->path, sizeof file->path, "%s/%s-%s-ubyte%s", folder, part, kind, endings[i]);
        file->stream = gzopen(file->path, "rb");
    }
    return file->stream || refuse(file, strerror(errno));
}

static bool read_bytes(idx_file *file, void *bytes, unsigned count) {
    return gzread(file->stream, bytes, count) == (int)count ||
           refuse(file, "the file is truncated or damaged");
}

static bool read_number(idx_file *file, uint32_t *number) {
    uint8_t bytes[4];
    if (!read_bytes(file, bytes, sizeof bytes)) return false;
    *number = 0;
    for (int i = 0; i < 4; i++) *number = *number << 8 | bytes[i];
    return true;
}

static bool expect_number(idx_file *file, uint32_t expected, const char *otherwise) {
    uint32_t number;
    return read_number(file, &number) && (number == expected || refuse(file, otherwise));
}

/* Reading past the data is what makes zlib check the checksum. */
static bool expect_end(idx_file *file) {
    if (gzgetc(file->stream) != -1) return refuse(file, "the file is longer than its header says");
    int status;
    gzerror(file->stream, &status);
    return status == Z_OK || refuse(file, "the file is truncated or damaged");
}

static bool read_headers(idx_file *images, idx_file *labels, uint32_t *count) {
    if (!expect_number(images, IMAGES_MAGIC, "not an IDX file of images") ||
        !read_number(images, count))
        return false;
    if (*count < 1 || *count > MAX_SAMPLES)
        return refuse(images, "it must hold from 1 to 1,000,000 images");
    for (int axis = 0; axis < 2; axis++)
        if (!expect_number(images, IMAGE_SIDE, "the images are not 28 x 28")) return false;
    return expect_number(labels, LABELS_MAGIC, "not an IDX file of labels") &&
           expect_number(labels, *count, "it does not hold one label for each image");
}

static bool read_samples(idx_file *images, idx_file *labels, dataset *data) {
    uint32_t count;
    if (!read_headers(images, labels, &count)) return false;
    *data = (dataset){malloc(count * sizeof(sample)), count};
    if (!data->samples) return refuse(images, "no memory to hold it");
    for (sample *next = data->samples; next < data->samples + count; next++) {
        if (!read_bytes(images, next->pixels, IMAGE_PIXELS) || !read_bytes(labels, &next->label, 1))
            return false;
        if (next->label >= CLASSES) return refuse(labels, "a label is not from 0 to 9");
    }
    return expect_end(images) && expect_end(labels);
}

bool dataset_load(const char *folder, const char *part, dataset *data) {
    idx_file images = {0};
    idx_file labels = {0};
    *data = (dataset){NULL, 0};
    bool loaded = open_idx(&images, folder, part, "images-idx3") &&
                  open_idx(&labels, folder, part, "labels-idx1") &&
                  read_samples(&images, &labels, data);
    gzclose(images.stream);
    gzclose(labels.stream);
    if (loaded) return true;
    free(data->samples);
    *data = (dataset){NULL, 0};
    return false;
}
