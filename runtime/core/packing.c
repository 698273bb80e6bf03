/* A slice grows until the padding in it costs as much as one more slice would, or it is full. That
 * is the rule of thumb for ordering stock in lots, and it needs neither memory nor a second look.
 */
#include "packing.h"

static int64_t largest_of(const bf_packing *packing, int64_t first, int64_t end) {
    int64_t largest = 0;
    for (int64_t i = first; i < end; i++) largest = bf_max(largest, packing->sizes[i]);
    return largest;
}

int64_t bf_packing_count(const bf_packing *packing, int64_t first) {
    const bf_slice_rules *rules = &packing->rules;
    int64_t left = packing->samples - first;
    int64_t best = 0;
    int64_t largest = 0;
    double filled = 0;
    for (int64_t count = 1; count <= left; count++) {
        int64_t size = packing->sizes[first + count - 1];
        largest = bf_max(largest, size);
        filled += (double)size;
        bool may_end =
            count == left || (count >= rules->min_slice && count % rules->multiple == 0 &&
                              left - count >= rules->min_slice);
        if (!may_end) continue;
        double area = (double)count * (double)largest;
        bool is_full = count > rules->max_slice || area > packing->most_area;
        /* The last few samples are not worth a slice of their own. */
        bool is_wasteful = area - filled > packing->overhead &&
                           (double)(left - best) * (double)(largest - size) > packing->overhead;
        if (best > 0 && (is_full || is_wasteful)) break;
        best = count;
    }
    return best;
}

bool bf_packing_fits(const bf_packing *packing, int64_t first, int64_t count) {
    return count <= packing->rules.max_slice &&
           (double)count * (double)largest_of(packing, first, first + count) <= packing->most_area;
}

static bf_packed sum_up(const bf_packing *packing) {
    bf_packed packed = {0, 0};
    for (int64_t first = 0, count; first < packing->samples; first += count) {
        count = bf_packing_count(packing, first);
        packed.slices++;
        packed.area += (double)count * (double)largest_of(packing, first, first + count);
    }
    return packed;
}

bf_packed bf_packing_limit(bf_packing *packing, int64_t most_slices) {
    double whole_area = (double)packing->samples * (double)largest_of(packing, 0, packing->samples);
    bf_packed packed = sum_up(packing);
    while (packed.slices > most_slices && packing->overhead < whole_area) {
        packing->overhead = packing->overhead * 1.5 + 1;
        packed = sum_up(packing);
    }
    return packed;
}
