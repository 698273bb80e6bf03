#include "backend.h"

#include <string.h>

#include "core/error.h"
#include "system/system.h"

enum { ALIGNMENT = 64 };

static bf_status host_allocate(void *context, size_t bytes, void **block) {
    if (bytes > PTRDIFF_MAX - ALIGNMENT) return BF_OUT_OF_MEMORY;
    *block = bf_system_allocate(ALIGNMENT, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    return *block ? BF_OK : BF_OUT_OF_MEMORY;
}

static void host_release(void *context, void *block, size_t bytes) {
    bf_system_release(block);
}

static void host_trim(void *context) {}

static bool host_can_reach(void *context, const void *data) {
    return true;
}

static bf_status host_admit_step(void *context, bf_error *error) {
    return BF_OK;
}

static void host_measure(void *context, int64_t *free_bytes, int64_t *total_bytes) {}

static bf_status host_succeed(void *context) {
    return BF_OK;
}

static bf_status host_zero(void *context, const bf_tensor *tensors, size_t count) {
    return bf_tensors_zero(tensors, count);
}

static bf_status host_copy(void *context, const bf_tensor *targets, const bf_tensor *sources,
                           size_t count) {
    return bf_tensors_copy(targets, sources, count);
}

static bf_status host_accumulate(void *context, const bf_tensor *targets, const bf_tensor *sources,
                                 size_t count, double keep, double scale) {
    return bf_tensors_accumulate(targets, sources, count, keep, scale);
}

static bf_status host_norm(void *context, const bf_tensor *tensors, size_t count, double *norm) {
    return bf_tensors_norm(tensors, count, norm);
}

static bf_status host_finite(void *context, const bf_tensor *tensors, size_t count, bool *finite) {
    return bf_tensors_finite(tensors, count, finite);
}

bf_status bf_backend_complete(const bf_backend *given, bf_backend *complete, bf_error *error) {
    static const bf_backend empty = BF_BACKEND_INIT;
    if (!given) given = &empty;
    /* The first release's table ended before confirm_work. */
    size_t first_bytes = offsetof(bf_backend, confirm_work);
    if (given->struct_size < first_bytes)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start the back end from BF_BACKEND_INIT");
    if (!given->allocate != !given->release ||
        !given->allocate_snapshot != !given->release_snapshot)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "a back end needs both allocate and release");
    *complete = empty;
    memcpy(complete, given,
           BF_IS_WHOLE(bf_backend, given, confirm_work) ? sizeof *given : first_bytes);
    if (!given->allocate) complete->allocate = host_allocate;
    if (!given->release) complete->release = host_release;
    if (!given->trim) complete->trim = host_trim;
    if (!given->allocate_snapshot) complete->allocate_snapshot = host_allocate;
    if (!given->release_snapshot) complete->release_snapshot = host_release;
    if (!given->can_reach) complete->can_reach = host_can_reach;
    if (!given->admit_step) complete->admit_step = host_admit_step;
    if (!given->measure) complete->measure = host_measure;
    if (!given->recover) complete->recover = host_succeed;
    if (!given->zero) complete->zero = host_zero;
    if (!given->copy) complete->copy = host_copy;
    if (!given->accumulate) complete->accumulate = host_accumulate;
    if (!given->norm) complete->norm = host_norm;
    if (!given->finite) complete->finite = host_finite;
    if (!complete->confirm_work) complete->confirm_work = host_succeed;
    return BF_OK;
}
