/* A batch as the search sees it, and what an attempt at it asks of memory and of time. */
#ifndef BF_CORE_BATCH_H
#define BF_CORE_BATCH_H

#include "observations.h"
#include "plan.h"

/* Choices follow a rough cost: a slice takes as long as its samples and this many more. */
enum { BF_SLICE_OVERHEAD = 16 };

typedef struct bf_batch {
    const bf_slice_rules *rules;
    const bf_offers *offers;
    int64_t samples;
    int64_t size;
    bool accumulates;            /* training does, evaluation does not */
    bf_remedy_set available;     /* the highest level that each may have */
    bf_remedy_set remedies;      /* in force */
    int64_t largest_heavy_slice; /* see bf_load.is_heavy; 0 if none is */
    int64_t free_bytes;          /* the step's lowest reading since any wait, or BF_UNKNOWN */
    bool is_modelled;            /* the memory model learns from it, and plans for it */
} bf_batch;

/* The mask of the remedies that help this batch's slices, or its update. */
static inline bf_remedy_set bf_batch_helping(const bf_batch *batch, bool in_update) {
    if (!batch->accumulates) return in_update ? BF_NO_REMEDIES : batch->offers->for_evaluation;
    return in_update ? batch->offers->for_update : batch->offers->for_slices;
}

static inline bf_load bf_slice_load(const bf_batch *batch, int64_t slice, bool follows_another) {
    bool is_heavy = slice <= batch->largest_heavy_slice;
    return (bf_load){batch->size,
                     slice,
                     is_heavy || (batch->accumulates && follows_another),
                     false,
                     bf_remedies_masked(batch->remedies, bf_batch_helping(batch, false)),
                     is_heavy};
}

static inline bf_load bf_plan_load(const bf_batch *batch, const bf_plan *plan) {
    return bf_slice_load(batch, plan->slice, plan->slices > 1);
}

static inline bf_load bf_update_load(const bf_batch *batch) {
    return (bf_load){
        0,    1, false, true, bf_remedies_masked(batch->remedies, bf_batch_helping(batch, true)),
        false};
}

static inline int64_t bf_step_cost(const bf_plan *plan) {
    return plan->samples + BF_SLICE_OVERHEAD * plan->slices;
}

/* A plan that fails mostly does so in its first slice. */
static inline int64_t bf_failure_cost(const bf_plan *plan) {
    return plan->slice + BF_SLICE_OVERHEAD;
}

#endif
