#include "messages.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "log.h"

static const double MIB = 1 << 20;

BF_PRINTF(2) static void append(char *message, const char *format, ...) {
    size_t length = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + length, BF_MESSAGE_BYTES - length, format, arguments);
    va_end(arguments);
}

static void begin(char *message, const bf_step_state *step) {
    message[0] = '\0';
    if (strcmp(step->job->name, "train") != 0) append(message, "%s ", step->job->name);
    append(message, "step %" PRId64 ": ", step->index);
}

static void append_fault(char *message, const bf_fault *fault) {
    append(message, "%s",
           fault->suspect ? "suspected memory fault" : bf_status_text(fault->status));
    if (fault->in_update)
        append(message, " in the update");
    else
        append(message, " at slice %" PRId64, fault->slice);
}

static void append_plan(char *message, const bf_plan *plan) {
    bool is_even = plan->slices * plan->slice == plan->samples;
    append(message, "%" PRId64 " x %s%" PRId64, plan->slices, is_even ? "" : "up to ", plan->slice);
}

static void log_fault(const bf_log *log, const bf_step_state *step) {
    bf_plan next = bf_search_allowed(&step->job->search, &step->batch, step->move.slice);
    bool retries = step->move.kind == BF_MOVE_TRY;
    bool was_probe = retries && step->fault.was_probe;
    /* Each wait is followed by the whole ladder again, which needs telling only once. */
    bool is_repeat = retries && step->ladder.waits > 0;
    bf_log_level level = was_probe || is_repeat ? BF_LOG_DEBUG : BF_LOG_INFO;
    if (!bf_log_shows(log, level) || (!retries && step->move.kind != BF_MOVE_WAIT)) return;

    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    append_fault(message, &step->fault);
    if (retries) {
        append(message, was_probe ? " (a probe); back to " : "; retrying as ");
        append_plan(message, &next);
        append(message, " (batch stays %" PRId64 ")", step->request.samples);
    } else {
        append(message, "; waiting %.3g s for memory (%.0f of at most %g s so far)",
               step->wait_seconds, step->waited_seconds, log->options->max_wait_seconds);
    }
    bf_log_write(log, level, "%s%s", message, step->advised ? ", as the policy asks" : "");
}

static void log_resize(const bf_log *log, const bf_step_state *step, bool grew) {
    bf_log_level level = grew ? BF_LOG_INFO : BF_LOG_DEBUG;
    if (!bf_log_shows(log, level)) return;
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    append(message, grew ? "slices grow to " : "ran as ");
    append_plan(message, &step->plan);
    bf_log_write(log, level, "%s", message);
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
    const bf_rise *rise = &step->job->rise;
    char message[BF_MESSAGE_BYTES];
    begin(message, step);
    bf_log_write(log, BF_LOG_WARNING,
                 "%sthe memory held between steps is rising, from %.1f MiB at step %" PRId64
                 " to %.1f MiB; look for a leak, such as a list of tensors that keeps growing",
                 message, (double)rise->first_bytes / MIB, rise->first_step,
                 (double)rise->last_bytes / MIB);
}

void bf_messages_observe(void *log, bf_event event, const bf_step_state *step) {
    switch (event) {
    case BF_EVENT_FAULT: log_fault(log, step); break;
    case BF_EVENT_STRAINED: log_strain(log, step); break;
    case BF_EVENT_LEAKING: log_leak(log, step); break;
    case BF_EVENT_GREW:
    case BF_EVENT_RESIZED: log_resize(log, step, event == BF_EVENT_GREW); break;
    }
}

static const char *likely_cause(const bf_step_state *step) {
    if (step->advised && !step->ladder.at_bottom) return "the policy chose this";
    if (step->fault.in_update) return "the update needs more memory than is left, at any slice";
    if (step->fault.status == BF_TOO_LARGE) return "even the smallest slice passes a size limit";
    if (step->job->stats.steps == 0)
        return "no step has fit yet, so the model or its smallest slice needs more memory";
    return "earlier steps fit, so look for a leak, another process or an unusually large sample";
}

static void explain_exhaustion(char *message, const bf_step_state *step) {
    append(message, "%s a batch of %" PRId64, step->status == BF_SKIPPED ? "skipped" : "gave up on",
           step->request.samples);
    if (step->request.size > 0) append(message, " (size %" PRId64 ")", step->request.size);
    append(message, " after %" PRId64 " attempts down to slice %" PRId64 " and %g s of waiting",
           step->attempts, step->smallest_failed, step->waited_seconds);
    if (step->status == BF_GAVE_UP && step->job->skips_in_a_row > 0)
        append(message, ", with %" PRId64 " batches skipped before it", step->job->skips_in_a_row);
    append(message, "; last: ");
    append_fault(message, &step->fault);
    if (!step->fault.in_update)
        append(message, ", samples %" PRId64 " to %" PRId64, step->fault.first,
               step->fault.first + step->fault.count - 1);
    if (step->reading.free_bytes != BF_UNKNOWN)
        append(message, ", %.1f MiB free", (double)step->reading.free_bytes / MIB);
    append(message, "; %s", likely_cause(step));
}

static void explain_failure(char *message, const bf_step_state *step, const char *detail) {
    const bf_fault *fault = &step->fault;
    if (detail)
        append(message, "%s", detail);
    else if (step->status == BF_INTERRUPTED)
        append(message, "interrupted");
    else if (fault->in_update)
        append(message, "the update returned '%s'", bf_status_text(fault->status));
    else
        append(message, "samples %" PRId64 " to %" PRId64 ": %s", fault->first,
               fault->first + fault->count - 1, bf_status_text(fault->status));
    if (step->status == BF_TORN_UPDATE || (fault->in_update && step->status == BF_DEVICE_LOST))
        append(message, "; the weights may be half updated");
    if (fault->status == BF_DEVICE_LOST)
        append(message, "; restart the process from a checkpoint");
    else if (step->status == BF_TORN_UPDATE)
        append(message, ", so reload a checkpoint");
    else
        append(message, "; rolled back");
}

void bf_messages_explain(const bf_step_state *step, const char *detail,
                         char message[BF_MESSAGE_BYTES]) {
    begin(message, step);
    if (step->exhausted)
        explain_exhaustion(message, step);
    else
        explain_failure(message, step, detail);
    if (step->first > 0) append(message, "; the first %" PRId64 " samples stay done", step->first);
    bf_text_make_printable(message);
}
