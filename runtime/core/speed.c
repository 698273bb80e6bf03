/* A cut batch takes seconds_per_area * (overhead * slices + area), and both numbers are fitted to
 * recent batches. Batches that are all cut alike cannot tell the two apart, so some are cut more
 * finely and some more coarsely. A whole batch takes what one slice would, times a measured factor:
 * nothing watches it, but it may also fall out of the caches.
 *
 * Each batch goes the way that this predicts to be faster. Where that is close, or says "whole",
 * the other way is tried at growing intervals, so that no stale figure decides for good. */
#include "speed.h"

#include <math.h>

enum { EARLY_BATCHES = 16, MAX_INTERVAL = 1024, TIMED_WHOLES = 2 };

static const double memory = 0.97;
static const double least_gain = 1.05;
static const double clear_gain = 2;

double bf_speed_guess(int64_t padded_size) {
    return (double)padded_size / 2;
}

static double best_overhead(const bf_speed *speed, int64_t padded_size) {
    return speed->overhead > 0 ? speed->overhead : bf_speed_guess(padded_size);
}

static double variation(const bf_speed *speed) {
    int64_t period = speed->cut_batches < EARLY_BATCHES ? 2 : 8;
    if (speed->cut_batches % period != 1) return 1;
    return speed->cut_batches / period % 2 ? 0.25 : 4;
}

/* The 4th, 16th, 64th and so on. */
static bool is_trial_due(int64_t batches) {
    int64_t due = 4;
    while (due < batches && due < MAX_INTERVAL) due *= 4;
    return batches > 0 && batches % due == 0;
}

/* Of a cut at this overhead, over one slice of the whole area. */
static double gain_of(bf_packing packing, double overhead, int64_t padded_size,
                      int64_t most_slices) {
    packing.overhead = overhead;
    bf_packed cut = bf_packing_limit(&packing, most_slices);
    return (overhead + (double)(packing.samples * padded_size)) /
           (overhead * (double)cut.slices + cut.area);
}

bool bf_speed_choose(const bf_speed *speed, bf_packing *packing, int64_t padded_size,
                     int64_t most_slices) {
    double overhead = best_overhead(speed, padded_size);
    packing->overhead = overhead * variation(speed);
    double least = fmin(overhead, bf_speed_guess(padded_size));
    if (gain_of(*packing, least, padded_size, most_slices) < least_gain) return false;
    bool is_measured = speed->whole_factor > 0;
    double gain = gain_of(*packing, overhead, padded_size, most_slices) *
                  (is_measured ? speed->whole_factor : 1);
    return (is_measured && gain >= clear_gain) ||
           (gain >= least_gain) != is_trial_due(speed->batches);
}

bool bf_speed_times_whole(const bf_speed *speed) {
    return speed->seconds_per_area > 0 && speed->wholes_in_a_row < TIMED_WHOLES;
}

static void fit(bf_speed *speed, int64_t padded_size) {
    double overhead = best_overhead(speed, padded_size);
    double spread =
        speed->slices_slices * speed->area_area - speed->slices_area * speed->slices_area;
    if (speed->cut_batches > 2 && spread > 0.01 * speed->slices_slices * speed->area_area) {
        double per_slice =
            speed->slices_sum * speed->area_area - speed->area_sum * speed->slices_area;
        double per_area =
            speed->area_sum * speed->slices_slices - speed->slices_sum * speed->slices_area;
        double found = per_area > 0 ? per_slice / per_area : INFINITY;
        overhead = fmin(fmax(found, fmax(overhead / 2, 1)), fmin(overhead * 2, 1e9));
    }
    speed->overhead = overhead;
    speed->seconds_per_area =
        (overhead * speed->slices_sum + speed->area_sum) /
        (overhead * (overhead * speed->slices_slices + 2 * speed->slices_area) + speed->area_area);
}

static void note_cut(bf_speed *speed, bf_packed ran, int64_t padded_size, double seconds) {
    double slices = (double)ran.slices / seconds;
    double area = ran.area / seconds;
    speed->slices_slices = memory * speed->slices_slices + slices * slices;
    speed->slices_area = memory * speed->slices_area + slices * area;
    speed->area_area = memory * speed->area_area + area * area;
    speed->slices_sum = memory * speed->slices_sum + slices;
    speed->area_sum = memory * speed->area_sum + area;
    speed->cut_batches++;
    fit(speed, padded_size);
}

void bf_speed_note(bf_speed *speed, bf_packed ran, int64_t padded_size, double seconds) {
    speed->batches++;
    speed->wholes_in_a_row =
        ran.slices > 1 ? 0 : (int)bf_min(speed->wholes_in_a_row + 1, TIMED_WHOLES);
    if (!(seconds > 0)) return;
    if (ran.slices > 1) {
        note_cut(speed, ran, padded_size, seconds);
    } else if (speed->seconds_per_area > 0) {
        double factor = seconds / (speed->seconds_per_area * (speed->overhead + ran.area));
        speed->whole_factor = speed->whole_factor > 0 ? (speed->whole_factor + factor) / 2 : factor;
    }
}
