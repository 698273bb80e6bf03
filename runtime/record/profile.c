#include "profile.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/hash.h"
#include "store.h"
#include "system/system.h"

/* The same card shows a little more or less memory under another driver. */
enum { CAPACITY_NOISE = 32, MAX_ENTRIES = 256 };

static const double RETRY_SECONDS = 1;

typedef struct {
    bf_proven proven;
    uint64_t saved_hash; /* of the observations in the file */
    bool overwrites;     /* the file's observations have been forgotten */
} job_notes;

struct bf_profile {
    bf_machine *machine;
    const bf_history *history;
    bf_identity identity;
    bool is_identified, has_looked;
    bool has_note;    /* the file should hold `note` */
    bool is_new_load; /* this attempt was noted */
    bool may_doubt;   /* the latest proof is from before this run's first update */
    bool is_unsaved;  /* the last write failed */
    double failed_at;
    int64_t pid;
    bf_job_record *job; /* of the latest step */
    bf_entry note, own, other;
    bf_store store;
    job_notes jobs[BF_MAX_JOBS]; /* last, since each is cleared only for its first use */
};

static job_notes *notes_of(bf_profile *profile) {
    return &profile->jobs[profile->job - profile->machine->jobs.records];
}

static bool is_same(bf_identity left, bf_identity right) {
    return left.model == right.model &&
           llabs(left.capacity - right.capacity) <= left.capacity / CAPACITY_NOISE;
}

static bool is_for_job(const bf_profile *profile, const bf_entry *entry) {
    return is_same(entry->identity, profile->identity) &&
           strcmp(entry->name, profile->job->name) == 0;
}

/* The next entry. One for the latest job comes with this program's names of remedies. */
static bool read_entry(bf_profile *profile, bf_entry_reader *reader) {
    if (!bf_entries_read(reader, &profile->other)) return false;
    if (is_for_job(profile, &profile->other))
        bf_entry_translate(&profile->other, &profile->machine->offers.names);
    return true;
}

static uint64_t hash_observations(uint64_t hash, const bf_observations *observations) {
    for (int i = 0; i < observations->count; i++) {
        const bf_load *load = &observations->items[i].load;
        hash = bf_hash(hash, load->size ^ (int64_t)(load->remedies.bits * BF_HASH_STRIDE));
        hash = bf_hash(hash, observations->items[i].free_bytes);
        hash = bf_hash(hash, load->slice * 8 + load->is_heavy * 4 + load->in_update * 2 +
                                 load->accumulating);
    }
    return bf_hash(hash, observations->count);
}

/* The curve changes only with the model's observations. */
static uint64_t hash_job(const bf_search *search) {
    const bf_observations *lists[] = {&search->fits, &search->failures, &search->too_large,
                                      &search->model.fits, &search->model.failures};
    uint64_t hash = bf_hash(0, search->pace.favourite);
    for (size_t i = 0; i < BF_COUNT(lists); i++) hash = hash_observations(hash, lists[i]);
    return hash;
}

static void label(const bf_profile *profile, bf_entry *entry) {
    entry->identity = profile->identity;
    entry->remedies = profile->machine->offers.names;
    memcpy(entry->name, profile->job->name, sizeof entry->name);
}

/* Another process may have paid for these with its life. */
static void adopt_too_large(bf_observations *too_large, const bf_observations *fits,
                            const bf_entry *entry) {
    const bf_observations *observations = &entry->lists[BF_TOO_LARGE_OBSERVATIONS];
    for (const bf_observation *observation = observations->items;
         observation < observations->items + observations->count; observation++)
        if (!bf_observations_find_heavier(fits, observation->load))
            bf_observations_keep_lightest(too_large, observation->load);
}

static void write_own_entry(bf_profile *profile) {
    const bf_search *search = &profile->job->search;
    bf_entry *own = &profile->own;
    label(profile, own);
    own->lists[BF_FITS] = search->fits;
    own->lists[BF_FAILURES] = search->failures;
    own->lists[BF_TOO_LARGE_OBSERVATIONS] = search->too_large;
    own->model = search->model;
    own->favourite = search->pace.favourite;
    own->proven = notes_of(profile)->proven;
    bf_entry_reader reader = bf_store_entries(&profile->store);
    while (!notes_of(profile)->overwrites && read_entry(profile, &reader))
        if (!profile->other.is_note && is_for_job(profile, &profile->other))
            adopt_too_large(&own->lists[BF_TOO_LARGE_OBSERVATIONS], &search->fits, &profile->other);
    bf_entries_write(&profile->store.new_text, own);
}

/* A dead process's note goes once the job's own entry bars that load. */
static bool is_outdated(const bf_profile *profile, const bf_entry *entry) {
    if (!entry->is_note) return is_for_job(profile, entry);
    return entry->lock == profile->store.own_lock ||
           (is_for_job(profile, entry) && !bf_store_is_alive(&profile->store, entry) &&
            bf_observations_find_lighter(&profile->job->search.too_large, entry->load));
}

/* The newest entries come first, so that a full file loses the oldest. */
static void finish_saving(bf_profile *profile) {
    bf_buffer *text = &profile->store.new_text;
    bf_entries_begin(text);
    if (profile->has_note) bf_entries_write(text, &profile->note);
    write_own_entry(profile);
    bf_entry_reader reader = bf_store_entries(&profile->store);
    for (int i = 0; i < MAX_ENTRIES && read_entry(profile, &reader); i++)
        if (!is_outdated(profile, &profile->other)) bf_entries_write(text, &profile->other);
    bf_entries_end(text);
    profile->is_unsaved = !bf_store_commit(&profile->store, profile->has_note);
    if (profile->is_unsaved) {
        profile->failed_at = bf_system_seconds();
        return;
    }
    notes_of(profile)->saved_hash = hash_job(&profile->job->search);
    notes_of(profile)->overwrites = false;
}

/* A forked child leaves the file to its parent. */
static bool is_inherited(const bf_profile *profile) {
    return profile->pid != bf_system_process();
}

static void save(bf_profile *profile) {
    if (is_inherited(profile)) return;
    bf_store_begin(&profile->store, &profile->other);
    finish_saving(profile);
}

static void date(bf_observations *failures, int64_t step) {
    for (int i = 0; i < failures->count; i++) failures->items[i].since = step;
}

/* A search that knows something, as from a checkpoint, only gains what is too large. */
static void take_observations(bf_profile *profile, const bf_entry *entry) {
    bf_search *search = &profile->job->search;
    notes_of(profile)->proven = entry->proven;
    if (search->fits.count == 0 && search->failures.count == 0) {
        search->fits = entry->lists[BF_FITS];
        search->failures = entry->lists[BF_FAILURES];
        search->model = entry->model;
        search->pace.favourite = entry->favourite;
        date(&search->failures, search->step + 1);
        date(&search->model.failures, search->step + 1);
    }
    const bf_observations *observations = &entry->lists[BF_TOO_LARGE_OBSERVATIONS];
    for (int i = 0; i < observations->count; i++)
        bf_search_bar(search, observations->items[i].load, BF_FROM_PROFILE);
}

static void take_kill(bf_profile *profile, const bf_entry *note, bf_journal *journal) {
    bf_proven_note_kill(&notes_of(profile)->proven, &profile->job->search, note->load);
    if (journal) bf_journal_note_kill(journal, note->name, note->load);
    bf_log_write(profile->store.log, BF_LOG_WARNING,
                 "an earlier run died while '%s' first tried slice %" PRId64
                 ", so that is not tried again; if memory was not the cause, delete '%.250s'",
                 note->name, note->load.slice, profile->store.path);
}

/* Tells whether the file has entries, but none for this device and model. */
static bool read_own_entry(bf_profile *profile) {
    bool has_own = false;
    bool has_others = false;
    bf_entry *entry = &profile->other;
    for (bf_entry_reader reader = bf_store_entries(&profile->store);
         read_entry(profile, &reader);) {
        *(is_same(entry->identity, profile->identity) ? &has_own : &has_others) = true;
        if (!entry->is_note && is_for_job(profile, entry)) take_observations(profile, entry);
    }
    return has_others && !has_own;
}

void bf_profile_recall(bf_profile *profile, bf_job_record *job, bf_journal *journal) {
    profile->job = job;
    profile->is_new_load = false;
    if (job->is_recalled) return;
    job->is_recalled = true;
    *notes_of(profile) = (job_notes){0};
    if (is_inherited(profile)) return;
    bf_store_begin(&profile->store, &profile->other);
    if (read_own_entry(profile) && !profile->has_looked)
        bf_log_write(profile->store.log, BF_LOG_WARNING,
                     "the profile '%.300s' is from another device or model, so sizes are learned "
                     "again",
                     profile->store.path);
    profile->has_looked = true;
    bf_entry *entry = &profile->other;
    for (bf_entry_reader reader = bf_store_entries(&profile->store); read_entry(profile, &reader);)
        if (entry->is_note && is_for_job(profile, entry) &&
            entry->lock != profile->store.own_lock && !bf_store_is_alive(&profile->store, entry))
            take_kill(profile, entry, journal);
    finish_saving(profile);
}

void bf_profile_identify(bf_profile *profile, bf_identity identity) {
    bool forgets = profile->is_identified && is_same(identity, profile->identity);
    profile->identity = identity;
    profile->is_identified = true;
    bf_jobs *jobs = &profile->machine->jobs;
    for (int i = 0; i < jobs->count; i++) {
        profile->jobs[i] = (job_notes){.overwrites = true};
        jobs->records[i].is_recalled &= forgets;
    }
}

static bf_load attempted_load(const bf_profile *profile) {
    const bf_step_state *step = &profile->machine->step;
    return bf_slice_load(&step->batch, step->plan.slice, false);
}

/* The first step ran without optimizer state. If that is large, the step proves nothing. */
static void doubt_first_step(bf_profile *profile) {
    const bf_history *history = profile->history;
    if (!profile->may_doubt || history->updates == 0) return;
    profile->may_doubt = false;
    if (history->first_update_took_room && strcmp(profile->note.name, profile->job->name) == 0)
        bf_proven_doubt(&notes_of(profile)->proven, profile->note.load);
}

/* Proofs do not say whether a slice was heavy. */
static bool is_proven(bf_profile *profile, bf_load load) {
    return bf_proven_covers(&notes_of(profile)->proven, load) &&
           (!load.is_heavy || bf_observations_find_heavier(&profile->job->search.fits, load));
}

void bf_profile_write_ahead(bf_profile *profile) {
    doubt_first_step(profile);
    bf_load load = attempted_load(profile);
    profile->is_new_load = !is_proven(profile, load);
    if (!profile->is_new_load && !profile->has_note) return;
    profile->has_note = profile->is_new_load;
    label(profile, &profile->note);
    profile->note.load = (bf_load){load.size, load.slice, .remedies = load.remedies};
    save(profile);
}

void bf_profile_settle(bf_profile *profile) {
    const bf_step_state *step = &profile->machine->step;
    bf_proven *proven = &notes_of(profile)->proven;
    bool had_note = profile->has_note;
    if (had_note && profile->is_new_load && step->slice_index == step->plan.slices) {
        bf_proven_add(proven, profile->note.load);
        profile->may_doubt = profile->history->updates == 0;
    }
    /* A device that died is as good as a kill, and may show it only after the slices. */
    profile->has_note = profile->is_new_load && step->fault.status == BF_DEVICE_LOST &&
                        !step->fault.blame.is_another_ranks;
    if (profile->has_note) bf_proven_doubt(proven, profile->note.load);
    bool has_news = profile->is_unsaved
                        ? bf_system_seconds() - profile->failed_at >= RETRY_SECONDS
                        : hash_job(&profile->job->search) != notes_of(profile)->saved_hash;
    if (had_note || profile->has_note || has_news) save(profile);
}

bf_status bf_profile_open(const char *path, bf_machine *machine, const bf_history *history,
                          const bf_log *log, bf_profile **opened, bf_error *error) {
    bf_profile *profile = malloc(sizeof *profile);
    if (!profile) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for the profile");
    memset(profile, 0, offsetof(bf_profile, jobs));
    if (bf_store_open(&profile->store, path, log, error) != BF_OK) {
        free(profile);
        return BF_INVALID_ARGUMENT;
    }
    profile->machine = machine;
    profile->history = history;
    profile->pid = bf_system_process();
    profile->note.is_note = true;
    profile->note.lock = profile->store.own_lock;
    *opened = profile;
    return BF_OK;
}

void bf_profile_close(bf_profile *profile) {
    if (!profile) return;
    if (profile->is_unsaved) save(profile);
    bf_store_close(&profile->store);
    free(profile);
}
