/* What the platforms share in reading the machine's memory. */
#ifndef BF_SYSTEM_ROOM_H
#define BF_SYSTEM_ROOM_H

#include "core/plan.h"
#include "core/reading.h"

static inline void bf_room_begin(bf_reading *reading) {
    reading->free_bytes = reading->total_bytes = reading->other_bytes = BF_UNKNOWN;
    reading->of_host = true;
}

/* Takes in one more limit. `own_bytes` is this process's part of what is used. */
static inline void bf_room_tighten(bf_reading *reading, int64_t total, int64_t used,
                                   int64_t own_bytes) {
    if (total == BF_UNKNOWN || used < 0) return;
    reading->total_bytes =
        reading->total_bytes == BF_UNKNOWN ? total : bf_min(reading->total_bytes, total);
    int64_t free_bytes = bf_max(total - used, 0);
    if (reading->free_bytes != BF_UNKNOWN && reading->free_bytes <= free_bytes) return;
    reading->free_bytes = free_bytes;
    reading->other_bytes = own_bytes == BF_UNKNOWN ? BF_UNKNOWN : bf_max(used - own_bytes, 0);
}

#endif
