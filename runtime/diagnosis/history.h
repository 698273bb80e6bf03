/* What surveys have shown of memory over a tuner's life, for all its jobs. */
#ifndef BF_DIAGNOSIS_HISTORY_H
#define BF_DIAGNOSIS_HISTORY_H

#include "trend.h"

/* All zero is an empty history. */
typedef struct bf_history {
    int64_t steps_begun; /* without evaluation between updates, whose outputs pile up for a while */
    int64_t steps_committed, updates;
    bf_trend trend;
    int64_t first_held_bytes; /* before the first update; 0 if unknown */
    int64_t most_total_bytes;
    /* The least in use outside the allocator. Libraries take their share in the first step. */
    int64_t usual_other_bytes;
    bool knows_others, others_are_of_host;
    bool first_update_took_room;
    bool told_of_leak;
    int64_t told_free_bytes;
} bf_history;

#endif
