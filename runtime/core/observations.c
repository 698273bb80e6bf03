#include "observations.h"

#include <string.h>

void bf_observations_remove(bf_observations *observations, int index) {
    observations->count--;
    memmove(&observations->items[index], &observations->items[index + 1],
            (size_t)(observations->count - index) * sizeof(bf_observation));
}

void bf_observations_add(bf_observations *observations, bf_observation observation) {
    if (observations->count == BF_MAX_OBSERVATIONS) bf_observations_remove(observations, 0);
    observations->items[observations->count++] = observation;
}

const bf_observation *bf_observations_find_heavier(const bf_observations *observations,
                                                   bf_load load) {
    for (int i = 0; i < observations->count; i++)
        if (bf_load_within(load, observations->items[i].load)) return &observations->items[i];
    return NULL;
}

const bf_observation *bf_observations_find_lighter(const bf_observations *observations,
                                                   bf_load load) {
    for (int i = 0; i < observations->count; i++)
        if (bf_load_within(observations->items[i].load, load)) return &observations->items[i];
    return NULL;
}

void bf_observations_remove_heavier(bf_observations *observations, bf_load load, int64_t since) {
    for (int i = observations->count - 1; i >= 0; i--)
        if (observations->items[i].since >= since &&
            bf_load_within(load, observations->items[i].load))
            bf_observations_remove(observations, i);
}

void bf_observations_remove_since(bf_observations *observations, int64_t since) {
    for (int i = observations->count - 1; i >= 0; i--)
        if (observations->items[i].since >= since) bf_observations_remove(observations, i);
}

void bf_observations_remove_lighter(bf_observations *observations, bf_load load) {
    for (int i = observations->count - 1; i >= 0; i--)
        if (bf_load_within(observations->items[i].load, load))
            bf_observations_remove(observations, i);
}

bool bf_observations_keep_heaviest(bf_observations *observations, bf_load load) {
    if (bf_observations_find_heavier(observations, load)) return false;
    bf_observations_remove_lighter(observations, load);
    bf_observations_add(observations, (bf_observation){.load = load});
    return true;
}

bool bf_observations_keep_lightest(bf_observations *observations, bf_load load) {
    if (bf_observations_find_lighter(observations, load)) return false;
    bf_observations_remove_heavier(observations, load, 0);
    bf_observations_add(observations, (bf_observation){.load = load});
    return true;
}

const bf_observation *bf_observations_smallest(const bf_observations *observations, bf_load load) {
    load.slice = INT64_MAX;
    const bf_observation *smallest = NULL;
    for (int i = 0; i < observations->count; i++) {
        const bf_observation *observation = &observations->items[i];
        if (!bf_load_within(observation->load, load)) continue;
        if (!smallest || observation->load.slice < smallest->load.slice) smallest = observation;
    }
    return smallest;
}

int64_t bf_observations_largest_below(const bf_observations *observations, bf_load load) {
    int64_t largest = 0;
    for (int i = 0; i < observations->count; i++) {
        bf_load observed = observations->items[i].load;
        if (observed.slice >= load.slice || observed.slice <= largest) continue;
        bf_load wanted = load;
        wanted.slice = observed.slice;
        if (bf_load_within(wanted, observed)) largest = observed.slice;
    }
    return largest;
}

void bf_observations_translate(bf_observations *observations, bool are_fits,
                               const bf_remedy_names *from, const bf_remedy_names *to) {
    for (int i = observations->count - 1; i >= 0; i--)
        if (!bf_remedies_translate(&observations->items[i].load.remedies, from, to) && are_fits)
            bf_observations_remove(observations, i);
}
