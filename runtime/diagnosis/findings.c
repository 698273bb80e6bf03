#include "findings.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/text.h"

static void add_amount(char *words, const char *before, int64_t bytes, const char *after) {
    if (bytes == BF_UNKNOWN) return;
    bf_amount amount = bf_text_from_bytes(bytes);
    bf_message_append(words, "%s%s%s", before, amount.text, after);
}

static void describe_leak(const bf_diagnosis *leak, char *words) {
    add_amount(words, "a leak: the memory held between steps is rising by ", leak->bytes_per_step,
               " a step");
    add_amount(words, ", ", leak->bytes, " so far");
    if (leak->steps_left != BF_UNKNOWN)
        bf_message_append(words, ", which leaves at most %" PRId64 " steps", leak->steps_left);
}

static void describe_others(const bf_diagnosis *found, char *words) {
    add_amount(words, "another process: ", found->reading.other_bytes, "");
    add_amount(words, " of ", found->reading.total_bytes,
               " are in use outside this program's allocator");
    if (found->bytes > 0) add_amount(words, ", ", found->bytes, " more than before");
}

static void describe_optimizer(const bf_diagnosis *found, char *words) {
    if (found->bytes > 0) {
        add_amount(words, "optimizer state: the first update added ", found->bytes, " that stay");
        return;
    }
    bf_message_append(words,
                      "optimizer state: the update needs more memory than is left, at any slice");
    add_amount(words, ", beside the ", found->reading.held_bytes, " held");
}

static void describe_model(const bf_step_state *step, char *words) {
    const bf_reading *reading = &step->diagnosis.reading;
    bf_message_append(words, "the model does not fit at all, not even with a slice of %" PRId64,
                      step->smallest_failed);
    if (step->fault.status == BF_TOO_LARGE) bf_message_append(words, ", which passes a size limit");
    if (step->fault.status == BF_TOO_LARGE || reading->held_bytes <= 0) return;
    add_amount(words, ": it holds ", reading->held_bytes, " before a step");
    if (!reading->of_host) add_amount(words, ", of ", reading->total_bytes, " in all");
}

void bf_findings_describe(const bf_step_state *step, char words[BF_MESSAGE_BYTES]) {
    const bf_diagnosis *found = &step->diagnosis;
    words[0] = '\0';
    switch (found->cause) {
    case BF_CAUSE_LEAK: describe_leak(found, words); break;
    case BF_CAUSE_OTHER_PROCESS: describe_others(found, words); break;
    case BF_CAUSE_OPTIMIZER_STATE: describe_optimizer(found, words); break;
    case BF_CAUSE_MODEL_TOO_LARGE: describe_model(step, words); break;
    case BF_CAUSE_SAMPLE_TOO_LARGE:
        bf_message_append(
            words,
            "a sample is too large: the model fits, but not the activations of a slice of %" PRId64,
            step->smallest_failed);
        break;
    case BF_CAUSE_FRAGMENTATION:
        add_amount(words, "fragmentation: ", found->reading.stranded_bytes, " were free");
        add_amount(words, ", but not ", found->reading.refused_bytes, " in one piece");
        break;
    case BF_CAUSE_OUTLIER_INPUT:
        bf_message_append(words, "an outlier input: its size is %" PRId64 ", and the usual is %.0f",
                          step->request.size, step->job->usual_size);
        break;
    case BF_CAUSE_LOWER_LIMIT:
        add_amount(words, "a lower limit: it fell by ", found->bytes, "");
        add_amount(words, " to ", found->reading.total_bytes, "");
        break;
    case BF_CAUSE_LARGE_SLICE:
        bf_message_append(words, "a slice of %" PRId64 " is more than has ever fit",
                          step->fault.slice);
        break;
    case BF_CAUSE_WHOLE_BATCH:
        bf_message_append(words, "a whole batch of %" PRId64 " is more than has ever fit",
                          step->fault.slice);
        break;
    case BF_CAUSE_DRILL: bf_message_append(words, "the fire drill"); break;
    case BF_CAUSE_UNKNOWN:
    case BF_CAUSE_COUNT: bf_message_append(words, "unknown: the readings do not tell"); break;
    }
}
