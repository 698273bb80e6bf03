/* The loops are written so that the compiler vectorises them without reordering arithmetic. */
#include <math.h>

#include "half.h"
#include "tensor.h"

/* One copy for AVX2 and one for any processor; the loader picks. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#define AS_IT_IS(value) (value)

/* Independent partial sums, which fix the order of addition for every vector width. */
enum { LANES = 32 };

/* NOLINTBEGIN(bugprone-macro-parentheses): types cannot be parenthesised. */
#define DEFINE_ACCUMULATE(name, real, target_type, load_target, store, source_type, load_source)   \
    VECTORISED static void name(target_type *target, const source_type *source, int64_t elements,  \
                                double keep, double scale) {                                       \
        for (int64_t i = 0; i < elements; i++)                                                     \
            target[i] =                                                                            \
                store((real)keep * load_target(target[i]) + (real)scale * load_source(source[i])); \
    }

#define DEFINE_SUM_OF_SQUARES(name, type, load)                                                    \
    VECTORISED static double name(const type *data, int64_t elements) {                            \
        double lanes[LANES] = {0};                                                                 \
        int64_t i = 0;                                                                             \
        for (; i + LANES <= elements; i += LANES)                                                  \
            for (int lane = 0; lane < LANES; lane++)                                               \
                lanes[lane] += (double)load(data[i + lane]) * load(data[i + lane]);                \
        double sum = 0;                                                                            \
        for (; i < elements; i++) sum += (double)load(data[i]) * load(data[i]);                    \
        for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];                               \
        return sum;                                                                                \
    }

/* A value is not finite when its exponent is all ones. */
#define DEFINE_FINITE(name, bits_type)                                                             \
    VECTORISED static bool name(const char *data, int64_t elements, bits_type exponent) {          \
        bits_type found = 0;                                                                       \
        for (int64_t i = 0; i < elements; i++) {                                                   \
            bits_type bits;                                                                        \
            memcpy(&bits, data + (size_t)i * sizeof bits, sizeof bits);                            \
            found |= (bits_type)((bits & exponent) == exponent);                                   \
        }                                                                                          \
        return found == 0;                                                                         \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_ACCUMULATE(add_float64, double, double, AS_IT_IS, AS_IT_IS, double, AS_IT_IS)
DEFINE_ACCUMULATE(add_float32, float, float, AS_IT_IS, AS_IT_IS, float, AS_IT_IS)
DEFINE_ACCUMULATE(widen_float16, float, float, AS_IT_IS, AS_IT_IS, uint16_t, bf_from_float16)
DEFINE_ACCUMULATE(widen_bfloat16, float, float, AS_IT_IS, AS_IT_IS, uint16_t, bf_from_bfloat16)
DEFINE_ACCUMULATE(add_float16, float, uint16_t, bf_from_float16, bf_to_float16, uint16_t,
                  bf_from_float16)
DEFINE_ACCUMULATE(add_bfloat16, float, uint16_t, bf_from_bfloat16, bf_to_bfloat16, uint16_t,
                  bf_from_bfloat16)

DEFINE_SUM_OF_SQUARES(square_float64, double, AS_IT_IS)
DEFINE_SUM_OF_SQUARES(square_float32, float, AS_IT_IS)
DEFINE_SUM_OF_SQUARES(square_float16, uint16_t, bf_from_float16)
DEFINE_SUM_OF_SQUARES(square_bfloat16, uint16_t, bf_from_bfloat16)

DEFINE_FINITE(finite_64, uint64_t)
DEFINE_FINITE(finite_32, uint32_t)
DEFINE_FINITE(finite_16, uint16_t)

static void accumulate(const bf_tensor *target, const bf_tensor *source, double keep,
                       double scale) {
    void *sum = target->data;
    const void *term = source->data;
    int64_t elements = target->elements;
    bool widens = target->type != source->type;
    switch (source->type) {
    case BF_FLOAT64: add_float64(sum, term, elements, keep, scale); break;
    case BF_FLOAT32: add_float32(sum, term, elements, keep, scale); break;
    case BF_FLOAT16:
        if (widens)
            widen_float16(sum, term, elements, keep, scale);
        else
            add_float16(sum, term, elements, keep, scale);
        break;
    case BF_BFLOAT16:
        if (widens)
            widen_bfloat16(sum, term, elements, keep, scale);
        else
            add_bfloat16(sum, term, elements, keep, scale);
        break;
    case BF_BYTES: break;
    }
}

static double sum_of_squares(const bf_tensor *tensor) {
    switch (tensor->type) {
    case BF_FLOAT64: return square_float64(tensor->data, tensor->elements);
    case BF_FLOAT32: return square_float32(tensor->data, tensor->elements);
    case BF_FLOAT16: return square_float16(tensor->data, tensor->elements);
    case BF_BFLOAT16: return square_bfloat16(tensor->data, tensor->elements);
    case BF_BYTES: break;
    }
    return 0;
}

static bool is_finite(const bf_tensor *tensor) {
    switch (tensor->type) {
    case BF_FLOAT64: return finite_64(tensor->data, tensor->elements, UINT64_C(0x7FF) << 52);
    case BF_FLOAT32: return finite_32(tensor->data, tensor->elements, BF_FLOAT32_INFINITY);
    case BF_FLOAT16: return finite_16(tensor->data, tensor->elements, 0x7C00U);
    case BF_BFLOAT16: return finite_16(tensor->data, tensor->elements, 0x7F80U);
    case BF_BYTES: break;
    }
    return true;
}

bf_status bf_tensors_zero(const bf_tensor *tensors, size_t count) {
    if (!bf_all_tensors(bf_tensor_is_valid, tensors, count)) return BF_INVALID_ARGUMENT;
    for (size_t i = 0; i < count; i++)
        if (tensors[i].elements > 0) memset(tensors[i].data, 0, bf_tensor_bytes(&tensors[i]));
    return BF_OK;
}

bf_status bf_tensors_copy(const bf_tensor *targets, const bf_tensor *sources, size_t count) {
    if (!bf_all_pairs(bf_can_copy, targets, sources, count)) return BF_INVALID_ARGUMENT;
    for (size_t i = 0; i < count; i++)
        if (targets[i].elements > 0)
            memcpy(targets[i].data, sources[i].data, bf_tensor_bytes(&targets[i]));
    return BF_OK;
}

bf_status bf_tensors_accumulate(const bf_tensor *targets, const bf_tensor *sources, size_t count,
                                double keep, double scale) {
    if (!bf_all_pairs(bf_can_accumulate, targets, sources, count)) return BF_INVALID_ARGUMENT;
    for (size_t i = 0; i < count; i++) accumulate(&targets[i], &sources[i], keep, scale);
    return BF_OK;
}

bf_status bf_tensors_norm(const bf_tensor *tensors, size_t count, double *norm) {
    if (!norm || !bf_all_tensors(bf_tensor_is_numeric, tensors, count)) return BF_INVALID_ARGUMENT;
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += sum_of_squares(&tensors[i]);
    *norm = sqrt(sum);
    return BF_OK;
}

bf_status bf_tensors_finite(const bf_tensor *tensors, size_t count, bool *finite) {
    if (!finite || !bf_all_tensors(bf_tensor_is_numeric, tensors, count))
        return BF_INVALID_ARGUMENT;
    *finite = true;
    for (size_t i = 0; i < count && *finite; i++) *finite = is_finite(&tensors[i]);
    return BF_OK;
}
