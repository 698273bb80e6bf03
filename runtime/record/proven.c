#include "proven.h"

static bool covers(struct bf_proof heavy, struct bf_proof light) {
    return heavy.size >= light.size && heavy.slice >= light.slice &&
           bf_remedies_within(heavy.remedies, light.remedies);
}

/* -1 if no size is proven at this slice, with these remedies. */
static int64_t largest_size(const bf_proven *proven, bf_load load) {
    int64_t largest = -1;
    for (int i = 0; i < proven->count; i++)
        if (covers(proven->items[i], (struct bf_proof){0, load.slice, load.remedies}))
            largest = bf_max(largest, proven->items[i].size);
    return largest;
}

bool bf_proven_covers(const bf_proven *proven, bf_load load) {
    return largest_size(proven, load) >= load.size;
}

void bf_proven_add(bf_proven *proven, bf_load load) {
    struct bf_proof added = {load.size, load.slice, load.remedies};
    int kept = 0;
    for (int i = proven->count == BF_MAX_PROOFS; i < proven->count; i++)
        if (!covers(added, proven->items[i])) proven->items[kept++] = proven->items[i];
    proven->items[kept] = added;
    proven->count = kept + 1;
}

void bf_proven_doubt(bf_proven *proven, bf_load load) {
    int kept = 0;
    for (int i = 0; i < proven->count; i++)
        if (!covers(proven->items[i], (struct bf_proof){load.size, load.slice, load.remedies}))
            proven->items[kept++] = proven->items[i];
    proven->count = kept;
}

void bf_proven_translate(bf_proven *proven, const bf_remedy_names *from,
                         const bf_remedy_names *to) {
    int kept = 0;
    for (int i = 0; i < proven->count; i++)
        if (bf_remedies_translate(&proven->items[i].remedies, from, to))
            proven->items[kept++] = proven->items[i];
    proven->count = kept;
}

/* Each try costs a restart, so a kill also bars this slice down to half the size, twice the slice
 * down to a quarter, and so on, as far as that has not been seen to fit. */
void bf_proven_note_kill(const bf_proven *proven, bf_search *search, bf_load load) {
    bf_search_bar(search, load, BF_FROM_PROFILE);
    for (; load.size > 1 && load.slice < INT32_MAX; load.slice *= 2) {
        load.size /= 2;
        int64_t allowed = bf_max(load.size, largest_size(proven, load));
        if (allowed < INT64_MAX)
            bf_search_bar(search, (bf_load){allowed + 1, load.slice, .remedies = load.remedies},
                          BF_FROM_PROFILE);
    }
}
