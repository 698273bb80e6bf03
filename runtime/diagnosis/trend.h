/* Follows the memory held between steps, and tells a steady rise from noise and from jumps.
 *
 * A milestone is set when two surveys in a row lie above all that was held up to the last one. A
 * streak is a run of milestones at an even pace. */
#ifndef BF_DIAGNOSIS_TREND_H
#define BF_DIAGNOSIS_TREND_H

#include "core/reading.h"

typedef struct bf_point {
    int64_t step, bytes;
} bf_point;

/* All zero is a trend with no survey yet. Steps are those of all jobs. */
typedef struct bf_trend {
    int64_t next_survey, dense_since, surveys;
    bf_point previous;
    int64_t room_bytes; /* the latest known, or 0 */
    int64_t ceiling_bytes, highest_bytes, recent_highest_bytes;
    int64_t milestones;
    bf_point first, last;
    int64_t last_gap; /* in steps, between the last two milestones */
} bf_trend;

void bf_trend_note(bf_trend *trend, int64_t step, const bf_reading *reading);

/* Whether surveys are as far apart as they get, and none is looking at a rise again. */
bool bf_trend_is_calm(const bf_trend *trend, int64_t step);

/* The streak's milestones, or 0 if it has stalled. */
int64_t bf_trend_streak(const bf_trend *trend, int64_t step);

/* For a streak of two milestones or more. */
double bf_trend_bytes_per_step(const bf_trend *trend);

#endif
