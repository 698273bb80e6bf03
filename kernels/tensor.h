/* What makes a tensor, or a pair of them, fit for a kernel. */
#ifndef BF_KERNELS_TENSOR_H
#define BF_KERNELS_TENSOR_H

#include <batchfit/kernels.h>

/* 0 for a type that does not exist. */
static inline size_t bf_type_bytes(bf_type type) {
    switch (type) {
    case BF_BYTES: return 1;
    case BF_FLOAT16:
    case BF_BFLOAT16: return 2;
    case BF_FLOAT32: return 4;
    case BF_FLOAT64: return 8;
    }
    return 0;
}

static inline size_t bf_tensor_bytes(const bf_tensor *tensor) {
    return (size_t)tensor->elements * bf_type_bytes(tensor->type);
}

static inline bool bf_tensor_is_valid(const bf_tensor *tensor) {
    size_t width = bf_type_bytes(tensor->type);
    if (width == 0 || tensor->elements < 0 || tensor->elements > PTRDIFF_MAX / 8) return false;
    return tensor->elements == 0 || (tensor->data && ((uintptr_t)tensor->data & (width - 1)) == 0);
}

static inline bool bf_tensor_is_numeric(const bf_tensor *tensor) {
    return bf_tensor_is_valid(tensor) && tensor->type != BF_BYTES;
}

static inline bool bf_can_copy(const bf_tensor *target, const bf_tensor *source) {
    return bf_tensor_is_valid(target) && bf_tensor_is_valid(source) &&
           target->elements == source->elements && target->type == source->type;
}

static inline bool bf_can_accumulate(const bf_tensor *target, const bf_tensor *source) {
    bool widens = target->type == BF_FLOAT32 && bf_type_bytes(source->type) == 2;
    return bf_tensor_is_numeric(target) && bf_tensor_is_numeric(source) &&
           target->elements == source->elements && (target->type == source->type || widens);
}

static inline bool bf_all_tensors(bool (*holds)(const bf_tensor *), const bf_tensor *tensors,
                                  size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!tensors || !holds(&tensors[i])) return false;
    return true;
}

static inline bool bf_all_pairs(bool (*holds)(const bf_tensor *, const bf_tensor *),
                                const bf_tensor *targets, const bf_tensor *sources, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!targets || !sources || !holds(&targets[i], &sources[i])) return false;
    return true;
}

#endif
