/* Whether cutting a padded batch by choice saves time, and how finely to cut it. */
#ifndef BF_CORE_SPEED_H
#define BF_CORE_SPEED_H

#include <stdbool.h>

#include "packing.h"

/* One for each job. All zero is one that has measured nothing. */
typedef struct bf_speed {
    int64_t batches, cut_batches;
    /* Least squares over recent cut batches, each divided by its seconds. */
    double slices_slices, slices_area, area_area, slices_sum, area_sum;
    double overhead;         /* as bf_packing's, or 0 */
    double seconds_per_area; /* in slices */
    double whole_factor;     /* a whole batch's seconds over what slices would suggest, or 0 */
    int wholes_in_a_row;
} bf_speed;

/* What to take for the overhead while nothing has been measured. */
double bf_speed_guess(int64_t padded_size);

/* Sets the packing's overhead for the next batch. Tells whether that is to be cut, if it fits
 * whole.
 */
bool bf_speed_choose(const bf_speed *speed, bf_packing *packing, int64_t padded_size,
                     int64_t most_slices);

/* Timing a batch that runs whole makes the host wait for its device, so few are. */
bool bf_speed_times_whole(const bf_speed *speed);

/* For a batch that has run. One slice is the whole batch. Seconds of 0 were not measured. */
void bf_speed_note(bf_speed *speed, bf_packed ran, int64_t padded_size, double seconds);

#endif
