#include "kernel_cases.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "examples/random.h"
#include "kernels/tensor.h"

enum { TENSORS = 300, GAP = 9, MAX_ELEMENTS = 1 << 19 };

/* Many tensors in one block, at every alignment, with gaps that must stay as they are. */
typedef struct {
    bf_tensor block;  /* in the back end's memory */
    bf_tensor mirror; /* in the host's */
    bf_tensor tensors[TENSORS];
    int64_t starts[TENSORS];
} layout;

static const bf_backend *backend;

static int fraction_bits(bf_type type) {
    return type == BF_FLOAT16 ? 10 : 7;
}

/* The references for 16 bits use arithmetic alone, and share nothing with the kernels. */
static double decode(bf_type type, uint16_t bits) {
    int fraction = fraction_bits(type);
    int all_ones = 0x7FFF >> fraction;
    int exponent = (bits & 0x7FFF) >> fraction;
    double digits = bits & ((1 << fraction) - 1);
    double value = exponent == 0
                       ? ldexp(digits, 1 - all_ones / 2 - fraction)
                       : ldexp(digits + (1 << fraction), exponent - all_ones / 2 - fraction);
    if (exponent == all_ones) value = digits == 0 ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
}

static uint16_t encode(bf_type type, double value) {
    int infinity = 0x7FFF >> fraction_bits(type) << fraction_bits(type);
    if (isnan(value)) return 0x7FFF;
    int low = 0;
    for (int bit = 0x4000; bit > 0; bit /= 2)
        if (low + bit < infinity && decode(type, (uint16_t)(low + bit)) <= fabs(value)) low += bit;
    double below = decode(type, (uint16_t)low);
    double spacing = low + 1 < infinity ? decode(type, (uint16_t)(low + 1)) - below
                                        : below - decode(type, (uint16_t)(low - 1));
    double excess = (fabs(value) - below) / spacing;
    low += excess > 0.5 || (excess == 0.5 && low % 2 == 1);
    return (uint16_t)(low | (signbit(value) ? 0x8000 : 0));
}

static double get(const bf_tensor *from, int64_t index) {
    if (from->type == BF_FLOAT64) return ((double *)from->data)[index];
    if (from->type == BF_FLOAT32) return ((float *)from->data)[index];
    return decode(from->type, ((uint16_t *)from->data)[index]);
}

static void put(const bf_tensor *into, int64_t index, double value) {
    if (into->type == BF_FLOAT64)
        ((double *)into->data)[index] = value;
    else if (into->type == BF_FLOAT32)
        ((float *)into->data)[index] = (float)value;
    else
        ((uint16_t *)into->data)[index] = encode(into->type, value);
}

static void transfer(const bf_tensor *target, const bf_tensor *source) {
    CHECK_OK(backend->copy(backend->context, target, source, 1));
    CHECK_OK(backend->recover(backend->context));
}

static bf_tensor host_tensor(bf_type type) {
    bf_tensor tensor = {NULL, MAX_ELEMENTS, type};
    CHECK_OK(backend->allocate_snapshot(backend->context, bf_tensor_bytes(&tensor), &tensor.data));
    return tensor;
}

/* One tensor has 65,536 elements, so that it can hold every value of 16 bits. */
static void open_layout(layout *self, bf_type type, uint64_t seed) {
    self->block = self->mirror = host_tensor(type);
    CHECK_OK(backend->allocate(backend->context, bf_tensor_bytes(&self->block), &self->block.data));
    int64_t end = 0;
    for (int t = 0; t < TENSORS; t++) {
        int64_t elements = t == 0 ? 65536 : t == 150 ? 70001 : t - 1;
        self->starts[t] = end + random_between(&seed, 1, GAP);
        char *data = (char *)self->block.data + (size_t)self->starts[t] * bf_type_bytes(type);
        self->tensors[t] = (bf_tensor){data, elements, type};
        end = self->starts[t] + elements;
    }
    self->block.elements = self->mirror.elements = end + GAP;
    for (int64_t i = 0; i < end + GAP; i++) put(&self->mirror, i, random_fraction(&seed) * 8 - 4);
    transfer(&self->block, &self->mirror);
}

/* The mirror holds what is expected. Any NaN matches any other. */
static void check_and_close(layout *self) {
    bf_tensor actual = host_tensor(self->block.type);
    actual.elements = self->block.elements;
    transfer(&actual, &self->block);
    for (int64_t i = 0; i < actual.elements; i++) {
        double expected = get(&self->mirror, i);
        CHECK(isnan(expected) ? isnan(get(&actual, i)) : get(&actual, i) == expected);
    }
    size_t bytes = MAX_ELEMENTS * bf_type_bytes(actual.type);
    backend->release(backend->context, self->block.data, bytes);
    backend->release_snapshot(backend->context, self->mirror.data, bytes);
    backend->release_snapshot(backend->context, actual.data, bytes);
}

/* Element i of tensor t, for every one. */
#define FOR_EACH_ELEMENT(self)                                                                     \
    for (int t = 0; t < TENSORS; t++)                                                              \
        for (int64_t i = 0; i < (self).tensors[t].elements; i++)

static layout target, source;

static void zero_and_copy(bf_type type) {
    open_layout(&target, type, 1);
    open_layout(&source, type, 2);
    CHECK_OK(backend->copy(backend->context, target.tensors, source.tensors, TENSORS));
    CHECK_OK(backend->zero(backend->context, source.tensors, TENSORS));
    FOR_EACH_ELEMENT(target) {
        put(&target.mirror, target.starts[t] + i, get(&source.mirror, source.starts[t] + i));
        put(&source.mirror, source.starts[t] + i, 0);
    }
    check_and_close(&target);
    check_and_close(&source);
}

static double combine(bf_type type, double keep, double sum, double scale, double term) {
    if (type == BF_FLOAT64) return keep * sum + scale * term;
    return (float)keep * (float)sum + (float)scale * (float)term;
}

/* Equal seeds give equal alignments. */
static void accumulate(bf_type target_type, bf_type source_type, double keep, double scale,
                       uint64_t source_seed) {
    open_layout(&target, target_type, 3);
    open_layout(&source, source_type, source_seed);
    for (int bits = 0; bf_type_bytes(source_type) == 2 && bits < 65536; bits++)
        ((uint16_t *)source.mirror.data)[source.starts[0] + bits] = (uint16_t)bits;
    transfer(&source.block, &source.mirror);
    CHECK_OK(backend->accumulate(backend->context, target.tensors, source.tensors, TENSORS, keep,
                                 scale));
    FOR_EACH_ELEMENT(target) {
        int64_t at = target.starts[t] + i;
        double term = get(&source.mirror, source.starts[t] + i);
        put(&target.mirror, at, combine(target_type, keep, get(&target.mirror, at), scale, term));
    }
    check_and_close(&target);
    check_and_close(&source);
}

static void scale_in_place_and_measure(bf_type type) {
    open_layout(&target, type, 5);
    CHECK_OK(
        backend->accumulate(backend->context, target.tensors, target.tensors, TENSORS, 300, 0));
    long double squares = 0;
    FOR_EACH_ELEMENT(target) {
        int64_t at = target.starts[t] + i;
        put(&target.mirror, at, combine(type, 300, get(&target.mirror, at), 0, 0));
        squares += powl(get(&target.mirror, at), 2);
    }
    double norms[2] = {0, 0};
    for (int i = 0; i < 2; i++)
        CHECK_OK(backend->norm(backend->context, target.tensors, TENSORS, &norms[i]));
    CHECK(fabsl(norms[0] / sqrtl(squares) - 1) <= (type == BF_FLOAT64 ? 1e-13 : 1e-6));
    CHECK(norms[0] == norms[1]);
    check_and_close(&target);
}

static bool is_finite_with(int64_t at, double value) {
    double before = get(&target.mirror, at);
    put(&target.mirror, at, value);
    transfer(&target.block, &target.mirror);
    put(&target.mirror, at, before);
    bool finite = false;
    double norm = 0;
    CHECK_OK(backend->finite(backend->context, target.tensors, TENSORS, &finite));
    CHECK_OK(backend->norm(backend->context, target.tensors, TENSORS, &norm));
    CHECK(finite == !!isfinite(norm));
    return finite;
}

static void find_what_is_not_finite(bf_type type) {
    open_layout(&target, type, 6);
    const int chosen[] = {0, 2, 150, TENSORS - 1};
    for (int i = 0; i < 4; i++) {
        int64_t first = target.starts[chosen[i]];
        int64_t end = first + target.tensors[chosen[i]].elements;
        CHECK(!is_finite_with(first, NAN));
        CHECK(!is_finite_with(end - 1, -INFINITY));
        CHECK(is_finite_with(first, type == BF_FLOAT16 ? 65504 : 3e38));
        CHECK(is_finite_with(end, NAN));
    }
    transfer(&target.block, &target.mirror);
    check_and_close(&target);
}

static void refuse_bad_lists(void) {
    open_layout(&target, BF_FLOAT32, 7);
    const bf_tensor *good = &target.tensors[9];
    bf_tensor pair[] = {*good, {good->data, -1, BF_FLOAT32}};
    bf_tensor narrow = {good->data, good->elements, BF_FLOAT16};
    bf_tensor bytes = {good->data, good->elements, BF_BYTES};
    void *context = backend->context;
    double norm = 1;
    CHECK(backend->zero(context, pair, 2) == BF_INVALID_ARGUMENT);
    CHECK(backend->zero(context, NULL, 1) == BF_INVALID_ARGUMENT);
    CHECK(backend->copy(context, good, good + 1, 1) == BF_INVALID_ARGUMENT);
    CHECK(backend->accumulate(context, &narrow, good, 1, 1, 1) == BF_INVALID_ARGUMENT);
    CHECK(backend->norm(context, &bytes, 1, &norm) == BF_INVALID_ARGUMENT);
    CHECK(backend->finite(context, good, 1, NULL) == BF_INVALID_ARGUMENT);
    CHECK(backend->norm(context, NULL, 0, &norm) == BF_OK && norm == 0);
    check_and_close(&target);
}

void kernel_cases_run(const bf_backend *tested) {
    backend = tested;
    for (bf_type type = BF_FLOAT16; type <= BF_FLOAT64; type++) {
        zero_and_copy(type);
        accumulate(type, type, 1, 1 / 3.0, 4);
        accumulate(type, type, 0, 1.5, 3);
        if (bf_type_bytes(type) == 2) accumulate(BF_FLOAT32, type, 0.9, -0.7, 4);
        if (bf_type_bytes(type) == 2) accumulate(BF_FLOAT32, type, 0, 1, 3);
        scale_in_place_and_measure(type);
        find_what_is_not_finite(type);
    }
    refuse_bad_lists();
}
