/* The peak of a slice is taken to be base + samples * (a + b * size + c * size^2), where a or c is
 * 0. Only its ratio to the free memory matters, which leaves two unknowns: the bend and the slope.
 *
 * No peak is ever measured. The curve is the one that best separates what fit from what failed,
 * found by a ternary search for the bend around one for the slope. It takes only the four basic
 * operations, so that every machine comes to the same bits. */
#include "curve.h"

#include <math.h>

#include "plan.h"

enum { ONE = 1000000, MAX_BEND = 2 * ONE, MAX_SLOPE = ONE - 1, PRECISION = 100 };

/* A wider gap says nothing more about a curve, and would only favour extreme ones. */
static const double AMPLE_MARGIN = 1.25;
/* Of curves that do equally well, this picks the nearest to the present one. */
static const double PULL = 1e-4;
static const double LEAST_ROOM = 1e-9;

static double need_of(const bf_curve *curve, int64_t size) {
    double linear = (double)bf_max(size, 1);
    if (curve->size == 0) return linear;
    linear /= (double)curve->size;
    double bend = (double)bf_min(curve->bend, MAX_BEND) / ONE;
    return bend < 1 ? 1 - bend + bend * linear : linear * (2 - bend + (bend - 1) * linear);
}

static double room_of(const bf_curve *curve, int64_t free_bytes) {
    if (free_bytes == BF_UNKNOWN) return 1;
    if (curve->free_bytes == 0) return (double)bf_max(free_bytes, 1);
    double change = (double)(free_bytes - curve->free_bytes) / (double)curve->free_bytes;
    double slope = (double)bf_min(curve->slope, MAX_SLOPE);
    double room = 1 + change * slope / (ONE - slope);
    return room > LEAST_ROOM ? room : LEAST_ROOM;
}

double bf_curve_share(const bf_curve *curve, int64_t size, int64_t free_bytes) {
    return need_of(curve, size) / room_of(curve, free_bytes);
}

typedef struct {
    const bf_observations *fits, *failures;
    bf_curve present, tried;
} fitting;

/* The lightest failure over the heaviest fit. A slice that failed while it held earlier gradients
 * is only compared with those that held some too. */
static double margin_of(const fitting *work) {
    double heaviest[2] = {0, 0};
    for (int i = 0; i < work->fits->count; i++) {
        const bf_observation *fit = &work->fits->items[i];
        double weight = bf_curve_weight(&work->tried, fit);
        for (int holds = 0; holds <= fit->load.accumulating; holds++)
            if (weight > heaviest[holds]) heaviest[holds] = weight;
    }
    double margin = AMPLE_MARGIN;
    for (int i = 0; i < work->failures->count; i++) {
        const bf_observation *failure = &work->failures->items[i];
        double weight = bf_curve_weight(&work->tried, failure);
        double fit = heaviest[failure->load.accumulating];
        if (weight < margin * fit) margin = weight / fit;
    }
    return margin;
}

static double merit_of(fitting *work) {
    double distance = fabs((double)(work->tried.bend - work->present.bend)) +
                      fabs((double)(work->tried.slope - work->present.slope));
    return margin_of(work) * (1 - PULL * distance / ONE);
}

/* Leaves the best value in `unknown`, and gives its merit. */
static double maximise(fitting *work, int64_t *unknown, int64_t high, double (*merit)(fitting *)) {
    int64_t low = 0;
    while (high - low > PRECISION) {
        int64_t third = (high - low) / 3;
        *unknown = low + third;
        double lower = merit(work);
        *unknown = high - third;
        if (lower < merit(work))
            low += third;
        else
            high -= third;
    }
    *unknown = (low + high) / 2;
    return merit(work);
}

static double merit_at_best_slope(fitting *work) {
    if (work->fits->items[0].free_bytes == BF_UNKNOWN) return merit_of(work);
    return maximise(work, &work->tried.slope, MAX_SLOPE, merit_of);
}

bool bf_curve_fit(bf_curve *curve, const bf_observations *fits, const bf_observations *failures) {
    const bf_observation *anchor = &fits->items[fits->count - 1];
    bf_curve present = *curve;
    if (present.size == 0) {
        present.size = bf_max(anchor->load.size, 1);
        present.bend = ONE;
    }
    if (present.free_bytes == 0) {
        present.free_bytes = bf_max(anchor->free_bytes, 0);
        present.slope = ONE / 2;
    }
    fitting work = {fits, failures, present, present};
    maximise(&work, &work.tried.bend, MAX_BEND, merit_at_best_slope);
    if (!(margin_of(&work) > 1)) return false;
    *curve = work.tried;
    return true;
}
