#include "host.h"

#include "diagnosis/diagnosis.h"
#include "record/messages.h"
#include "system/system.h"

/* Asking malloc walks its free lists. Where that is slow, or nothing has risen for a long while, it
 * gets one part in this of the time. */
enum { HEAP_SHARE = 200 };
static const double SLOW_HEAP_SECONDS = 0.002;

static bf_heap read_heap(bf_tuner *tuner, bool is_survey) {
    double began_at = bf_system_seconds();
    const bf_history *history = &tuner->machine.history;
    bool may_skip = is_survey && (tuner->heap_reading_seconds > SLOW_HEAP_SECONDS ||
                                  bf_trend_is_calm(&history->trend, history->steps_begun));
    if (may_skip && began_at < tuner->heap_read_at + tuner->heap_reading_seconds * HEAP_SHARE)
        return (bf_heap){BF_UNKNOWN, 0};
    double work_began_at = bf_system_work_seconds();
    bf_heap heap = bf_system_read_heap();
    tuner->heap_reading_seconds = bf_system_work_seconds() - work_began_at;
    tuner->heap_read_at = began_at;
    return heap;
}

static void complete(bf_tuner *tuner, bf_reading *reading, bool is_survey) {
    if (reading->free_bytes != BF_UNKNOWN) {
        if (reading->total_bytes != BF_UNKNOWN && reading->held_bytes != BF_UNKNOWN)
            reading->other_bytes =
                bf_max(reading->total_bytes - reading->free_bytes - reading->held_bytes, 0);
        return;
    }
    bf_heap heap = {reading->held_bytes, 0};
    if (heap.held_bytes == BF_UNKNOWN) heap = read_heap(tuner, is_survey);
    reading->held_bytes = heap.held_bytes;
    if (is_survey && !bf_diagnosis_wants_room(&tuner->machine.history)) return;
    bf_system_read_room("", reading);
    if (reading->free_bytes != BF_UNKNOWN)
        reading->free_bytes = bf_min(reading->free_bytes + heap.spare_bytes, reading->total_bytes);
}

static void identify(bf_tuner *tuner) {
    bf_identity identity = tuner->stated;
    if (identity.capacity == 0) {
        const bf_backend *backend = &tuner->registry.backend;
        identity = (bf_identity){bf_registry_hash_model(&tuner->registry), BF_UNKNOWN};
        int64_t free_bytes;
        backend->measure(backend->context, &free_bytes, &identity.capacity);
    }
    bf_reading host = BF_NO_READING;
    if (identity.capacity == BF_UNKNOWN) bf_system_read_room("", &host);
    identity.capacity = bf_max(bf_max(identity.capacity, host.total_bytes), 0);
    bf_profile_identify(tuner->profile, identity);
    tuner->is_identified = true;
}

bf_action bf_host_begin(bf_tuner *tuner, const bf_request *request) {
    tuner->detail = NULL;
    if (tuner->profile || tuner->journal) {
        if (tuner->profile && !tuner->is_identified) identify(tuner);
        bf_job_record *job = bf_jobs_use(&tuner->machine.jobs, request->name);
        if (tuner->profile) bf_profile_recall(tuner->profile, job, tuner->journal);
        if (tuner->journal) bf_journal_begin_step(tuner->journal, job);
    }
    if (tuner->policy) bf_policy_begin_step(tuner->policy);
    return bf_machine_begin(&tuner->machine, request);
}

/* The records are complete before the give-up callback, which may never return. */
static bf_action report_and_record(bf_tuner *tuner, const bf_outcome *outcome) {
    const bf_step_state *step = &tuner->machine.step;
    bool had_ended = tuner->machine.action == BF_GIVE_UP;
    if (tuner->journal) bf_journal_note_outcome(tuner->journal, outcome);
    bf_action action = bf_machine_report(&tuner->machine, outcome);
    bool ends = !had_ended && (action == BF_FINISH || action == BF_GIVE_UP);
    if (tuner->journal && ends) bf_journal_end_step(tuner->journal, tuner->detail);
    if (!tuner->profile) return action;
    if (action == BF_RUN_SLICE && step->slice_index == 0) bf_profile_write_ahead(tuner->profile);
    if (ends || action == BF_UPDATE || action == BF_WAIT || action == BF_AGREE)
        bf_profile_settle(tuner->profile);
    return action;
}

bf_action bf_host_report(bf_tuner *tuner, bf_outcome *outcome) {
    bf_action done = tuner->machine.action;
    if (done == BF_SURVEY || done == BF_RECLAIM)
        complete(tuner, &outcome->reading, done == BF_SURVEY);
    if (tuner->profile || tuner->journal) return report_and_record(tuner, outcome);
    return bf_machine_report(&tuner->machine, outcome);
}

void bf_host_abandon(bf_tuner *tuner) {
    bf_action action = tuner->machine.action;
    if (action == BF_FINISH || action == BF_GIVE_UP) return;
    bf_machine_abandon(&tuner->machine);
    if (tuner->journal) bf_journal_end_step(tuner->journal, tuner->detail);
    if (tuner->profile) bf_profile_settle(tuner->profile);
}

/* Callers know of their own errors. A lost batch or a damaged model is logged whatever they do. */
void bf_host_report_failure(const bf_tuner *tuner, char message[BF_MESSAGE_BYTES]) {
    const bf_step_state *step = &tuner->machine.step;
    bf_messages_explain(&tuner->log, step, tuner->detail, message);
    bool is_grave = step->exhausted || tuner->detail || step->status == BF_TORN_UPDATE ||
                    step->status == BF_DEVICE_LOST;
    bf_log_write(&tuner->log, is_grave ? BF_LOG_WARNING : BF_LOG_DEBUG, "%s", message);
}

void bf_host_observe(void *observer, bf_event event, const bf_step_state *step) {
    bf_tuner *tuner = observer;
    if (tuner->journal) bf_journal_note_event(tuner->journal, event);
    bf_messages_observe(&tuner->log, event, step);
}
