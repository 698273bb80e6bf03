#include "store.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "system/system.h"

/* A process that is stopped during its turn holds the others up for a second at most. */
enum { TURN_TRIES = 1000, MAX_SET_ASIDE = 100 };
static const double TURN_NAP_SECONDS = 0.001;

typedef struct {
    char text[BF_RESOLVED_BYTES + 32];
} sibling;

static sibling beside(const bf_store *store, const char *suffix) {
    sibling path;
    snprintf(path.text, sizeof path.text, "%s%s", store->path, suffix);
    return path;
}

/* With the turn, a fixed name will do, and then a kill leaves no litter that stays. */
static sibling temporary(const bf_store *store) {
    char suffix[32];
    snprintf(suffix, sizeof suffix, ".%" PRId32 ".new", store->own_lock);
    return beside(store, store->has_turn ? ".new" : suffix);
}

static int open_locks(const bf_store *store, int *file) {
    sibling path = beside(store, ".lock");
    return bf_file_open_to_append(path.text, file);
}

static int read_old_text(bf_store *store) {
    int cause =
        bf_file_read(store->path, store->old_text, sizeof store->old_text, &store->old_length);
    if (cause != 0) store->old_length = 0;
    return cause == ENOENT ? 0 : cause;
}

static void take_turn(bf_store *store) {
    int cause = open_locks(store, &store->turn_file);
    for (int tries = 0; cause == 0 || (cause == EAGAIN && tries < TURN_TRIES); tries++) {
        cause = bf_file_try_lock(store->turn_file, 0);
        if (cause != EAGAIN) break;
        bf_system_sleep(TURN_NAP_SECONDS);
    }
    store->has_turn = cause == 0;
}

static void end_turn(bf_store *store) {
    if (store->has_turn) bf_file_unlock(store->turn_file, 0);
    bf_file_close(&store->turn_file);
}

static int try_writing(bf_store *store) {
    take_turn(store);
    sibling path = temporary(store);
    int cause = bf_file_write(path.text, "", 0);
    if (cause == 0) bf_file_remove(path.text);
    end_turn(store);
    return cause;
}

bf_status bf_store_open(bf_store *store, const char *path, const bf_log *log, bf_error *error) {
    store->log = log;
    store->own_lock = (int32_t)(bf_system_unique(store) % (INT32_MAX - 1)) + 1;
    store->turn_file = store->life_file = BF_NO_FILE;
    store->new_text = (bf_buffer){store->storage, sizeof store->storage, 0};
    int cause = bf_file_resolve(path, store->path);
    if (cause == 0) cause = read_old_text(store);
    if (cause == 0) cause = try_writing(store);
    if (cause == 0) return BF_OK;
    return BF_FAIL(error, BF_INVALID_ARGUMENT, "cannot use the profile '%.300s': %s", path,
                   cause == EINVAL ? "it is not a regular file" : strerror(cause));
}

bf_entry_reader bf_store_entries(const bf_store *store) {
    return (bf_entry_reader){.at = store->old_text, .end = store->old_text + store->old_length};
}

static const char *find_problem(const bf_store *store, bf_entry *scratch) {
    if (store->old_length > BF_PROFILE_BYTES) return "is over 1 MiB, and so no profile";
    bf_entry_reader reader = bf_store_entries(store);
    while (bf_entries_read(&reader, scratch)) continue;
    return reader.problem;
}

/* It may be someone's file, named by mistake, and so may one that was set aside before. */
static int set_aside(const bf_store *store, char suffix[16]) {
    for (int tries = 1; tries <= MAX_SET_ASIDE; tries++) {
        snprintf(suffix, 16, tries == 1 ? ".old" : ".old%d", tries);
        sibling aside = beside(store, suffix);
        if (!bf_file_exists(aside.text)) return bf_file_rename(store->path, aside.text);
    }
    return EEXIST;
}

void bf_store_begin(bf_store *store, bf_entry *scratch) {
    take_turn(store);
    store->read_error = read_old_text(store);
    const char *problem = find_problem(store, scratch);
    if (!problem) return;
    store->old_length = 0;
    char suffix[16];
    store->read_error = set_aside(store, suffix);
    if (store->read_error == 0)
        bf_log_write(store->log, BF_LOG_WARNING,
                     "the profile '%.300s' %s; it is kept with %s after its name, and sizes are "
                     "learned again",
                     store->path, problem, suffix);
}

bool bf_store_is_alive(const bf_store *store, const bf_entry *note) {
    return bf_file_is_locked(store->turn_file, note->lock);
}

static int replace(const bf_store *store) {
    sibling path = temporary(store);
    int cause = bf_file_write(path.text, store->new_text.bytes, store->new_text.length);
    if (cause != 0) return cause;
    cause = bf_file_rename(path.text, store->path);
    if (cause != 0) bf_file_remove(path.text);
    return cause;
}

/* The lock is held only along with a note, so that children forked between steps do not keep it. */
bool bf_store_commit(bf_store *store, bool has_own_note) {
    if (has_own_note && store->life_file == BF_NO_FILE && open_locks(store, &store->life_file) == 0)
        bf_file_try_lock(store->life_file, store->own_lock);
    int cause = store->read_error != 0 ? store->read_error : replace(store);
    /* A note that cannot be taken back would pass for a kill. A file that cannot be replaced may
     * still be overwritten, and emptying it needs no room. */
    if (cause != 0 && store->holds_own_note && !has_own_note)
        store->holds_own_note =
            bf_file_write(store->path, store->new_text.bytes, store->new_text.length) != 0 &&
            bf_file_write(store->path, "", 0) != 0;
    if (cause == 0) store->holds_own_note = has_own_note;
    if (!store->holds_own_note) bf_file_close(&store->life_file);
    end_turn(store);
    if (cause != 0 && !store->has_warned)
        bf_log_write(store->log, BF_LOG_WARNING,
                     "cannot write the profile '%.300s': %s; training goes on, and a restart may "
                     "have to learn again",
                     store->path, strerror(cause));
    store->has_warned |= cause != 0;
    return cause == 0;
}

void bf_store_close(bf_store *store) {
    bf_file_close(&store->life_file);
}
