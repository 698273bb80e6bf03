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
uint64_t field_hash(const json_t *line, const char *key, uint64_t seed) {
    static const uint64_t prime = UINT64_C(0x100000001B3);
    const json_t *value = json_object_get(line, key);
    const char *bytes = json_string_value(value);
    uint64_t hash = (UINT64_C(0xCBF29CE484222325) ^ seed) * prime;
    for (size_t i = 0, length = json_string_length(value); i < length; i++)
        hash = (hash ^ (unsigned char)bytes[i]) * prime;
    return hash;
}

excerpt field_excerpt(const json_t *line, const char *key) {
    const json_t *value = json_object_get(line, key);
    const char *bytes = json_string_value(value);
    excerpt text = {.length = json_string_length(value)};
    if (text.length > sizeof text.bytes)
        for (text.length = sizeof text.bytes; is_utf8_continuation(bytes[text.length]);)
            text.length--;
    if (bytes) memcpy(text.bytes, bytes, text.length);
    return text;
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
