/* The profile's text: a header, one entry a line with its checksum, and a footer.
 *
 *     batchfit profile 2
 *     job <owner> fits <loads> failures <loads> too_large <loads> proven <proofs><model> #<sum>
 *     note <owner> <lock> <size> <slice><levels> #<sum>
 *     end
 *
 * An owner is <model> <capacity> :<name>, with the name percent-encoded, and then +<remedy> for
 * each remedy that its program offers. A load is size,slice,place,free_bytes<levels>, as in
 * knowledge.h, and a proof size,slice<levels>. <levels> is ,<level> for each of those remedies,
 * without zeros at the end. <model> may be empty, or is
 *
 *     model <size> <free_bytes> <bend> <slope> <favourite> fits <loads> failures <loads>
 *
 * as in curve.h and pace.h. Version 1 is the same without remedies and the model. */
#ifndef BF_RECORD_ENTRIES_H
#define BF_RECORD_ENTRIES_H

#include "buffer.h"
#include "core/jobs.h"
#include "proven.h"

enum { BF_PROFILE_VERSION = 2 };

typedef enum { BF_FITS, BF_FAILURES, BF_TOO_LARGE_OBSERVATIONS, BF_ENTRY_LISTS } bf_entry_list;

typedef struct bf_identity {
    int64_t model;    /* a hash, of 62 bits at most */
    int64_t capacity; /* the device's bytes, or 0 */
} bf_identity;

typedef struct bf_entry {
    bool is_note;
    bf_identity identity;
    char name[BF_MAX_NAME_BYTES + 1];
    bf_remedy_names remedies;
    int32_t lock; /* of a note: held for as long as its writer lives */
    bf_load load; /* of a note */
    bf_observations lists[BF_ENTRY_LISTS];
    bf_proven proven;
    bf_model model;
    int64_t favourite;
} bf_entry;

typedef struct bf_entry_reader {
    const char *at, *end;
    bool is_past_header;
    const char *problem; /* why the text is no whole profile, or NULL */
} bf_entry_reader;

/* False at the end, or with `problem` set. Blank text is a profile without entries. */
bool bf_entries_read(bf_entry_reader *reader, bf_entry *entry);

/* Makes its loads and proofs refer to `names`. */
void bf_entry_translate(bf_entry *entry, const bf_remedy_names *names);

void bf_entries_begin(bf_buffer *buffer);
/* Leaves the entry out if it would leave no room for the footer. */
void bf_entries_write(bf_buffer *buffer, const bf_entry *entry);
void bf_entries_end(bf_buffer *buffer);

#endif
