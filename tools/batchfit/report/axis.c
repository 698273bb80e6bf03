#include "axis.h"

#include <math.h>

#include "core/plan.h"

enum { MINUTE = 60, HOUR = 60 * MINUTE, DAY = 24 * HOUR };

/* More would crowd a phone. */
enum { TIME_STEPS = 5, VALUE_STEPS = 5, OCTAVE_STEPS = 6 };

static void add_tick(axis *scale, double value, phrase label) {
    if (scale->tick_count == MAX_TICKS) return;
    scale->ticks[scale->tick_count] = value;
    scale->labels[scale->tick_count++] = label;
}

/* The next of 1, 2, 5, 10, 20, ... */
static double round_step(double least) {
    double power = pow(10, floor(log10(least)));
    double ratio = least / power;
    return power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
}

static phrase short_number(double value) {
    if (value >= 1e9) return phrase_of("%.0e", value);
    if (value >= 1e6) return phrase_of("%.3gM", value / 1e6);
    if (value >= 1e5) return phrase_of("%.3gk", value / 1e3);
    return value == floor(value) ? phrase_count((int64_t)value) : phrase_of("%g", value);
}

static double clock_step(double least) {
    static const int steps[] = {MINUTE,      2 * MINUTE,  5 * MINUTE, 10 * MINUTE,
                                15 * MINUTE, 30 * MINUTE, HOUR,       2 * HOUR,
                                3 * HOUR,    6 * HOUR,    12 * HOUR};
    for (size_t i = 0; i < BF_COUNT(steps); i++)
        if (steps[i] >= least) return steps[i];
    return DAY * round_step(fmax(least / DAY, 1));
}

static void add_clock_ticks(axis *scale) {
    double step = clock_step((scale->high - scale->low) / TIME_STEPS);
    double first = ceil(scale->low / step) * step;
    for (int i = 0; first + i * step <= scale->high; i++) {
        double time = first + i * step;
        const char *format = step > 100 * DAY ? "%Y-%m" : fmod(time, DAY) == 0 ? "%b %d" : "%H:%M";
        add_tick(scale, time, phrase_time(time, format));
    }
}

axis axis_of_time(double low, double high, double origin) {
    axis scale = {.low = low, .high = high};
    if (high - low > 5 * MINUTE) {
        scale.unit = phrase_time(origin, "time in UTC, from %Y-%m-%d %H:%M");
        add_clock_ticks(&scale);
        return scale;
    }
    scale.unit = phrase_time(origin, "seconds since %Y-%m-%d %H:%M:%S UTC");
    double step = round_step((high - low) / (TIME_STEPS + 1));
    for (int i = 0; origin + i * step <= high; i++)
        add_tick(&scale, origin + i * step, short_number(i * step));
    return scale;
}

axis axis_of_slices(double low, double high) {
    int bottom = (int)ceil(log2(low)) - 1;
    int top = (int)ceil(log2(high));
    axis scale = {.low = exp2(bottom), .high = exp2(top), .is_logarithmic = true};
    scale.unit = phrase_of("samples, log scale");
    int step = (top - bottom + OCTAVE_STEPS - 1) / OCTAVE_STEPS;
    for (int power = top; power >= bottom && power >= 0; power -= step)
        add_tick(&scale, exp2(power), short_number(exp2(power)));
    return scale;
}

static axis from_zero(double high, double step, double unit) {
    int steps = (int)ceil(high / unit / step);
    axis scale = {.high = steps * step * unit};
    for (int i = 0; i <= steps; i++) add_tick(&scale, i * step * unit, short_number(i * step));
    return scale;
}

axis axis_of_bytes(double high) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB"};
    high = fmax(high, VALUE_STEPS);
    int power = (int)bf_min((int64_t)log2(high) / 10, (int64_t)BF_COUNT(units) - 1);
    double unit = exp2(10 * power);
    axis scale = from_zero(high, round_step(high / unit / VALUE_STEPS), unit);
    scale.unit = phrase_of("%s", units[power]);
    return scale;
}

axis axis_of_counts(double high) {
    return from_zero(fmax(high, 1), round_step(fmax(high / VALUE_STEPS, 1)), 1);
}

double axis_place(const axis *scale, double value) {
    if (scale->is_logarithmic) return log2(value / scale->low) / log2(scale->high / scale->low);
    return (value - scale->low) / (scale->high - scale->low);
}
