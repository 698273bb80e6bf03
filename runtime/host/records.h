/* A host's journal and profile: opens them as the options say, and keeps them in step. */
#ifndef BF_HOST_RECORDS_H
#define BF_HOST_RECORDS_H

#include "record/profile.h"

typedef struct bf_records {
    bf_machine *machine;
    const bf_history *history;
    const bf_log *log;
    bf_journal *journal; /* each is NULL without its option */
    bf_profile *profile;
    bf_identity identity; /* as the host states it; the capacity may be BF_UNKNOWN */
    bool is_identified;   /* to the profile, since sizes were last forgotten */
} bf_records;

static inline bf_records bf_records_make(bf_machine *machine, const bf_history *history,
                                         const bf_log *log) {
    return (bf_records){machine, history, log, .identity = {0, BF_UNKNOWN}};
}

/* Replaces those whose path differs from the one in `previous`, which is NULL for a new host.
 * Returns BF_OK, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY. A failure leaves the old ones. */
bf_status bf_records_open(bf_records *records, const bf_options *previous, bf_error *error);

void bf_records_close(bf_records *records);

/* Whether the next step reads `identity`. */
static inline bool bf_records_want_identity(const bf_records *records) {
    return records->profile && !records->is_identified;
}

/* Before the machine begins a step, before each of its actions, and once its status is final. */
void bf_records_begin_step(bf_records *records, const char *name);
void bf_records_before(bf_records *records, bf_action action);
void bf_records_end_step(bf_records *records, const char *detail);

#endif
