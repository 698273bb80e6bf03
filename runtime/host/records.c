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

typedef struct {
    char text[BF_PATH_BYTES + 16];
} file_name;

/* run.jsonl becomes run.rank1.jsonl. A device, such as /dev/stdout, is shared. */
static file_name name_for_rank(const bf_tuner *tuner, const char *path) {
    const bf_ranks *ranks = &tuner->agreement.ranks;
    file_name name;
    int problem = ranks->count > 1 && path[0] ? bf_file_resolve(path, name.text) : EINVAL;
    const char *slash = strrchr(path, '/');
    const char *base = slash ? slash + 1 : path;
    const char *dot = strrchr(base, '.');
    if (!dot || dot == base) dot = base + strlen(base);
    if (problem != 0)
        snprintf(name.text, sizeof name.text, "%s", path);
    else
        snprintf(name.text, sizeof name.text, "%.*s.rank%d%s", (int)(dot - path), path, ranks->rank,
                 dot);
    return name;
}

static bf_status replace_profile(bf_tuner *tuner, const char *path, bf_error *error) {
    bf_profile *opened = NULL;
    file_name name = name_for_rank(tuner, path);
    bf_status status =
        path[0] ? bf_profile_open(name.text, &tuner->machine, &tuner->log, &opened, error) : BF_OK;
    if (status != BF_OK) return status;
    bf_profile_close(tuner->profile);
    tuner->profile = opened;
    tuner->is_identified = false;
    return BF_OK;
}

static bf_status replace_journal(bf_tuner *tuner, const char *path, bf_error *error) {
    bf_journal *opened = NULL;
    file_name name = name_for_rank(tuner, path);
    bf_status status =
        path[0] ? bf_journal_open(name.text, &tuner->machine, &tuner->log, &opened, error) : BF_OK;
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
