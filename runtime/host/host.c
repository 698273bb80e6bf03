#include "host.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "diagnosis/diagnosis.h"
#include "record/messages.h"
#include "settings.h"
#include "system/system.h"

static void observe(void *observer, bf_event event, const bf_step_state *step) {
    bf_host *host = observer;
    if (host->records.journal) bf_journal_note_event(host->records.journal, event, host->detail);
    bf_messages_observe(&host->log, event, step, host->detail);
    /* The step goes on without that remedy, and may yet fail for another reason. */
    if (event == BF_EVENT_FAULT && step->fault.failed_remedies.bits != 0) host->detail = NULL;
}

static bf_status set_up(bf_host *host, const bf_config *config, bf_error *error) {
    host->machine.options = &host->options;
    host->machine.observe = observe;
    host->machine.observer = host;
    host->machine.stop.has_other_ranks = host->ranks.count > 1;
    host->clock = bf_clock_make();
    host->records = bf_records_make(&host->machine, &host->history, &host->log);
    for (const bf_remedy *const *remedy = config->remedies; remedy && *remedy; remedy++)
        if (bf_offers_add(&host->machine.offers, *remedy, error) != BF_OK)
            return BF_INVALID_ARGUMENT;
    bf_status status = bf_settings_load(config, &host->options, &host->log, &host->watch.source,
                                        &host->policy, error);
    host->watch.loaded_hash = host->watch.seen_hash = host->watch.source.hash;
    host->watch.looked_at = host->clock.made_at;
    if (status == BF_OK)
        status = bf_settings_allow_remedies(&host->options, &host->machine.offers, error);
    bf_policy_advise(host->policy, &host->machine, &host->clock);
    return status == BF_OK ? bf_records_open(&host->records, NULL, error) : status;
}

bf_status bf_host_create(const char *name, const bf_config *config, bf_host **created,
                         bf_error *error) {
    bf_host *host = *created = malloc(sizeof *host);
    if (!host) return BF_FAIL(error, BF_OUT_OF_MEMORY, "no host memory for a tuner");
    memset(host, 0, offsetof(bf_host, machine.jobs.records));
    if (config->ranks) host->ranks = *config->ranks;
    host->log = (bf_log){&host->options, config->log, config->log_user, &host->ranks, name};
    bf_status status = set_up(host, config, error);
    if (status == BF_OK) return BF_OK;
    *created = NULL;
    bf_host_destroy(host);
    return status;
}

void bf_host_destroy(bf_host *host) {
    if (!host) return;
    bf_records_close(&host->records);
    bf_policy_destroy(host->policy);
    free(host);
}

bf_status bf_host_apply_options(bf_host *host, const bf_options *previous, bf_error *error) {
    bf_remedy_set allowed = host->machine.offers.allowed;
    bf_status status = bf_settings_allow_remedies(&host->options, &host->machine.offers, error);
    if (status == BF_OK) status = bf_records_open(&host->records, previous, error);
    if (status == BF_OK) return BF_OK;
    host->options = *previous;
    host->machine.offers.allowed = allowed;
    return status;
}

bf_status bf_host_set_option(bf_host *host, const char *name, const char *value, bf_error *error) {
    bf_options previous = host->options;
    bf_status status = bf_settings_change(&host->options, name, value, error);
    if (status == BF_OK) status = bf_host_apply_options(host, &previous, error);
    if (status == BF_OK) bf_settings_warn(&host->log, &previous, &host->watch.source, host->policy);
    return status;
}

void bf_host_forget_sizes(bf_host *host) {
    bf_jobs_forget_sizes(&host->machine.jobs);
    host->records.is_identified = false;
}

bf_action bf_host_begin(bf_host *host, bf_request *request) {
    host->detail = NULL;
    bf_records_begin_step(&host->records, request->name);
    if (host->policy) bf_clock_begin_step(&host->clock);
    request->surveys = bf_diagnosis_begin_step(&host->history, request);
    return bf_machine_begin(&host->machine, request);
}

static void end_step(bf_host *host) {
    bf_diagnosis_end_step(&host->history, &host->machine.step);
    bf_records_end_step(&host->records, host->detail);
}

static void read_clock(bf_host *host, bf_outcome *outcome) {
    double now = bf_system_seconds();
    if (host->machine.action == BF_PREPARE && host->machine.step.first == 0) host->timed_from = now;
    outcome->microseconds = (int64_t)((now - host->timed_from) * 1e6);
}

/* The records are complete before the give-up callback, which may never return. */
bf_action bf_host_report(bf_host *host, bf_outcome *outcome) {
    bf_machine *machine = &host->machine;
    bf_action done = machine->action;
    if (machine->step.is_timed) read_clock(host, outcome);
    if (done == BF_SURVEY || done == BF_RECLAIM)
        bf_reading_complete(&host->heap_pace, &host->history, &outcome->reading, done == BF_SURVEY);
    if (bf_diagnosis_see(&host->history, &machine->step, done, outcome))
        observe(host, BF_EVENT_LEAKING, &machine->step);
    if (host->records.journal) bf_journal_note_outcome(host->records.journal, outcome);
    bf_action action = bf_machine_report(machine, outcome);
    if (done != BF_GIVE_UP && (action == BF_FINISH || action == BF_GIVE_UP)) end_step(host);
    bf_records_before(&host->records, action);
    return action;
}

void bf_host_state_cause(bf_host *host, const char *cause) {
    snprintf(host->verdict_cause, sizeof host->verdict_cause, "%s", cause);
    host->machine.step.verdict_cause = host->verdict_cause;
}

void bf_host_abandon(bf_host *host) {
    bf_action action = host->machine.action;
    if (action == BF_FINISH || action == BF_GIVE_UP) return;
    bf_machine_abandon(&host->machine);
    end_step(host);
}

/* Callers know of their own errors. A lost batch or a damaged model is logged whatever they do. */
void bf_host_report_failure(const bf_host *host, char *message, size_t bytes) {
    const bf_step_state *step = &host->machine.step;
    char whole[BF_EXPLANATION_BYTES];
    bf_messages_explain(&host->log, step, host->detail, whole, sizeof whole);
    bf_messages_explain(&host->log, step, host->detail, message, bytes);
    bool is_grave = step->exhausted || host->detail || step->status == BF_TORN_UPDATE ||
                    step->status == BF_DEVICE_LOST;
    bf_log_write(&host->log, is_grave ? BF_LOG_WARNING : BF_LOG_DEBUG, "%s", whole);
}
