/* One look at memory. */
#ifndef BF_CORE_READING_H
#define BF_CORE_READING_H

#include <batchfit/status.h>

/* Any figure may be BF_UNKNOWN. */
typedef struct bf_reading {
    int64_t free_bytes; /* counting caches that an allocation would flush */
    int64_t total_bytes;
    int64_t peak_bytes;  /* the most that the latest attempt held, above what it began with */
    int64_t held_bytes;  /* in use by this program, between attempts */
    int64_t other_bytes; /* in use outside its allocator */
    int64_t refused_bytes, stranded_bytes; /* the request that failed, and what was free then */
    /* From the operating system, whose limit need not be the one that allocations run into. It
     * serves the diagnosis, and no decision. */
    bool of_host;
} bf_reading;

/* Left free on a card whose driver would spill, for what it and the libraries take by themselves.
 */
enum { BF_SPILL_MARGIN_BYTES = 128 << 20 };

#define BF_NO_READING                                                                              \
    ((bf_reading){BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN,          \
                  BF_UNKNOWN, false})

#endif
