#include "knowledge.h"

#include <string.h>

#include "hash.h"

/* Leaves room for the search's arithmetic. */
#define MAX_COUNT (INT64_C(1) << 60)

#define FIELD_OF(storage, name, member)                                                            \
    { name, offsetof(bf_job_record, member), storage }
#define FIELD(name, member) FIELD_OF(BF_ALWAYS_STORED, name, member)
#define REMEDY_FIELD(name, member) FIELD_OF(BF_STORED_WITH_REMEDIES, name, member)
#define RARE_FIELD(name, member) FIELD_OF(BF_STORED_IF_SET, name, member)

const bf_field bf_deciding_counts[] = {
    FIELD("skips_in_a_row", skips_in_a_row),
    FIELD("changed_at", search.changed_at),
    FIELD("probe_failed_at", search.probe_failed_at),
    FIELD("whole_failed_at", search.whole_failed_at),
    FIELD("drops_in_a_row", search.drops_in_a_row),
    FIELD("patience", search.patience),
    FIELD("strained_in_a_row", search.strained_in_a_row),
    FIELD("room_came_back", search.room_came_back),
    FIELD("drop_step", search.drop.step),
    FIELD("drop_slice", search.drop.slice),
    REMEDY_FIELD("withdrawals", search.withdrawals),
    REMEDY_FIELD("withdrawn_at", search.withdrawn_at),
    REMEDY_FIELD("room_at_fault", search.room_at_fault),
    REMEDY_FIELD("had_remedies", search.had_remedies),
    REMEDY_FIELD("exact_probed_at", search.exact_probed_at),
    RARE_FIELD("whole_was_cut", search.whole_was_cut),
    RARE_FIELD("model_misses", search.model_misses),
    RARE_FIELD("curve_size", search.model.curve.size),
    RARE_FIELD("curve_free_bytes", search.model.curve.free_bytes),
    RARE_FIELD("curve_bend", search.model.curve.bend),
    RARE_FIELD("curve_slope", search.model.curve.slope),
    RARE_FIELD("calm_at", search.steady.calm_at),
    RARE_FIELD("is_restless", search.steady.is_restless),
    RARE_FIELD("steady_has_turn", search.steady.has_turn),
    RARE_FIELD("steady_is_trial", search.steady.is_trial),
    RARE_FIELD("steady_turn_ends_at", search.steady.turn_ends_at),
    RARE_FIELD("search_paid", search.steady.paid[0]),
    RARE_FIELD("search_paid_steps", search.steady.steps[0]),
    RARE_FIELD("steady_paid", search.steady.paid[1]),
    RARE_FIELD("steady_paid_steps", search.steady.steps[1]),
    RARE_FIELD("pace_favourite", search.pace.favourite),
    RARE_FIELD("pace_rival", search.pace.rival),
    RARE_FIELD("pace_rounds", search.pace.rounds),
    RARE_FIELD("pace_rests_until", search.pace.rests_until),
    RARE_FIELD("pace_steps", search.pace.steps),
    RARE_FIELD("favourite_sum", search.pace.sum[0]),
    RARE_FIELD("favourite_timed", search.pace.timed[0]),
    RARE_FIELD("rival_sum", search.pace.sum[1]),
    RARE_FIELD("rival_timed", search.pace.timed[1]),
    {0},
};

const bf_field bf_observation_lists[] = {
    FIELD("fits", search.fits),
    FIELD("failures", search.failures),
    FIELD("too_large", search.too_large),
    RARE_FIELD("model_fits", search.model.fits),
    RARE_FIELD("model_failures", search.model.failures),
    RARE_FIELD("candidates", search.steady.candidates),
    {0},
};

const bf_field bf_other_counts[] = {
    FIELD("search_step", search.step), FIELD("steps_begun", steps_begun),
    FIELD("last_slices", last_slices), FIELD("steps", stats.steps),
    FIELD("samples", stats.samples),   FIELD("attempts", stats.attempts),
    FIELD("faults", stats.faults),     FIELD("faults_recovered", stats.faults_recovered),
    FIELD("skips", stats.skips),       FIELD("samples_skipped", stats.samples_skipped),
    FIELD("give_ups", stats.give_ups), {0},
};

bool bf_count_set(bf_job_record *job, const bf_field *field, int64_t count) {
    if (count < 0 || count > MAX_COUNT) return false;
    *bf_count_in(job, field) = count;
    return true;
}

enum { FIRST_SLICE, LATER_SLICE, UPDATE, HEAVY_SLICE };

int bf_observation_split(const bf_observation *observation, int64_t parts[BF_OBSERVATION_PARTS]) {
    const bf_load *load = &observation->load;
    int kind = load->in_update ? UPDATE : load->is_heavy ? HEAVY_SLICE : load->accumulating;
    const int64_t values[] = {load->size, load->slice, kind, observation->since,
                              observation->free_bytes};
    memcpy(parts, values, sizeof values);
    int count = BF_FIXED_PARTS;
    for (int i = 0; i < BF_MAX_REMEDIES; i++) {
        parts[BF_FIXED_PARTS + i] = load->remedies.levels[i];
        if (load->remedies.levels[i] > 0) count = BF_FIXED_PARTS + i + 1;
    }
    return count;
}

bool bf_observations_add_parts(bf_observations *observations,
                               const int64_t parts[BF_OBSERVATION_PARTS]) {
    static const int64_t lowest[] = {0, 1, FIRST_SLICE, 0, BF_UNKNOWN};
    static const int64_t highest[] = {INT64_MAX, BF_MAX_SAMPLES, HEAVY_SLICE, MAX_COUNT, INT64_MAX};
    for (int i = 0; i < BF_FIXED_PARTS; i++)
        if (parts[i] < lowest[i] || parts[i] > highest[i]) return false;
    bf_load load = {parts[0], parts[1], .in_update = parts[2] == UPDATE,
                    .is_heavy = parts[2] == HEAVY_SLICE};
    load.accumulating = load.is_heavy || parts[2] == LATER_SLICE;
    for (int i = 0; i < BF_MAX_REMEDIES; i++) {
        int64_t level = parts[BF_FIXED_PARTS + i];
        if (level < 0 || level > BF_MAX_REMEDY_LEVELS) return false;
        load.remedies.levels[i] = (uint8_t)level;
    }
    bf_observations_add(observations, (bf_observation){load, parts[3], parts[4]});
    return true;
}

bool bf_knowledge_has_remedies(const bf_job_record *job) {
    if (job->search.pace.favourite != 0 || job->search.pace.rival != 0) return true;
    for (const bf_field *field = bf_deciding_counts; field->name; field++)
        if (field->storage == BF_STORED_WITH_REMEDIES && *bf_count_in(job, field) != 0) return true;
    for (const bf_field *field = bf_observation_lists; field->name; field++) {
        const bf_observations *observations = bf_observations_in(job, field);
        for (int i = 0; i < observations->count; i++) {
            const bf_load *load = &observations->items[i].load;
            if (load->in_update || load->is_heavy || load->remedies.bits) return true;
        }
    }
    return false;
}

void bf_knowledge_translate(bf_job_record *job, const bf_remedy_names *from,
                            const bf_remedy_names *to) {
    bf_search *search = &job->search;
    for (const bf_field *field = bf_observation_lists; field->name; field++) {
        bf_observations *observations = bf_observations_in(job, field);
        bool hold_without = observations == &search->failures ||
                            observations == &search->too_large ||
                            observations == &search->model.failures;
        bf_observations_translate(observations, !hold_without, from, to);
    }
    search->pace.favourite = bf_pace_translate(search->pace.favourite, from, to);
    search->pace.rival = bf_pace_translate(search->pace.rival, from, to);
}

void bf_knowledge_copy(bf_job_record *target, const bf_job_record *source) {
    for (const bf_field *field = bf_deciding_counts; field->name; field++)
        *bf_count_in(target, field) = *bf_count_in(source, field);
    for (const bf_field *field = bf_observation_lists; field->name; field++) {
        const bf_observations *observations = bf_observations_in(source, field);
        memcpy(bf_observations_in(target, field), observations,
               offsetof(bf_observations, items) +
                   (size_t)observations->count * sizeof(bf_observation));
    }
}

uint64_t bf_knowledge_hash(const bf_job_record *job) {
    uint64_t hash = 0;
    for (const bf_field *field = bf_deciding_counts; field->name; field++)
        hash = bf_hash(hash, *bf_count_in(job, field));
    for (const bf_field *field = bf_observation_lists; field->name; field++) {
        const bf_observations *observations = bf_observations_in(job, field);
        hash = bf_hash(hash, observations->count);
        for (int i = 0; i < observations->count; i++) {
            int64_t parts[BF_OBSERVATION_PARTS];
            int count = bf_observation_split(&observations->items[i], parts);
            for (int part = 0; part < count; part++) hash = bf_hash(hash, parts[part]);
        }
    }
    return hash | 1;
}
