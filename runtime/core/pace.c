/* A cut batch takes seconds_per_area * (overhead * slices + area), and both numbers are fitted to
 * recent batches. Batches that are all cut alike cannot tell the two apart, so some are cut more
 * finely and some more coarsely. A whole batch takes what one slice would, times a measured factor:
 * nothing watches it, but it may also fall out of the caches.
 *
 * Each batch goes the way that this predicts to be faster. Where that is close, or says "whole",
 * the other way is tried at growing intervals, so that no stale figure decides for good. */
#include "pace.h"

#include <math.h>

enum { EARLY_BATCHES = 16, MAX_INTERVAL = 1024, TIMED_WHOLES = 2 };

static const double memory = 0.97;
static const double least_gain = 1.05;
static const double clear_gain = 2;

double bf_pace_guess(int64_t padded_size) {
    return (double)padded_size / 2;
}

static double best_overhead(const bf_pace *pace, int64_t padded_size) {
    return pace->overhead > 0 ? pace->overhead : bf_pace_guess(padded_size);
}

static double variation(const bf_pace *pace) {
    int64_t period = pace->cut_batches < EARLY_BATCHES ? 2 : 8;
    if (pace->cut_batches % period != 1) return 1;
    return pace->cut_batches / period % 2 ? 0.25 : 4;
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
           (overhead * (double)cut.slices + (double)cut.area);
}

bool bf_pace_choose(const bf_pace *pace, bf_packing *packing, int64_t padded_size,
                    int64_t most_slices) {
    double overhead = best_overhead(pace, padded_size);
    packing->overhead = overhead * variation(pace);
    double least = fmin(overhead, bf_pace_guess(padded_size));
    if (gain_of(*packing, least, padded_size, most_slices) < least_gain) return false;
    bool is_measured = pace->whole_factor > 0;
    double gain = gain_of(*packing, overhead, padded_size, most_slices) *
                  (is_measured ? pace->whole_factor : 1);
    return (is_measured && gain >= clear_gain) ||
           (gain >= least_gain) != is_trial_due(pace->batches);
}

bool bf_pace_times_whole(const bf_pace *pace) {
    return pace->seconds_per_area > 0 && pace->wholes_in_a_row < TIMED_WHOLES;
}

static void fit(bf_pace *pace, int64_t padded_size) {
    double overhead = best_overhead(pace, padded_size);
    double spread = pace->slices_slices * pace->area_area - pace->slices_area * pace->slices_area;
    if (pace->cut_batches > 2 && spread > 0.01 * pace->slices_slices * pace->area_area) {
        double per_slice = pace->slices_sum * pace->area_area - pace->area_sum * pace->slices_area;
        double per_area =
            pace->area_sum * pace->slices_slices - pace->slices_sum * pace->slices_area;
        double found = per_area > 0 ? per_slice / per_area : INFINITY;
        overhead = fmin(fmax(found, fmax(overhead / 2, 1)), fmin(overhead * 2, 1e9));
    }
    pace->overhead = overhead;
    pace->seconds_per_area =
        (overhead * pace->slices_sum + pace->area_sum) /
        (overhead * (overhead * pace->slices_slices + 2 * pace->slices_area) + pace->area_area);
}

static void note_cut(bf_pace *pace, bf_packed ran, int64_t padded_size, double seconds) {
    double slices = (double)ran.slices / seconds;
    double area = (double)ran.area / seconds;
    pace->slices_slices = memory * pace->slices_slices + slices * slices;
    pace->slices_area = memory * pace->slices_area + slices * area;
    pace->area_area = memory * pace->area_area + area * area;
    pace->slices_sum = memory * pace->slices_sum + slices;
    pace->area_sum = memory * pace->area_sum + area;
    pace->cut_batches++;
    fit(pace, padded_size);
}

void bf_pace_note(bf_pace *pace, bf_packed ran, int64_t padded_size, double seconds) {
    pace->batches++;
    pace->wholes_in_a_row =
        ran.slices > 1 ? 0 : (int)bf_min(pace->wholes_in_a_row + 1, TIMED_WHOLES);
    if (!(seconds > 0)) return;
    if (ran.slices > 1) {
        note_cut(pace, ran, padded_size, seconds);
    } else if (pace->seconds_per_area > 0) {
        double factor = seconds / (pace->seconds_per_area * (pace->overhead + (double)ran.area));
        pace->whole_factor = pace->whole_factor > 0 ? (pace->whole_factor + factor) / 2 : factor;
    }
}
