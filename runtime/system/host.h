/* The host's memory. Nothing here allocates, and a figure that cannot be read is BF_UNKNOWN. */
#ifndef BF_SYSTEM_HOST_H
#define BF_SYSTEM_HOST_H

#include "core/reading.h"

typedef struct bf_heap {
    int64_t held_bytes;  /* taken from malloc and not freed; failing that, all that is resident */
    int64_t spare_bytes; /* freed, but not handed back to the system; 0 if unknown */
} bf_heap;

bf_heap bf_host_read_heap(void);

/* Sets free, total and other bytes by the tightest of the machine, each enclosing cgroup and the
 * process's own limits. `root` is "", or a folder that stands in for the file system. */
void bf_host_read_room(const char *root, bf_reading *reading);

#endif
