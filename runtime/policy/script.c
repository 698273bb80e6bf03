#include "script.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <batchfit/options.h>

#include "core/error.h"
#include "core/hash.h"
#include "core/text.h"

enum { MAX_SCRIPT_BYTES = 1 << 20 };

static const struct {
    const char *name;
    const char *text;
} shipped[] = {
#include "shipped_policies.inc"
};

const char *bf_policy_name_at(size_t index) {
    return index < BF_COUNT(shipped) ? shipped[index].name : NULL;
}

static bool skip_prefix(bf_script *script, const char *prefix) {
    size_t length = strlen(prefix);
    if (script->length < length || memcmp(script->text, prefix, length) != 0) return false;
    script->text += length;
    script->length -= length;
    return true;
}

static bf_status clean(bf_script *script, bf_error *error) {
    if (script->length > MAX_SCRIPT_BYTES)
        return BF_FAIL(error, BF_POLICY_ERROR, "the file is larger than the limit of 1 MiB");
    if (skip_prefix(script, "\x1b"))
        return BF_FAIL(
            error, BF_POLICY_ERROR,
            "the file is compiled Lua, or starts with a colour code; give its source text");
    if (memchr(script->text, '\0', script->length))
        return BF_FAIL(error, BF_POLICY_ERROR, "the file is UTF-16 or binary; save it as UTF-8");
    skip_prefix(script, BF_BOM);
    /* The line's end stays, so that line numbers do. */
    if (skip_prefix(script, "#"))
        for (; script->length > 0 && !strchr("\r\n", *script->text); script->length--)
            script->text++;
    return BF_OK;
}

static bf_status refuse_unreadable(const char *path, int cause, bf_error *error) {
    if (cause == ENOMEM) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory to read it");
    if (cause != ENOENT || bf_file_name(path) != path)
        return BF_FAIL(error, BF_POLICY_ERROR, "cannot read the file: %s", strerror(cause));
    bf_nearest nearest = {.word = path};
    for (size_t i = 0; i < BF_COUNT(shipped); i++) bf_nearest_offer(&nearest, shipped[i].name);
    return BF_FAIL(error, BF_POLICY_ERROR,
                   "no such file or shipped policy; the nearest shipped one is '%s'", nearest.best);
}

/* Opening a pipe would block. */
static bool is_regular(const char *path) {
    bf_file_facts facts;
    return bf_file_examine(path, &facts) == 0 && facts.is_regular;
}

uint64_t bf_script_hash_file(const char *path) {
    int file;
    if (!is_regular(path) || bf_file_open_to_read(path, &file) != 0) return 0;
    char piece[4096];
    uint64_t hash = 0;
    int cause = 0;
    for (size_t total = 0, length = 1; cause == 0 && length > 0 && total <= MAX_SCRIPT_BYTES;
         total += length) {
        cause = bf_file_read_some(file, piece, sizeof piece, &length);
        hash = bf_hash_bytes(hash, piece, length);
    }
    bf_file_close(&file);
    return cause == 0 ? hash : 0;
}

static bf_status read_file(const char *path, bf_script_source *source, bf_script *script,
                           bf_error *error) {
    bf_file_facts facts;
    if (source->path[0]) {
        path = source->path;
        if (bf_file_examine(path, &facts) == 0 && !facts.is_regular)
            return BF_FAIL(error, BF_POLICY_ERROR, "it is no longer a regular file");
    } else if (is_regular(path) && bf_file_anchor(path, source->path) != 0) {
        snprintf(source->path, sizeof source->path, "%s", path);
    }
    script->text = script->buffer = malloc(MAX_SCRIPT_BYTES + 2);
    if (!script->buffer) return refuse_unreadable(path, ENOMEM, error);
    int cause = bf_file_read(path, script->buffer, MAX_SCRIPT_BYTES + 1, &script->length);
    if (cause != 0) return refuse_unreadable(path, cause, error);
    script->buffer[script->length] = '\0';
    source->hash = bf_hash_bytes(0, script->text, script->length);
    return clean(script, error);
}

bf_status bf_script_find(const char *name_or_path, bf_script_source *source, bf_script *script,
                         bf_error *error) {
    *script = (bf_script){.name = bf_file_name(name_or_path)};
    for (size_t i = 0; i < BF_COUNT(shipped); i++) {
        if (!bf_text_matches(name_or_path, shipped[i].name)) continue;
        script->text = shipped[i].text;
        script->length = strlen(script->text);
        return BF_OK;
    }
    return read_file(name_or_path, source, script, error);
}

static bool assigns_at(const char *text, const char *end, const char *key) {
    size_t length = strlen(key);
    if ((size_t)(end - text) <= length || memcmp(text, key, length) != 0) return false;
    for (text += length; text + 1 < end && *text == ' ';) text++;
    return *text == '=';
}

int bf_script_line_of(const bf_script *script, const char *key) {
    const char *end = script->text + script->length;
    bool in_comment = false;
    int line = 1;
    for (const char *at = script->text; at + 1 < end; at++) {
        if (!in_comment && assigns_at(at, end, key)) return line;
        bool ends_line = at[0] == '\n' || (at[0] == '\r' && at[1] != '\n');
        line += ends_line;
        in_comment = !ends_line && (in_comment || (at[0] == '-' && at[1] == '-'));
    }
    return 0;
}
