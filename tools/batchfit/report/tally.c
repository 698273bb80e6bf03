#include "tally.h"

#include <math.h>

#include "core/plan.h"

const ending_names endings[ENDING_COUNT] = {
    [ENDING_SKIPPED] = {"skipped", "Skipped"},
    [ENDING_GAVE_UP] = {"gave_up", "Gave up"},
    [ENDING_STOPPED] = {"stopped", "Stopped by the policy"},
    [ENDING_TORN_UPDATE] = {"torn_update", "Torn update"},
    [ENDING_DEVICE_LOST] = {"device_lost", "Device lost"},
    [ENDING_FAILED] = {"failed", "The program's own error"},
    [ENDING_INTERRUPTED] = {"interrupted", "Interrupted"},
    [ENDING_OUT_OF_MEMORY] = {"out_of_memory", "Out of memory"},
    [ENDING_TOO_LARGE] = {"too_large", "Too large"},
    [ENDING_OTHER] = {"other", "Another ending"},
};

ending ending_of(const json_t *end_line) {
    ending found = 0;
    while (found < ENDING_OTHER && !field_equals(end_line, "status", endings[found].status))
        found++;
    return found;
}

fault_kind fault_kind_of(const json_t *fault_line) {
    if (field_is_true(fault_line, "drill")) return FAULT_DRILL;
    return field_is_true(fault_line, "probe") ? FAULT_PROBE : FAULT_SURPRISE;
}

bool is_remedy_failure(const json_t *fault_line) {
    return field_levels(fault_line, "failed_remedies").count > 0;
}

int64_t tally_faults(const tally *counts) {
    int64_t sum = 0;
    for (int kind = 0; kind < FAULT_KINDS; kind++) sum += counts->faults[kind];
    return sum;
}

int64_t tally_endings(const tally *counts) {
    int64_t sum = 0;
    for (int i = 0; i < ENDING_COUNT; i++) sum += counts->endings[i];
    return sum - counts->endings[ENDING_STOPPED];
}

double tally_wasted_seconds(const tally *counts) {
    return counts->lost_seconds + counts->waited_seconds;
}

void tally_add_own(tally *total, const tally *more) {
    total->runs += more->runs;
    for (int kind = 0; kind < FAULT_KINDS; kind++) total->faults[kind] += more->faults[kind];
    total->recovered += more->recovered;
    add_count(&total->samples_skipped, more->samples_skipped);
    total->kills += more->kills;
    total->leak_warnings += more->leak_warnings;
    total->remedy_failures += more->remedy_failures;
}

void tally_merge_rank(tally *total, const tally *rank) {
    tally_add_own(total, rank);
    total->steps = bf_max(total->steps, rank->steps);
    total->steps_with_remedies = bf_max(total->steps_with_remedies, rank->steps_with_remedies);
    total->inexact_steps = bf_max(total->inexact_steps, rank->inexact_steps);
    total->unchecked_steps = bf_max(total->unchecked_steps, rank->unchecked_steps);
    for (int i = 0; i < ENDING_COUNT; i++)
        total->endings[i] = bf_max(total->endings[i], rank->endings[i]);
    total->covered_seconds = fmax(total->covered_seconds, rank->covered_seconds);
    if (tally_wasted_seconds(rank) <= tally_wasted_seconds(total)) return;
    total->lost_seconds = rank->lost_seconds;
    total->waited_seconds = rank->waited_seconds;
}

void tally_add(tally *total, const tally *more) {
    tally_add_own(total, more);
    add_count(&total->steps, more->steps);
    add_count(&total->steps_with_remedies, more->steps_with_remedies);
    add_count(&total->inexact_steps, more->inexact_steps);
    add_count(&total->unchecked_steps, more->unchecked_steps);
    for (int i = 0; i < ENDING_COUNT; i++) total->endings[i] += more->endings[i];
    total->covered_seconds += more->covered_seconds;
    total->lost_seconds += more->lost_seconds;
    total->waited_seconds += more->waited_seconds;
}
