/* How the running attempt cuts a padded batch, whose slices the host can trim. */
#ifndef BF_CORE_PADDED_H
#define BF_CORE_PADDED_H

#include "machine.h"
#include "packing.h"

typedef struct bf_padded {
    const int64_t *sizes; /* as bf_packing's */
    int64_t samples;
    int64_t padded_size; /* that every sample has in the plan's slices */
    int64_t multiple;    /* which slices must be of; the rules' divides it */
    bool may_overfill;   /* a slice of small samples may have more than the plan's */
} bf_padded;

/* A plan of several slices stands for the area of one, and is cut again within that. With the
 * option optimize=speed, a whole batch is cut where that pays. False if it is to run whole. */
bool bf_padded_pack(const bf_machine *machine, const bf_padded *padded, bf_packing *packing);

#endif
