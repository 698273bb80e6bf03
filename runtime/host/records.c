#include "records.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "system/system.h"

static bool is_one_file(const char *left, const char *right) {
    char resolved[2][BF_RESOLVED_BYTES];
    return left[0] && right[0] && bf_file_resolve(left, resolved[0]) == 0 &&
           bf_file_resolve(right, resolved[1]) == 0 && strcmp(resolved[0], resolved[1]) == 0;
}

static bf_status keep_apart(const bf_options *options, bf_error *error) {
    if (!is_one_file(options->journal, options->profile)) return BF_OK;
    return BF_FAIL(error, BF_INVALID_ARGUMENT,
                   "journal and profile are both '%.300s'; give each a file of its own",
                   options->journal);
}

typedef struct {
    char text[BF_PATH_BYTES + 16];
} file_name;

/* run.jsonl becomes run.rank1.jsonl. A device, such as /dev/stdout, is shared. */
static file_name name_for_rank(const bf_records *records, const char *path) {
    const bf_ranks *ranks = records->log->ranks;
    file_name name;
    int problem = ranks->count > 1 && path[0] ? bf_file_resolve(path, name.text) : EINVAL;
    const char *base = bf_file_name(path);
    const char *dot = strrchr(base, '.');
    if (!dot || dot == base) dot = base + strlen(base);
    if (problem != 0)
        snprintf(name.text, sizeof name.text, "%s", path);
    else
        snprintf(name.text, sizeof name.text, "%.*s.rank%d%s", (int)(dot - path), path, ranks->rank,
                 dot);
    return name;
}

static bf_status open_profile(const bf_records *records, bf_profile **opened, bf_error *error) {
    const char *path = records->machine->options->profile;
    if (!path[0]) return BF_OK;
    file_name name = name_for_rank(records, path);
    return bf_profile_open(name.text, records->machine, records->history, records->log, opened,
                           error);
}

static bf_status open_journal(const bf_records *records, bf_journal **opened, bf_error *error) {
    const char *path = records->machine->options->journal;
    if (!path[0]) return BF_OK;
    file_name name = name_for_rank(records, path);
    return bf_journal_open(name.text, records->machine, records->log, opened, error);
}

bf_status bf_records_open(bf_records *records, const bf_options *previous, bf_error *error) {
    const bf_options *options = records->machine->options;
    if (keep_apart(options, error) != BF_OK) return BF_INVALID_ARGUMENT;
    bool is_profile_new = !previous || strcmp(options->profile, previous->profile) != 0;
    bool is_journal_new = !previous || strcmp(options->journal, previous->journal) != 0;
    bf_profile *profile = NULL;
    bf_journal *journal = NULL;
    bf_status status = is_profile_new ? open_profile(records, &profile, error) : BF_OK;
    if (status == BF_OK && is_journal_new) status = open_journal(records, &journal, error);
    /* Where names have no letter case, two spellings show as one file only once it exists. */
    if (status == BF_OK && journal) status = keep_apart(options, error);
    if (status != BF_OK) {
        bf_journal_close(journal);
        bf_profile_close(profile);
        return status;
    }
    if (is_profile_new) {
        bf_profile_close(records->profile);
        records->profile = profile;
        records->is_identified = false;
    }
    if (is_journal_new) {
        bf_journal_close(records->journal);
        records->journal = journal;
    } else if (records->journal) {
        bf_journal_note_options(records->journal);
    }
    return BF_OK;
}

void bf_records_close(bf_records *records) {
    bf_profile_close(records->profile);
    bf_journal_close(records->journal);
    records->profile = NULL;
    records->journal = NULL;
}

static void identify(bf_records *records) {
    bf_identity identity = records->identity;
    bf_reading host = BF_NO_READING;
    if (identity.capacity == BF_UNKNOWN) bf_system_read_room("", &host);
    identity.capacity = bf_max(bf_max(identity.capacity, host.total_bytes), 0);
    bf_profile_identify(records->profile, identity);
    records->is_identified = true;
}

void bf_records_begin_step(bf_records *records, const char *name) {
    if (!records->profile && !records->journal) return;
    if (bf_records_want_identity(records)) identify(records);
    bf_job_record *job = bf_jobs_use(&records->machine->jobs, name);
    if (records->profile) bf_profile_recall(records->profile, job, records->journal);
    if (records->journal) bf_journal_begin_step(records->journal, job);
}

void bf_records_before(bf_records *records, bf_action action) {
    if (!records->profile) return;
    if (action == BF_CHECK || (action == BF_RUN_SLICE && records->machine->step.slice_index == 0))
        bf_profile_write_ahead(records->profile);
    if (action == BF_UPDATE || action == BF_WAIT || action == BF_AGREE)
        bf_profile_settle(records->profile);
}

void bf_records_end_step(bf_records *records, const char *detail) {
    if (records->journal) bf_journal_end_step(records->journal, detail);
    if (records->profile) bf_profile_settle(records->profile);
}
