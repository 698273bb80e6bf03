/* Scales, with ticks at round values. */
#ifndef CLI_REPORT_AXIS_H
#define CLI_REPORT_AXIS_H

#include "phrase.h"

enum { MAX_TICKS = 8 };

typedef struct axis {
    double low, high;
    bool is_logarithmic;
    phrase unit;
    int tick_count;
    double ticks[MAX_TICKS];
    phrase labels[MAX_TICKS];
} axis;

/* Short times count from `origin`, and longer ones show the clock. `high` is above `low`. */
axis axis_of_time(double low, double high, double origin);

/* In powers of two, since slices halve. `low` is 1 or more. */
axis axis_of_slices(double low, double high);

axis axis_of_bytes(double high);
axis axis_of_counts(double high);

/* From 0 at the low end to 1 at the high end. */
double axis_place(const axis *scale, double value);

#endif
