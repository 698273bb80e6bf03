#include "registry.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "core/hash.h"
#include "kernels/tensor.h"

static bool grow_array(bf_tensor **array, size_t capacity) {
    bf_tensor *grown = realloc(*array, capacity * sizeof *grown);
    if (grown) *array = grown;
    return grown != NULL;
}

static bool reserve_one(bf_tensor_list *list) {
    if (list->count < list->capacity) return true;
    size_t capacity = list->capacity * 2 + 8;
    if (!grow_array(&list->tensors, capacity) || !grow_array(&list->partners, capacity))
        return false;
    list->capacity = capacity;
    return true;
}

static void append(bf_tensor_list *list, bf_tensor tensor, bf_tensor partner) {
    list->tensors[list->count] = tensor;
    list->partners[list->count++] = partner;
}

/* Keeps the order, on which the last bits of the norm depend. */
static bool take_out(bf_tensor_list *list, const void *data, bf_tensor *partner) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->tensors[i].data != data) continue;
        *partner = list->partners[i];
        size_t later_bytes = (--list->count - i) * sizeof(bf_tensor);
        memmove(&list->tensors[i], &list->tensors[i + 1], later_bytes);
        memmove(&list->partners[i], &list->partners[i + 1], later_bytes);
        return true;
    }
    return false;
}

static bool overlap(const bf_tensor *left, const bf_tensor *right) {
    uintptr_t left_start = (uintptr_t)left->data;
    uintptr_t right_start = (uintptr_t)right->data;
    return left_start < right_start + bf_tensor_bytes(right) &&
           right_start < left_start + bf_tensor_bytes(left);
}

/* A gradient that is registered twice would be counted twice in the norm. */
static bool is_registered(const bf_registry *registry, const bf_tensor *tensor) {
    return bf_spans_overlap(registry->spans, tensor->data, bf_tensor_bytes(tensor));
}

static void remove_spans(bf_registry *registry, const void *data, const bf_tensor *slice_gradient) {
    bf_spans_remove(&registry->spans, data);
    if (slice_gradient) bf_spans_remove(&registry->spans, slice_gradient->data);
}

static bool add_span(bf_registry *registry, const bf_tensor *tensor) {
    return bf_spans_add(&registry->spans, tensor->data, bf_tensor_bytes(tensor));
}

static const char *find_mistake(const bf_registry *registry, bf_role role, const bf_tensor *tensor,
                                const bf_tensor *slice_gradient) {
    if ((unsigned)role >= BF_ROLE_COUNT) return "its role is not a bf_role";
    if (!bf_tensor_is_valid(tensor) || tensor->elements == 0)
        return "it needs a bf_type, at least one element, and data that is aligned to the type";
    if (role == BF_GRADIENT && tensor->type == BF_BYTES)
        return "a gradient needs a floating-point type";
    if (is_registered(registry, tensor)) return "it overlaps a registered tensor";
    const bf_backend *backend = &registry->backend;
    if (role != BF_HOST_STATE && !backend->can_reach(backend->context, tensor->data))
        return "it is not in the back end's memory; state in ordinary memory is BF_HOST_STATE";
    if (!slice_gradient) return NULL;
    if (!backend->can_reach(backend->context, slice_gradient->data))
        return "the slice gradient is not in the back end's memory";
    if (!bf_can_accumulate(tensor, slice_gradient))
        return "the slice gradient must have its length, and its type or 16 bits for float32";
    if (overlap(tensor, slice_gradient) || is_registered(registry, slice_gradient))
        return "the slice gradient needs memory of its own";
    return NULL;
}

static bf_status allocate_snapshot(const bf_registry *registry, bf_role role, bf_tensor *snapshot) {
    const bf_backend *backend = &registry->backend;
    if (role == BF_GRADIENT) return BF_OK;
    if (role != BF_HOST_STATE)
        return backend->allocate_snapshot(backend->context, bf_tensor_bytes(snapshot),
                                          &snapshot->data);
    snapshot->data = malloc(bf_tensor_bytes(snapshot));
    return snapshot->data ? BF_OK : BF_OUT_OF_MEMORY;
}

static void release_snapshot(const bf_registry *registry, bf_role role, const bf_tensor *snapshot) {
    const bf_backend *backend = &registry->backend;
    if (role == BF_HOST_STATE)
        free(snapshot->data);
    else if (role != BF_GRADIENT)
        backend->release_snapshot(backend->context, snapshot->data, bf_tensor_bytes(snapshot));
}

bf_status bf_registry_add(bf_registry *registry, bf_role role, bf_tensor tensor,
                          const bf_tensor *slice_gradient, bf_error *error) {
    const char *mistake = find_mistake(registry, role, &tensor, slice_gradient);
    if (mistake)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "cannot register a tensor: %s", mistake);
    bf_tensor_list *list = &registry->roles[role];
    if (!reserve_one(list) || !add_span(registry, &tensor) ||
        (slice_gradient &&
         !(reserve_one(&registry->accumulators) && add_span(registry, slice_gradient)))) {
        remove_spans(registry, tensor.data, slice_gradient);
        return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory to register a tensor");
    }
    bf_tensor snapshot = {NULL, tensor.elements, tensor.type};
    bf_status status = allocate_snapshot(registry, role, &snapshot);
    if (status != BF_OK) {
        remove_spans(registry, tensor.data, slice_gradient);
        return BF_FAIL(error, status, "no host memory for a snapshot of %zu bytes (%s)",
                       bf_tensor_bytes(&tensor), bf_status_text(status));
    }
    append(list, tensor, snapshot);
    if (slice_gradient) append(&registry->accumulators, tensor, *slice_gradient);
    return BF_OK;
}

bool bf_registry_remove(bf_registry *registry, const void *data, bf_role *role) {
    bf_tensor partner;
    if (take_out(&registry->accumulators, data, &partner))
        bf_spans_remove(&registry->spans, partner.data);
    for (int i = 0; i < BF_ROLE_COUNT; i++) {
        if (!take_out(&registry->roles[i], data, &partner)) continue;
        *role = (bf_role)i;
        bf_spans_remove(&registry->spans, data);
        release_snapshot(registry, *role, &partner);
        return true;
    }
    return false;
}

static void free_arrays(bf_tensor_list *list) {
    free(list->tensors);
    free(list->partners);
}

void bf_registry_free(bf_registry *registry) {
    for (int role = 0; role < BF_ROLE_COUNT; role++) {
        bf_tensor_list *list = &registry->roles[role];
        for (size_t i = 0; i < list->count; i++)
            release_snapshot(registry, (bf_role)role, &list->partners[i]);
        free_arrays(list);
    }
    free_arrays(&registry->accumulators);
    bf_spans_free(&registry->spans);
}

static bf_status copy(const bf_registry *registry, bf_role role, const bf_tensor *targets,
                      const bf_tensor *sources) {
    size_t count = registry->roles[role].count;
    if (count == 0) return BF_OK;
    if (role == BF_HOST_STATE) return bf_tensors_copy(targets, sources, count);
    return registry->backend.copy(registry->backend.context, targets, sources, count);
}

static uint64_t hash_tensors(uint64_t hash, const bf_tensor_list *list) {
    for (size_t i = 0; i < list->count; i++)
        hash = bf_hash(bf_hash(hash, list->tensors[i].elements), list->tensors[i].type);
    return hash;
}

int64_t bf_registry_hash_model(const bf_registry *registry) {
    uint64_t hash = hash_tensors(0, &registry->roles[BF_GRADIENT]);
    return (int64_t)(hash_tensors(hash, &registry->roles[BF_PARAMETER]) >> 2);
}

int64_t bf_registry_bytes(const bf_registry *registry, bf_role role) {
    const bf_tensor_list *list = &registry->roles[role];
    int64_t bytes = 0;
    for (size_t i = 0; i < list->count; i++) bytes += (int64_t)bf_tensor_bytes(&list->tensors[i]);
    return bytes;
}

bf_status bf_registry_save(const bf_registry *registry, bf_role role) {
    return copy(registry, role, registry->roles[role].partners, registry->roles[role].tensors);
}

bf_status bf_registry_restore(const bf_registry *registry, bf_role role) {
    return copy(registry, role, registry->roles[role].tensors, registry->roles[role].partners);
}

bf_status bf_registry_zero_gradients(const bf_registry *registry) {
    const bf_tensor_list *gradients = &registry->roles[BF_GRADIENT];
    if (gradients->count == 0) return BF_OK;
    return registry->backend.zero(registry->backend.context, gradients->tensors, gradients->count);
}

bf_status bf_registry_accumulate(const bf_registry *registry, double weight) {
    const bf_tensor_list *sums = &registry->accumulators;
    if (sums->count == 0) return BF_OK;
    return registry->backend.accumulate(registry->backend.context, sums->tensors, sums->partners,
                                        sums->count, 1, weight);
}

bf_status bf_registry_vet_gradients(const bf_registry *registry, double max_norm, bool *finite,
                                    double *norm) {
    const bf_backend *backend = &registry->backend;
    const bf_tensor *gradients = registry->roles[BF_GRADIENT].tensors;
    size_t count = registry->roles[BF_GRADIENT].count;
    if (max_norm == 0) return backend->finite(backend->context, gradients, count, finite);
    bf_status status = backend->norm(backend->context, gradients, count, norm);
    if (status != BF_OK) return status;
    *finite = isfinite(*norm);
    if (!*finite || *norm <= max_norm) return BF_OK;
    return backend->accumulate(backend->context, gradients, gradients, count, max_norm / *norm, 0);
}
