#include "records.h"

#include <string.h>

#include "system/files.h"

static bool is_one_file(const char *left, const char *right) {
    char resolved[2][BF_RESOLVED_BYTES];
    return left[0] && right[0] && bf_file_resolve(left, resolved[0]) == 0 &&
           bf_file_resolve(right, resolved[1]) == 0 && strcmp(resolved[0], resolved[1]) == 0;
}

static bf_status replace_profile(bf_tuner *tuner, const char *path, bf_error *error) {
    bf_profile *opened = NULL;
    bf_status status =
        path[0] ? bf_profile_open(path, &tuner->machine, &tuner->log, &opened, error) : BF_OK;
    if (status != BF_OK) return status;
    bf_profile_close(tuner->profile);
    tuner->profile = opened;
    tuner->is_identified = false;
    return BF_OK;
}

static bf_status replace_journal(bf_tuner *tuner, const char *path, bf_error *error) {
    bf_journal *opened = NULL;
    bf_status status =
        path[0] ? bf_journal_open(path, &tuner->machine, &tuner->log, &opened, error) : BF_OK;
    if (status != BF_OK) return status;
    bf_journal_close(tuner->journal);
    tuner->journal = opened;
    return BF_OK;
}

bf_status bf_records_open(bf_tuner *tuner, const bf_options *previous, bf_error *error) {
    const bf_options *options = &tuner->options;
    if (is_one_file(options->journal, options->profile))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "journal and profile are both '%.300s'; give each a file of its own",
                       options->journal);
    bf_status status = BF_OK;
    if (!previous || strcmp(options->profile, previous->profile) != 0)
        status = replace_profile(tuner, options->profile, error);
    if (status != BF_OK) return status;
    if (!previous || strcmp(options->journal, previous->journal) != 0)
        return replace_journal(tuner, options->journal, error);
    if (tuner->journal) bf_journal_note_options(tuner->journal);
    return BF_OK;
}

void bf_records_close(bf_tuner *tuner) {
    bf_profile_close(tuner->profile);
    bf_journal_close(tuner->journal);
    tuner->profile = NULL;
    tuner->journal = NULL;
}
