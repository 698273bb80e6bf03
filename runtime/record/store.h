/* The profile's file, which several processes may share. It is read and replaced whole.
 *
 * Beside it lies a lock file. Lock 0 is held from reading to replacing, and a process that has a
 * note in the profile holds the lock that the note names. */
#ifndef BF_RECORD_STORE_H
#define BF_RECORD_STORE_H

#include "entries.h"
#include "log.h"
#include "system/system.h"

enum { BF_PROFILE_BYTES = 1 << 20 };

typedef struct bf_store {
    const bf_log *log;
    int32_t own_lock;
    int turn_file, life_file; /* the lock file, opened for lock 0 and for own_lock */
    bool has_turn, has_warned, holds_own_note;
    int read_error;
    char path[BF_RESOLVED_BYTES];
    size_t old_length;
    char old_text[BF_PROFILE_BYTES + 1];
    bf_buffer new_text;
    char storage[BF_PROFILE_BYTES];
} bf_store;

/* BF_OK, or BF_INVALID_ARGUMENT if the file could not be read or replaced. */
bf_status bf_store_open(bf_store *store, const char *path, const bf_log *log, bf_error *error);

/* Waits for its turn and reads the file. One that is damaged is set aside, and reads as empty.
 * `scratch` is overwritten. */
void bf_store_begin(bf_store *store, bf_entry *scratch);

/* From the first entry. */
bf_entry_reader bf_store_entries(const bf_store *store);

bool bf_store_is_alive(const bf_store *store, const bf_entry *note);

/* Replaces the file with new_text, ends the turn, and tells whether that worked. The first failure
 * is logged. */
bool bf_store_commit(bf_store *store, bool has_own_note);

void bf_store_close(bf_store *store);

#endif
