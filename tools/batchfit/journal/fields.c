#include "fields.h"

#include <math.h>
#include <string.h>

#include <batchfit/step.h>

static const double MAX_SECONDS = 1e12;

bool field_has_number(const json_t *line, const char *key) {
    const json_t *value = json_object_get(line, key);
    return json_is_number(value) && json_number_value(value) >= 0;
}

bool field_is_true(const json_t *line, const char *key) {
    return json_is_true(json_object_get(line, key));
}

bool field_equals(const json_t *line, const char *key, const char *text) {
    const json_t *value = json_object_get(line, key);
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

static double number_up_to(const json_t *line, const char *key, double highest) {
    double number = json_number_value(json_object_get(line, key));
    return number > 0 ? fmin(number, highest) : 0;
}

int64_t field_count(const json_t *line, const char *key) {
    return (int64_t)number_up_to(line, key, (double)MAX_COUNT);
}

double field_seconds(const json_t *line, const char *key) {
    return number_up_to(line, key, MAX_SECONDS);
}

/* FNV-1a. */
static uint64_t hash_of(const char *bytes, size_t length, uint64_t seed) {
    static const uint64_t prime = UINT64_C(0x100000001B3);
    uint64_t hash = (UINT64_C(0xCBF29CE484222325) ^ seed) * prime;
    for (size_t i = 0; i < length; i++) hash = (hash ^ (unsigned char)bytes[i]) * prime;
    return hash;
}

uint64_t field_hash(const json_t *line, const char *key, uint64_t seed) {
    const json_t *value = json_object_get(line, key);
    return hash_of(json_string_value(value), json_string_length(value), seed);
}

uint64_t text_hash(const char *text, uint64_t seed) {
    return hash_of(text, strlen(text), seed);
}

static excerpt excerpt_of(const char *bytes, size_t length) {
    excerpt text = {.length = length};
    if (text.length > sizeof text.bytes)
        for (text.length = sizeof text.bytes; is_utf8_continuation(bytes[text.length]);)
            text.length--;
    if (bytes) memcpy(text.bytes, bytes, text.length);
    return text;
}

excerpt field_excerpt(const json_t *line, const char *key) {
    const json_t *value = json_object_get(line, key);
    return excerpt_of(json_string_value(value), json_string_length(value));
}

excerpt text_excerpt(const char *text) {
    return excerpt_of(text, strlen(text));
}

named_levels field_levels(const json_t *line, const char *key) {
    json_t *levels = json_object_get(line, key);
    named_levels found = {0};
    for (void *at = json_object_iter(levels); at && found.count < BF_MAX_REMEDIES;
         at = json_object_iter_next(levels, at)) {
        found.names[found.count] = json_object_iter_key(at);
        found.levels[found.count] = field_count(levels, json_object_iter_key(at));
        found.count += found.levels[found.count] > 0;
    }
    return found;
}

bool line_shows_commit(const json_t *line) {
    return field_equals(line, "event", "summary") ||
           (field_equals(line, "event", "end") && field_equals(line, "status", "ok"));
}

phrase excerpt_visible(const excerpt *text) {
    return phrase_visible_bytes(text->bytes, text->length);
}

phrase excerpt_label(const excerpt *text) {
    phrase label = excerpt_visible(text);
    int length = 0;
    for (int characters = 0; label.text[length]; length++)
        if (!is_utf8_continuation(label.text[length]) && ++characters > BF_MAX_NAME_BYTES) break;
    return phrase_of("%.*s%s", length, label.text, label.text[length] ? "..." : "");
}

json_t *excerpt_as_json(const excerpt *text) {
    return json_stringn(text->bytes, text->length);
}
