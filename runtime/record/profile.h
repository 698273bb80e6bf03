/* Keeps what the jobs have learned for a restart, and notes each slice that might kill the process
 * before it is tried. */
#ifndef BF_RECORD_PROFILE_H
#define BF_RECORD_PROFILE_H

#include "diagnosis/history.h"
#include "entries.h"
#include "journal.h"

typedef struct bf_profile bf_profile;

/* The machine, history and log must outlive it. BF_OK, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY. */
bf_status bf_profile_open(const char *path, bf_machine *machine, const bf_history *history,
                          const bf_log *log, bf_profile **profile, bf_error *error);

/* NULL is ignored. */
void bf_profile_close(bf_profile *profile);

/* Before the first step, and after the jobs have forgotten their sizes. If the identity is the same
 * as before, the profile forgets them too. */
void bf_profile_identify(bf_profile *profile, bf_identity identity);

/* Before the machine begins a step: gives a job that is new what the profile has on it. Kills go to
 * the log, and to `journal` if that is not NULL. */
void bf_profile_recall(bf_profile *profile, bf_job_record *job, bf_journal *journal);

/* Before an attempt's check, and before its first slice. */
void bf_profile_write_ahead(bf_profile *profile);

/* When no slice is under way any more: before the update or any wait, and at the end of a step. */
void bf_profile_settle(bf_profile *profile);

#endif
