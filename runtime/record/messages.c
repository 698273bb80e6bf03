#include "messages.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "diagnosis/findings.h"

static void begin(char *message, const bf_step_state *step) {
    message[0] = '\0';
    if (strcmp(step->job->name, "train") != 0) bf_message_append(message, "%s ", step->job->name);
    bf_message_append(message, "step %" PRId64 ": ", step->index);
}

static void append_fault(char *message, const bf_fault *fault) {
    bf_message_append(message, "%s",
                      fault->suspect ? "suspected memory fault" : bf_status_text(fault->status));
    if (fault->in_update)
        bf_message_append(message, " in the update");
    else
        bf_message_append(message, " at slice %" PRId64, fault->slice);
    if (fault->in_check) bf_message_append(message, ", in the check");
    if (fault->blame.is_another_ranks) bf_message_append(message, " on rank %d", fault->blame.rank);
}

static void append_plan(char *message, const bf_plan *plan) {
    bool is_even = plan->slices * plan->slice == plan->samples;
    bf_message_append(message, "%" PRId64 " x %s%" PRId64, plan->slices, is_even ? "" : "up to ",
                      plan->slice);
}

static void append_remedies(char *message, const bf_step_state *step, const char *before,
                            bf_remedy_set remedies) {
    const bf_offers *offers = step->batch.offers;
    for (int i = 0; i < offers->names.count; i++) {
        if (remedies.levels[i] == 0) continue;
        bf_message_append(message, "%s%s", before, offers->names.items[i]);
        if (step->request.levels.levels[i] > 1)
            bf_message_append(message, " on %d of %d %s", remedies.levels[i],
                              step->request.levels.levels[i], offers->items[i].unit);
        before = ", ";
    }
}

static void append_names(char *message, const bf_step_state *step, bf_remedy_set remedies) {
    char names[BF_MESSAGE_BYTES];
    bf_message_append(message, "%s",
                      bf_remedies_list(&step->batch.offers->names, remedies, ", ", names));
}

static void append_cause(char *message, const bf_step_state *step) {
    char words[BF_MESSAGE_BYTES];
    bf_findings_describe(step, words);
    bf_message_append(message, "%s", words);
}

static void append_likely_cause(char *message, const bf_step_state *step) {
    bf_message_append(message,
                      step->diagnosis.cause == BF_CAUSE_UNKNOWN ? "; cause " : "; likely cause: ");
    append_cause(message, step);
}

static void append_advice(char *message, const bf_log *log, const bf_step_state *step) {
    bf_message_append(message, "; %s",
                      bf_cause_advice(step->diagnosis.cause, strcmp(log->host, "pytorch") == 0));
}

static void log_failed_remedy(const bf_log *log, const bf_step_state *step, const char *detail) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_message_append(message, "going on without ");
    append_names(message, step, step->fault.failed_remedies);
    bf_message_append(message, ", which failed%s%s", detail ? ": " : "", detail ? detail : "");
    bf_log_write(log, step->ladder.waits == 0 ? BF_LOG_WARNING : BF_LOG_DEBUG, "%s", message);
}

const char *bf_messages_verdict_cause(const bf_step_state *step) {
    static const char *const stand_ins[] = {
        [BF_SLICING_UNCHECKED] = "nobody has said whether samples meet",
        [BF_SLICING_UNKNOWN] = "the check does not fit",
        [BF_SLICING_EXACT] = "samples never meet",
        [BF_SLICING_EXACT_WITH_BATCH] = "samples meet, and what makes up for that does not fit",
        [BF_SLICING_INEXACT] = "samples meet",
        [BF_SLICING_IMPOSSIBLE] = "the batch cannot be cut"};
    bf_slicing slicing = step->verdict.slicing;
    bool has_own = step->verdict_cause && step->verdict_cause[0] &&
                   (slicing == BF_SLICING_INEXACT || slicing == BF_SLICING_IMPOSSIBLE);
    return has_own ? step->verdict_cause : stand_ins[slicing];
}

static void append_verdict(char *message, const bf_step_state *step) {
    bf_message_append(message, "%s (%.160s)",
                      step->verdict.slicing == BF_SLICING_IMPOSSIBLE ? "the program fails on slices"
                      : bf_step_slice_exactness(step) == BF_INEXACT
                          ? "slices change the result"
                          : "slices may change the result",
                      bf_messages_verdict_cause(step));
}

static void log_fault(const bf_log *log, const bf_step_state *step) {
    bf_plan next = bf_search_allowed(&step->job->search, &step->batch, step->move.slice);
    bool retries = step->move.kind == BF_MOVE_TRY;
    bool goes_back = retries && step->fault.was_probe;
    /* Each wait is followed by the whole ladder again, which needs telling only once. */
    bool is_repeat = retries && step->ladder.waits > 0;
    bf_log_level level = goes_back || is_repeat ? BF_LOG_DEBUG : BF_LOG_INFO;
    if (!bf_log_shows(log, level) || (!retries && step->move.kind != BF_MOVE_WAIT)) return;

    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    append_fault(message, &step->fault);
    if (retries) {
        bf_message_append(message, goes_back ? " (a probe); back to " : "; retrying ");
        if (!goes_back && step->first > 0)
            bf_message_append(message, "the last %" PRId64 " samples ", next.samples);
        if (!goes_back && next.slice > step->fault.slice && next.slices == 1 && !step->advised)
            bf_message_append(message, "without earlier slices' gradients, ");
        if (!goes_back) bf_message_append(message, "as ");
        append_plan(message, &next);
        append_remedies(message, step, " with ", step->move.remedies);
        bf_message_append(message, " (batch stays %" PRId64 ")", step->request.samples);
    } else {
        bf_message_append(message, "; waiting %.3g s for memory (%.0f of at most %g s so far)",
                          step->wait_seconds, step->waited_seconds, log->options->max_wait_seconds);
    }
    if (step->advised) bf_message_append(message, ", as the policy asks");
    if (step->is_kept_whole && step->faults == 1 && !step->fault.in_update) {
        bf_message_append(message, "; the batch is kept whole, as ");
        append_verdict(message, step);
    }
    /* That a slice is too large, the line says already. */
    bool is_first_word = step->faults == 1 || (!retries && step->ladder.waits == 1);
    if (is_first_word && !step->fault.blame.is_another_ranks &&
        step->diagnosis.cause != BF_CAUSE_LARGE_SLICE &&
        step->diagnosis.cause != BF_CAUSE_WHOLE_BATCH)
        append_likely_cause(message, step);
    bf_log_write(log, level, "%s", message);
}

static void log_resize(const bf_log *log, const bf_step_state *step, bool grew) {
    bf_log_level level = grew ? BF_LOG_INFO : BF_LOG_DEBUG;
    if (!bf_log_shows(log, level)) return;
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_message_append(message, grew ? "slices grow to " : "ran as ");
    append_plan(message, &step->plan);
    bf_log_write(log, level, "%s", message);
}

static void log_remedies(const bf_log *log, const bf_step_state *step) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_message_append(message, "ran as ");
    append_plan(message, &step->plan);
    append_remedies(message, step, " with ", step->batch.remedies);
    bf_remedy_set dropped = step->job->last_remedies;
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        if (step->batch.remedies.levels[i] > 0) dropped.levels[i] = 0;
    if (dropped.bits != 0) {
        bf_message_append(message, ", and no longer needs ");
        append_names(message, step, dropped);
    }
    bf_log_write(log, BF_LOG_INFO, "%s", message);
}

static void log_verdict(const bf_log *log, const bf_step_state *step) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bool is_exact = bf_step_slice_exactness(step) == BF_EXACT;
    if (is_exact)
        bf_message_append(message, "slices are exact");
    else
        append_verdict(message, step);
    bf_message_append(message,
                      step->is_kept_whole ? "; the batch is kept whole, as " : "; going on as ");
    append_plan(message, &step->plan);
    append_remedies(message, step, " with ", step->batch.remedies);
    bf_log_write(log, is_exact ? BF_LOG_DEBUG : BF_LOG_INFO, "%s", message);
}

static void log_doubt(const bf_log *log, const bf_step_state *step) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_log_write(log, BF_LOG_DEBUG, "%ssamples %" PRId64 " to %" PRId64 " call for another check",
                 message, step->first, step->first + step->count - 1);
}

/* The PyTorch host warns by itself, once for each cause. */
static void log_inexact(const bf_log *log, const bf_step_state *step) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    append_plan(message, &step->plan);
    bf_message_append(message, " is not exact, as ");
    append_verdict(message, step);
    bool warns = !step->job->has_been_inexact && strcmp(log->host, "pytorch") != 0;
    if (warns) bf_message_append(message, "; set exact=require to rule that out");
    bf_log_write(log, warns ? BF_LOG_WARNING : BF_LOG_INFO, "%s", message);
}

static void log_exact(const bf_log *log, const bf_step_state *step) {
    if (bf_step_exactness(step) != BF_EXACT) return;
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_message_append(message, "exact again, as ");
    append_plan(message, &step->plan);
    append_remedies(message, step, " with ", step->batch.remedies);
    bf_log_write(log, BF_LOG_INFO, "%s", message);
}

static void log_strain(const bf_log *log, const bf_step_state *step) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_log_write(log, BF_LOG_INFO,
                 "%sslice %" PRId64 " fits only because the allocator keeps flushing its cache, "
                 "which is slow; the next step takes smaller slices",
                 message, step->plan.slice);
}

static void log_leak(const bf_log *log, const bf_step_state *step) {
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    append_cause(message, step);
    append_advice(message, log, step);
    bf_log_write(log, BF_LOG_WARNING, "%s", message);
}

void bf_messages_observe(const bf_log *log, bf_event event, const bf_step_state *step,
                         const char *detail) {
    switch (event) {
    case BF_EVENT_FAULT:
        if (step->fault.failed_remedies.bits != 0)
            log_failed_remedy(log, step, detail);
        else
            log_fault(log, step);
        break;
    case BF_EVENT_VERDICT: log_verdict(log, step); break;
    case BF_EVENT_DOUBTED: log_doubt(log, step); break;
    case BF_EVENT_INEXACT: log_inexact(log, step); break;
    case BF_EVENT_EXACT: log_exact(log, step); break;
    case BF_EVENT_REMEDIES: log_remedies(log, step); break;
    case BF_EVENT_STRAINED: log_strain(log, step); break;
    case BF_EVENT_LEAKING: log_leak(log, step); break;
    case BF_EVENT_GREW:
    case BF_EVENT_RESIZED: log_resize(log, step, event == BF_EVENT_GREW); break;
    }
}

static void append_tried(char *message, const bf_step_state *step) {
    bf_remedy_set failed = BF_NO_REMEDIES;
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        failed.levels[i] = step->ladder.tried.levels[i] > 0 && step->batch.available.levels[i] == 0;
    if (step->ladder.tried.bits == 0) return;
    bf_message_append(message, "; remedies tried: ");
    append_names(message, step, step->ladder.tried);
    if (failed.bits == 0) return;
    bf_message_append(message, " (");
    append_names(message, step, failed);
    bf_message_append(message, " failed)");
}

static void append_holdings(char *message, const bf_step_state *step) {
    const bf_holdings *holdings = &step->diagnosis.holdings;
    const char *const names[] = {"weights", "gradients", "optimizer state"};
    const int64_t bytes[] = {holdings->weight_bytes, holdings->gradient_bytes,
                             holdings->optimizer_bytes};
    bool has_any = false;
    for (size_t i = 0; i < BF_COUNT(names); i++) {
        if (bytes[i] <= 0) continue;
        bf_message_append(message, "%s%s %s", has_any ? ", " : "; memory: ", names[i],
                          bf_text_from_bytes(bytes[i]).text);
        has_any = true;
    }
    if (has_any && !step->fault.in_update)
        bf_message_append(message, holdings->fit ? ", and activations took the rest"
                                                 : ", which leaves no room for activations");
}

static void append_why_whole(char *message, const bf_log *log, const bf_step_state *step) {
    if (!step->is_kept_whole || step->fault.in_update) return;
    bf_message_append(message, "; it was not cut, as ");
    append_verdict(message, step);
    if (step->verdict.slicing != BF_SLICING_IMPOSSIBLE && log->options->exact == BF_EXACT_REQUIRE)
        bf_message_append(message, " and exact=require forbids that");
}

static void append_lost_batch(char *message, const bf_step_state *step) {
    bf_message_append(message, "%s a batch of %" PRId64,
                      step->status == BF_SKIPPED ? "skipped" : "gave up on", step->request.samples);
    if (step->request.size > 0)
        bf_message_append(message, " (size %" PRId64 ")", step->request.size);
}

static void append_reason(char *message, const bf_step_state *step) {
    if (step->reason && step->reason[0]) bf_message_append(message, " (%s)", step->reason);
}

static void explain_stop(char *message, const bf_step_state *step) {
    if (step->blame.is_another_ranks) {
        bf_message_append(message, "stopped, as the policy of rank %d asks", step->blame.rank);
    } else {
        bf_message_append(message, "stopped, as the policy asks");
        append_reason(message, step);
    }
    if (!step->blame.is_another_ranks && !step->is_declined) {
        bf_message_append(message, ", after ");
        append_fault(message, &step->fault);
    }
    bf_message_append(message, "; state is that of the last committed step");
}

static void explain_declining(char *message, const bf_log *log, const bf_step_state *step) {
    append_lost_batch(message, step);
    bf_message_append(message, " without running it, as the policy declines it");
    append_reason(message, step);
    if (step->status == BF_GAVE_UP && !bf_step_may_skip(step, log->options))
        bf_message_append(message, ", and max_skips=%" PRId64 " allows no more skips in a row",
                          log->options->max_skips);
}

static void explain_exhaustion(char *message, const bf_log *log, const bf_step_state *step) {
    append_lost_batch(message, step);
    bf_message_append(message,
                      " after %" PRId64 " attempts down to slice %" PRId64 " and %g s of waiting",
                      step->attempts, step->smallest_failed, step->waited_seconds);
    if (step->ladder.is_alone && !step->advised)
        bf_message_append(message, ", as nobody else holds memory");
    if (step->status == BF_GAVE_UP && step->job->skips_in_a_row > 0)
        bf_message_append(message, ", with %" PRId64 " batches skipped before it",
                          step->job->skips_in_a_row);
    append_why_whole(message, log, step);
    append_tried(message, step);
    bf_message_append(message, "; last: ");
    append_fault(message, &step->fault);
    if (!step->fault.in_update)
        bf_message_append(message, ", samples %" PRId64 " to %" PRId64, step->fault.first,
                          step->fault.first + step->fault.count - 1);
    if (step->reading.free_bytes != BF_UNKNOWN)
        bf_message_append(message, ", %s free", bf_text_from_bytes(step->reading.free_bytes).text);
    bool has_reason = step->reason && step->reason[0];
    if (has_reason || (step->advised && !step->ladder.at_bottom))
        bf_message_append(message, "; the policy chose this");
    append_reason(message, step);
}

static void diagnose_exhaustion(char *message, const bf_log *log, const bf_step_state *step) {
    append_holdings(message, step);
    append_likely_cause(message, step);
    if (step->diagnosis.cause != BF_CAUSE_LARGE_SLICE) append_advice(message, log, step);
}

static void explain_failure(char *message, const bf_step_state *step, const char *detail) {
    const bf_fault *fault = &step->fault;
    if (step->blame.is_another_ranks)
        bf_message_append(message, "rank %d ended with '%s'%s%s", step->blame.rank,
                          bf_status_text(fault->in_update ? fault->status : step->status),
                          detail ? ": " : "", detail ? detail : "");
    else if (detail)
        bf_message_append(message, "%s", detail);
    else if (step->status == BF_INTERRUPTED)
        bf_message_append(message, "interrupted");
    else if (fault->in_update)
        bf_message_append(message, "the update returned '%s'", bf_status_text(fault->status));
    else
        bf_message_append(message, "samples %" PRId64 " to %" PRId64 ": %s", fault->first,
                          fault->first + fault->count - 1, bf_status_text(fault->status));
    if (step->status == BF_TORN_UPDATE || (fault->in_update && step->status == BF_DEVICE_LOST))
        bf_message_append(message, "; the weights may be half updated");
    if (fault->status == BF_DEVICE_LOST)
        bf_message_append(message, "; restart the process from a checkpoint");
    else if (step->status == BF_TORN_UPDATE)
        bf_message_append(message, ", so reload a checkpoint");
    else
        bf_message_append(message, "; rolled back");
    if (step->follows_retries && !step->blame.is_another_ranks)
        bf_message_append(message, ", and gave up at attempt %" PRId64, step->attempts);
    if (step->status == BF_TORN_UPDATE && step->diagnosis.cause != BF_CAUSE_UNKNOWN)
        append_likely_cause(message, step);
}

/* Leaves out clauses from the end, until at most `length` bytes are left. */
static void drop_clauses(char *account, size_t length) {
    char *clause;
    while (strlen(account) > length && (clause = strrchr(account, ';'))) *clause = '\0';
}

/* The conclusion is what the reader acts on, so it is the account that makes room. */
void bf_messages_explain(const bf_log *log, const bf_step_state *step, const char *detail,
                         char *message, size_t bytes) {
    char account[BF_MESSAGE_BYTES];
    char conclusion[BF_MESSAGE_BYTES] = "";
    bool is_exhausted = step->exhausted && !step->blame.is_another_ranks;
    begin(account, step);
    if (step->exhausted && step->status == BF_STOPPED) {
        explain_stop(account, step);
    } else if (is_exhausted && step->is_declined) {
        explain_declining(account, log, step);
    } else if (is_exhausted) {
        explain_exhaustion(account, log, step);
        diagnose_exhaustion(conclusion, log, step);
    } else {
        explain_failure(account, step, detail);
    }
    if (step->first > 0)
        bf_message_append(conclusion, "; the first %" PRId64 " samples stay done", step->first);
    if (is_exhausted) drop_clauses(account, bytes - 1 - strlen(conclusion));
    snprintf(message, bytes, "%s", account);
    snprintf(message + strlen(message), bytes - strlen(message), "%s", conclusion);
    bf_text_make_printable(message);
}
