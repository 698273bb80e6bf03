/* How a slice's demand on memory changes with the size of its samples and with the free memory. */
#ifndef BF_CORE_CURVE_H
#define BF_CORE_CURVE_H

#include "observations.h"

/* All zero is the first guess: the slice that fits is in proportion to free memory over size. The
 * figures are whole, so that every format holds them exactly. */
typedef struct bf_curve {
    int64_t size, free_bytes; /* the point to which the other two refer */
    int64_t bend; /* in millionths: 0 if size does not count, 1 if it is linear, 2 if quadratic */
    int64_t
        slope; /* in millionths: 0 if the reading does not count, a half if all that is free goes
                  to samples, and nearer to 1 the more of it a slice takes whatever its size */
} bf_curve;

/* What one sample takes of the room, up to a factor that is the same for all. Above 0. */
double bf_curve_share(const bf_curve *curve, int64_t size, int64_t free_bytes);

static inline double bf_curve_weight(const bf_curve *curve, const bf_observation *observation) {
    return (double)observation->load.slice *
           bf_curve_share(curve, observation->load.size, observation->free_bytes);
}

/* Looks for a curve under which all that fit is lighter than all that failed. Tells whether there
 * is one, and changes `curve` only then. Neither list is empty. */
bool bf_curve_fit(bf_curve *curve, const bf_observations *fits, const bf_observations *failures);

#endif
