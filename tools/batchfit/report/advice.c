#include "advice.h"

#include "core/causes.h"

/* The steps for which a remedy must have stayed, before its shortage counts as a lasting one. */
enum { LASTING_STEPS = 100 };

/* Slicing cannot cure these, and a remedy may. */
static bool calls_for_remedy(bf_cause cause) {
    return cause == BF_CAUSE_SAMPLE_TOO_LARGE || cause == BF_CAUSE_OPTIMIZER_STATE ||
           cause == BF_CAUSE_MODEL_TOO_LARGE || cause == BF_CAUSE_OUTLIER_INPUT;
}

static const char *word_on_remedies(const json_t *line, const run_record *run) {
    if (field_equals(line, "move", "retry"))
        return field_levels(line, "next_remedies").count > 0
                   ? "remedies took care of it; to spare the time that they take, "
                   : "";
    if (run->remedies == REMEDIES_RESTRICTED) return "set remedies=all, or ";
    if (run->remedies == REMEDIES_NOT_OFFERED)
        return "let the program offer a remedy, such as recomputing activations, or ";
    return "";
}

phrase advise_on_fault(const json_t *line, const run_record *run) {
    for (bf_cause cause = 0; cause < BF_CAUSE_COUNT; cause++)
        if (field_equals(line, "cause", bf_cause_name(cause)))
            return phrase_of("%s%s", calls_for_remedy(cause) ? word_on_remedies(line, run) : "",
                             bf_cause_advice(cause, run->in_pytorch));
    return phrase_of("%s", "");
}

phrase advise_on_exactness(const tally *counts) {
    return phrase_of(
        "%s", counts->inexact_steps > 0
                  ? "use a smaller batch or more memory, or set exact=require to wait instead"
                  : "");
}

phrase advise_on_remedy(const remedy_row *row) {
    if (row->failures > 0)
        return phrase_of("give it what it lacked, or leave it out of the option remedies");
    const remedy_period *latest = remedy_period_at(row, row->period_count - 1);
    bool lasts = latest && !latest->is_withdrawn &&
                 latest->last_index - latest->first_index + 1 >= LASTING_STEPS;
    return phrase_of("%s", lasts ? "the shortage lasts, so only more memory or a smaller model "
                                   "will spare the time that this takes"
                                 : "");
}
