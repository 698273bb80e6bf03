#include "restore.h"

#include "core/knowledge.h"
#include "core/status.h"
#include "journal/fields.h"

bool restore_options(const json_t *line, bf_options *options) {
    const json_t *given = json_object_get(line, "options");
    bf_options_init(options);
    for (size_t i = 0; bf_option_at(i); i++) {
        const char *name = bf_option_at(i)->name;
        const char *text = json_string_value(json_object_get(given, name));
        if (text && bf_options_set(options, name, bf_text_value(text), BF_FROM_CODE, NULL) != BF_OK)
            return false;
    }
    return json_is_object(given);
}

bool restore_offers(const json_t *line, const bf_options *options, bf_offers *offers) {
    const json_t *list = json_object_get(line, "offers");
    *offers = (bf_offers){0};
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *offer = json_array_get(list, i);
        bf_remedy remedy = BF_REMEDY_INIT;
        remedy.name = json_string_value(json_object_get(offer, "name"));
        remedy.cost = (double)field_count(offer, "cost_permille") / 1000;
        remedy.flags = (unsigned)field_count(offer, "flags");
        if (bf_offers_add(offers, &remedy, NULL) != BF_OK) return false;
    }
    return bf_offers_allow(offers, options->remedies, NULL) == BF_OK;
}

bf_remedy_set restore_remedies(const json_t *line, const char *key, const bf_offers *offers) {
    bf_remedy_set remedies = BF_NO_REMEDIES;
    for (int i = 0; i < offers->names.count; i++) {
        int64_t level = field_count(json_object_get(line, key), offers->names.items[i]);
        remedies.levels[i] = (uint8_t)bf_min(level, BF_MAX_REMEDY_LEVELS);
    }
    return remedies;
}

static int64_t integer_of(const json_t *value) {
    double number = json_number_value(value);
    return json_is_integer(value)            ? json_integer_value(value)
           : number >= -1 && number < 0x1p63 ? (int64_t)number
                                             : INT64_MIN;
}

static bool restore_observations(const json_t *knowledge, const bf_field *field,
                                 bf_job_record *job) {
    const json_t *list = json_object_get(knowledge, field->name);
    bf_observations *observations = bf_observations_in(job, field);
    observations->count = 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t parts[BF_OBSERVATION_PARTS];
        for (size_t part = 0; part < BF_OBSERVATION_PARTS; part++)
            parts[part] = integer_of(json_array_get(json_array_get(list, i), part));
        if (!bf_observations_add_parts(observations, parts)) return false;
    }
    return json_is_array(list) || (!list && field->storage != BF_ALWAYS_STORED);
}

bool restore_knowledge(const json_t *line, bf_job_record *job) {
    const json_t *knowledge = json_object_get(line, "knowledge");
    for (const bf_field *field = bf_deciding_counts; field->name; field++)
        if (!bf_count_set(job, field, field_count(knowledge, field->name))) return false;
    for (const bf_field *field = bf_observation_lists; field->name; field++)
        if (!restore_observations(knowledge, field, job)) return false;
    return true;
}

bool restore_sizes(const json_t *line, bf_request *request, int64_t sizes[BF_MAX_JOURNALED_SIZES]) {
    const json_t *list = json_object_get(line, "sizes");
    size_t count = json_array_size(list);
    if (!list) return true;
    if (count > BF_MAX_JOURNALED_SIZES || (int64_t)count != request->samples) return false;
    for (size_t i = 0; i < count; i++) sizes[i] = integer_of(json_array_get(list, i));
    return bf_request_take_sizes(request, sizes, "", NULL) == BF_OK;
}

bf_reading restore_reading(const json_t *line) {
    const json_t *memory = json_object_get(line, "memory");
    bf_reading reading = BF_NO_READING;
    if (field_has_number(memory, "free_bytes"))
        reading.free_bytes = field_count(memory, "free_bytes");
    if (field_has_number(memory, "held_bytes"))
        reading.held_bytes = field_count(memory, "held_bytes");
    reading.of_host = field_is_true(memory, "of_host");
    return reading;
}

bf_verdict restore_verdict(const json_t *line) {
    bf_verdict verdict = {BF_SLICING_IMPOSSIBLE, field_count(line, "multiple")};
    while (verdict.slicing != BF_SLICING_UNCHECKED &&
           !field_equals(line, "verdict", bf_slicing_names[verdict.slicing]))
        verdict.slicing--;
    return verdict;
}

bf_status restore_fault_status(const json_t *line) {
    if (field_equals(line, "status", bf_status_name(BF_OUT_OF_MEMORY))) return BF_OUT_OF_MEMORY;
    return field_equals(line, "status", bf_status_name(BF_TOO_LARGE)) ? BF_TOO_LARGE : BF_FAILED;
}

bf_move restore_move(const json_t *line, const bf_offers *offers) {
    bf_move move = {BF_MOVE_STOP, field_count(line, "next_slice"),
                    restore_remedies(line, "next_remedies", offers)};
    while (move.kind != BF_MOVE_NONE && !field_equals(line, "move", bf_move_names[move.kind]))
        move.kind--;
    return move;
}
