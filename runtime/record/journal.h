/* What a tuner writes to its journal, and when. docs/journal.schema.json is the format. */
#ifndef BF_RECORD_JOURNAL_H
#define BF_RECORD_JOURNAL_H

#include "core/machine.h"
#include "log.h"

enum { BF_JOURNAL_VERSION = 1 };

/* A larger batch has its list of sizes written empty. */
enum { BF_MAX_JOURNALED_SIZES = 4096 };

typedef struct bf_journal bf_journal;

/* `machine` and `log` must outlive it. BF_OK, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY. */
bf_status bf_journal_open(const char *path, bf_machine *machine, const bf_log *log,
                          bf_journal **journal, bf_error *error);

/* NULL is ignored. */
void bf_journal_close(bf_journal *journal);

void bf_journal_note_options(bf_journal *journal);
void bf_journal_note_kill(bf_journal *journal, const char *name, bf_load load);

/* In this order for each step: before the machine begins it; before each report, which the machine
 * may answer with events; and once its status is final. */
void bf_journal_begin_step(bf_journal *journal, const bf_job_record *job);
void bf_journal_note_outcome(bf_journal *journal, const bf_outcome *outcome);
void bf_journal_note_event(bf_journal *journal, bf_event event, const char *detail);
void bf_journal_end_step(bf_journal *journal, const char *detail);

#endif
