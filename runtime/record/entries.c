#include "entries.h"

#include <inttypes.h>
#include <string.h>

#include "core/hash.h"
#include "core/knowledge.h"
#include "core/text.h"

static const char *const list_names[BF_ENTRY_LISTS] = {" fits", " failures", " too_large"};
static const char HEADER[] = "batchfit profile ";
static const char FOOTER[] = "end";
static const char HEX_DIGITS[] = "0123456789ABCDEF";

typedef struct {
    const char *at, *end;
} span;

static int64_t checksum(const char *from, const char *to) {
    return (int64_t)(bf_hash_bytes(0, from, (size_t)(to - from)) >> 32);
}

static bool take_text(span *line, const char *text) {
    size_t length = strlen(text);
    if ((size_t)(line->end - line->at) < length || memcmp(line->at, text, length) != 0)
        return false;
    line->at += length;
    return true;
}

/* Takes `before` and then -1 or digits, or else nothing. */
static bool take_number(span *line, const char *before, int64_t *number) {
    span rest = *line;
    if (!take_text(&rest, before)) return false;
    const char *first = rest.at;
    *number = take_text(&rest, "-1") ? BF_UNKNOWN : 0;
    for (; *number >= 0 && rest.at < rest.end && *rest.at >= '0' && *rest.at <= '9'; rest.at++) {
        if (*number > (INT64_MAX - (*rest.at - '0')) / 10) return false;
        *number = *number * 10 + (*rest.at - '0');
    }
    if (rest.at > first) *line = rest;
    return rest.at > first;
}

static int take_hex_digit(span *line) {
    const char *digit = line->at < line->end && *line->at ? strchr(HEX_DIGITS, *line->at++) : NULL;
    return digit ? (int)(digit - HEX_DIGITS) : -256;
}

static bool take_name(span *line, char name[BF_MAX_NAME_BYTES + 1]) {
    if (!take_text(line, " :")) return false;
    int length = 0;
    while (line->at < line->end && *line->at != ' ') {
        int byte = (unsigned char)*line->at++;
        if (byte == '%') {
            byte = take_hex_digit(line) * 16;
            byte += take_hex_digit(line);
        }
        if (byte <= 0 || length == BF_MAX_NAME_BYTES) return false;
        name[length++] = (char)byte;
    }
    name[length] = '\0';
    return true;
}

static bool take_remedy_names(span *line, bf_remedy_names *names) {
    names->count = 0;
    while (take_text(line, " +")) {
        const char *first = line->at;
        while (line->at < line->end && *line->at != ' ') line->at++;
        if (!bf_remedy_names_add(names, first, (size_t)(line->at - first))) return false;
    }
    return true;
}

static bool take_levels(span *line, bf_remedy_set *remedies) {
    *remedies = BF_NO_REMEDIES;
    int64_t level;
    for (int i = 0; take_number(line, ",", &level); i++) {
        if (i == BF_MAX_REMEDIES || level < 0 || level > BF_MAX_REMEDY_LEVELS) return false;
        remedies->levels[i] = (uint8_t)level;
    }
    return true;
}

static bool take_observations(span *line, bf_observations *observations) {
    observations->count = 0;
    int64_t parts[BF_OBSERVATION_PARTS] = {0};
    while (take_number(line, " ", &parts[0]))
        if (!take_number(line, ",", &parts[1]) || !take_number(line, ",", &parts[2]) ||
            !take_number(line, ",", &parts[4]) || observations->count == BF_MAX_OBSERVATIONS ||
            !bf_observations_add_parts(observations, parts) ||
            !take_levels(line, &observations->items[observations->count - 1].load.remedies))
            return false;
    return true;
}

static bool take_proofs(span *line, bf_proven *proven) {
    proven->count = 0;
    if (!take_text(line, " proven")) return false;
    for (struct bf_proof proof; take_number(line, " ", &proof.size);
         proven->items[proven->count++] = proof)
        if (!take_number(line, ",", &proof.slice) || !take_levels(line, &proof.remedies) ||
            proven->count == BF_MAX_PROOFS)
            return false;
    return true;
}

static bool take_count(span *line, int64_t *count) {
    return take_number(line, " ", count) && *count >= 0;
}

static bool take_model(span *line, bf_entry *entry) {
    bf_model *model = &entry->model;
    model->curve = (bf_curve){0};
    entry->favourite = model->fits.count = model->failures.count = 0;
    return !take_text(line, " model") ||
           (take_count(line, &model->curve.size) && take_count(line, &model->curve.free_bytes) &&
            take_count(line, &model->curve.bend) && take_count(line, &model->curve.slope) &&
            take_count(line, &entry->favourite) && take_text(line, list_names[BF_FITS]) &&
            take_observations(line, &model->fits) && take_text(line, list_names[BF_FAILURES]) &&
            take_observations(line, &model->failures));
}

static bool take_note(span *line, bf_entry *entry) {
    int64_t lock;
    entry->load = (bf_load){0};
    if (!take_number(line, " ", &lock) || !take_number(line, " ", &entry->load.size) ||
        !take_number(line, " ", &entry->load.slice) || !take_levels(line, &entry->load.remedies) ||
        lock < 1 || lock > INT32_MAX)
        return false;
    entry->lock = (int32_t)lock;
    return entry->load.size >= 0 && entry->load.slice >= 1 && entry->load.slice <= BF_MAX_SAMPLES;
}

static bool parse_entry(span line, bf_entry *entry) {
    const char *first = line.at;
    entry->is_note = take_text(&line, "note");
    if (!entry->is_note && !take_text(&line, "job")) return false;
    if (!take_number(&line, " ", &entry->identity.model) ||
        !take_number(&line, " ", &entry->identity.capacity) || entry->identity.capacity < 0 ||
        !take_name(&line, entry->name) || !take_remedy_names(&line, &entry->remedies) ||
        (entry->is_note && !take_note(&line, entry)))
        return false;
    for (int i = 0; i < BF_ENTRY_LISTS && !entry->is_note; i++)
        if (!take_text(&line, list_names[i]) || !take_observations(&line, &entry->lists[i]))
            return false;
    if (!entry->is_note && !(take_proofs(&line, &entry->proven) && take_model(&line, entry)))
        return false;
    int64_t expected = checksum(first, line.at);
    int64_t sum;
    return take_number(&line, " #", &sum) && sum == expected && line.at == line.end;
}

static bool is_blank(char letter) {
    return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n';
}

/* The next line that is not blank, trimmed; empty at the end. */
static span next_line(bf_entry_reader *reader) {
    while (reader->at < reader->end && is_blank(*reader->at)) reader->at++;
    span line = {reader->at, reader->at};
    for (; reader->at < reader->end && *reader->at != '\n' && *reader->at != '\r'; reader->at++)
        if (!is_blank(*reader->at)) line.end = reader->at + 1;
    return line;
}

static bool fail(bf_entry_reader *reader, const char *problem) {
    reader->problem = problem;
    return false;
}

static bool read_header(bf_entry_reader *reader) {
    reader->at += bf_text_bom_bytes(reader->at, (size_t)(reader->end - reader->at));
    span line = next_line(reader);
    int64_t version;
    if (line.at == line.end) return false;
    if (!take_number(&line, HEADER, &version) || line.at != line.end)
        return fail(reader, "is damaged, or no profile");
    return (version >= 1 && version <= BF_PROFILE_VERSION) ||
           fail(reader, "is from another version of batchfit");
}

bool bf_entries_read(bf_entry_reader *reader, bf_entry *entry) {
    if (!reader->is_past_header && !read_header(reader)) return false;
    reader->is_past_header = true;
    span line = next_line(reader);
    if (line.at == line.end) return fail(reader, "is damaged: its end is missing");
    if (!take_text(&line, FOOTER)) return parse_entry(line, entry) || fail(reader, "is damaged");
    if (line.at != line.end || next_line(reader).at != reader->end) fail(reader, "is damaged");
    return false;
}

static void translate_job(bf_entry *entry, const bf_remedy_names *names) {
    for (int i = 0; i < BF_ENTRY_LISTS; i++)
        bf_observations_translate(&entry->lists[i], i == BF_FITS, &entry->remedies, names);
    bf_proven_translate(&entry->proven, &entry->remedies, names);
    bf_observations_translate(&entry->model.fits, true, &entry->remedies, names);
    bf_observations_translate(&entry->model.failures, false, &entry->remedies, names);
    entry->favourite = bf_pace_translate(entry->favourite, &entry->remedies, names);
}

void bf_entry_translate(bf_entry *entry, const bf_remedy_names *names) {
    if (entry->is_note)
        bf_remedies_translate(&entry->load.remedies, &entry->remedies, names);
    else
        translate_job(entry, names);
    entry->remedies = *names;
}

void bf_entries_begin(bf_buffer *buffer) {
    buffer->length = 0;
    bf_buffer_print(buffer, "%s%d\n", HEADER, BF_PROFILE_VERSION);
}

static void write_levels(bf_buffer *buffer, bf_remedy_set remedies) {
    for (int i = 0; remedies.bits != 0; remedies.levels[i++] = 0)
        bf_buffer_print(buffer, ",%d", remedies.levels[i]);
}

static void write_observations(bf_buffer *buffer, const bf_observations *observations) {
    for (int i = 0; i < observations->count; i++) {
        int64_t parts[BF_OBSERVATION_PARTS];
        bf_observation_split(&observations->items[i], parts);
        bf_buffer_print(buffer, " %" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64, parts[0], parts[1],
                        parts[2], parts[4]);
        write_levels(buffer, observations->items[i].load.remedies);
    }
}

static void write_proofs(bf_buffer *buffer, const bf_proven *proven) {
    bf_buffer_print(buffer, " proven");
    for (const struct bf_proof *proof = proven->items; proof < proven->items + proven->count;
         proof++) {
        bf_buffer_print(buffer, " %" PRId64 ",%" PRId64, proof->size, proof->slice);
        write_levels(buffer, proof->remedies);
    }
}

static void write_model(bf_buffer *buffer, const bf_entry *entry) {
    const bf_model *model = &entry->model;
    const bf_curve *curve = &model->curve;
    if (model->fits.count == 0 && model->failures.count == 0) return;
    bf_buffer_print(buffer, " model %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 "%s",
                    curve->size, curve->free_bytes, curve->bend, curve->slope, entry->favourite,
                    list_names[BF_FITS]);
    write_observations(buffer, &model->fits);
    bf_buffer_print(buffer, "%s", list_names[BF_FAILURES]);
    write_observations(buffer, &model->failures);
}

void bf_entries_write(bf_buffer *buffer, const bf_entry *entry) {
    size_t start = buffer->length;
    bf_buffer_print(buffer, "%s %" PRId64 " %" PRId64 " :", entry->is_note ? "note" : "job",
                    entry->identity.model, entry->identity.capacity);
    for (const unsigned char *byte = (const unsigned char *)entry->name; *byte; byte++)
        bf_buffer_print(buffer, *byte > ' ' && *byte < 0x7F && *byte != '%' ? "%c" : "%%%02X",
                        *byte);
    for (int i = 0; i < entry->remedies.count; i++)
        bf_buffer_print(buffer, " +%s", entry->remedies.items[i]);
    if (entry->is_note) {
        bf_buffer_print(buffer, " %" PRId32 " %" PRId64 " %" PRId64, entry->lock, entry->load.size,
                        entry->load.slice);
        write_levels(buffer, entry->load.remedies);
    }
    for (int i = 0; i < BF_ENTRY_LISTS && !entry->is_note; i++) {
        bf_buffer_print(buffer, "%s", list_names[i]);
        write_observations(buffer, &entry->lists[i]);
    }
    if (!entry->is_note) write_proofs(buffer, &entry->proven);
    if (!entry->is_note) write_model(buffer, entry);
    bf_buffer_print(buffer, " #%" PRId64 "\n",
                    checksum(buffer->bytes + start, buffer->bytes + buffer->length));
    if (buffer->length + sizeof FOOTER >= buffer->capacity) buffer->length = start;
}

void bf_entries_end(bf_buffer *buffer) {
    bf_buffer_print(buffer, "%s\n", FOOTER);
}
