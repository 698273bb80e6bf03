/* Finding a policy's text, and undoing what editors add to it.
 *
 * luaL_loadfilex cannot stand in. It limits neither a file's size nor the time to compile it, and
 * takes all of a file for its #! line if lines end in CR. */
#ifndef BF_POLICY_SCRIPT_H
#define BF_POLICY_SCRIPT_H

#include <batchfit/status.h>

#include "system/system.h"

/* Where a policy can be read again, whatever the working folder is by then. All zero at first. */
typedef struct bf_script_source {
    char path[BF_RESOLVED_BYTES]; /* empty for a shipped policy or a pipe */
    uint64_t hash;                /* of the bytes that were read last */
} bf_script_source;

typedef struct bf_script {
    const char *name; /* what Lua's messages call it; points into the caller's string */
    const char *text; /* ends with a zero byte */
    size_t length;
    char *buffer; /* the caller frees it; NULL for a shipped policy */
} bf_script;

/* A shipped name wins over a file of that name; "./name" means the file.
 * Returns BF_OK, BF_POLICY_ERROR or BF_OUT_OF_MEMORY. The message leaves the policy unnamed. */
bf_status bf_script_find(const char *name_or_path, bf_script_source *source, bf_script *script,
                         bf_error *error);

/* Of the bytes that are there now, or 0 if there are none to read. It allocates nothing. */
uint64_t bf_script_hash_file(const char *path);

/* The first line that assigns to `key` outside a line comment, or 0. */
int bf_script_line_of(const bf_script *script, const char *key);

#endif
