#include "trend.h"

#include "core/plan.h"

enum {
    MAX_INTERVAL = 64,
    /* The interval between surveys is one part in this of the time since the last surprise. */
    INTERVAL_SHARE = 8,
    /* A milestone must gain one part in this of what is held, or of the room if that is less. */
    STRIDE_SHARE = 256,
    MIN_STRIDE_BYTES = 4096,
    /* How far one gap's pace may be from the streak's. */
    PACE_FACTOR = 3,
    /* Outside a streak, a peak that this many surveys have not met again is forgotten. */
    CEILING_SURVEYS = 32,
};

static double pace(bf_point from, bf_point to) {
    return (double)(to.bytes - from.bytes) / (double)bf_max(to.step - from.step, 1);
}

double bf_trend_bytes_per_step(const bf_trend *trend) {
    return pace(trend->first, trend->last);
}

int64_t bf_trend_streak(const bf_trend *trend, int64_t step) {
    return step - trend->last.step <= PACE_FACTOR * (trend->last_gap + 1) ? trend->milestones : 0;
}

bool bf_trend_is_calm(const bf_trend *trend, int64_t step) {
    return step - trend->previous.step >= MAX_INTERVAL && bf_trend_streak(trend, step) < 2;
}

static bool keeps_pace(const bf_trend *trend, bf_point point) {
    if (trend->milestones == 0 || point.bytes <= trend->last.bytes) return false;
    if (trend->milestones == 1) return true;
    double ratio = pace(trend->last, point) / bf_trend_bytes_per_step(trend);
    return ratio < PACE_FACTOR && ratio * PACE_FACTOR > 1;
}

static void add_milestone(bf_trend *trend, bf_point point) {
    if (!keeps_pace(trend, point)) {
        trend->milestones = 0;
        trend->first = trend->last = point;
    }
    if (++trend->milestones <= 2) trend->dense_since = point.step;
    trend->last_gap = point.step - trend->last.step;
    trend->last = point;
    trend->ceiling_bytes = trend->highest_bytes;
}

static void note_height(bf_trend *trend, bf_point now) {
    trend->highest_bytes = bf_max(trend->highest_bytes, now.bytes);
    trend->recent_highest_bytes = bf_max(trend->recent_highest_bytes, now.bytes);
    if (++trend->surveys % CEILING_SURVEYS != 0) return;
    if (bf_trend_streak(trend, now.step) < 2) {
        trend->highest_bytes = trend->recent_highest_bytes;
        trend->ceiling_bytes = bf_min(trend->ceiling_bytes, trend->recent_highest_bytes);
    }
    trend->recent_highest_bytes = 0;
}

/* Tells whether this survey alone is above the ceiling, so that the next step should look again. */
static bool follow(bf_trend *trend, bf_point now) {
    int64_t scale = trend->room_bytes > 0 ? bf_min(now.bytes, trend->room_bytes) : now.bytes;
    int64_t bar = trend->ceiling_bytes + scale / STRIDE_SHARE + MIN_STRIDE_BYTES;
    bf_point lower = trend->previous.bytes < now.bytes ? trend->previous : now;
    trend->previous = now;
    note_height(trend, now);
    if (trend->milestones > 1 && now.bytes < trend->first.bytes) trend->milestones = 0;
    if (lower.bytes <= bar) return now.bytes > bar;
    add_milestone(trend, lower);
    return false;
}

void bf_trend_note(bf_trend *trend, int64_t step, const bf_reading *reading) {
    if (reading->free_bytes != BF_UNKNOWN) trend->room_bytes = reading->free_bytes;
    bool looks_again =
        reading->held_bytes != BF_UNKNOWN && follow(trend, (bf_point){step, reading->held_bytes});
    int64_t interval = bf_min((step - trend->dense_since) / INTERVAL_SHARE, MAX_INTERVAL);
    trend->next_survey = step + (looks_again ? 1 : bf_max(interval, 1));
}
