#include "lockstep.h"

#include "exactness.h"

static bf_exactness worse(bf_exactness left, bf_exactness right) {
    return left == BF_EXACT || right == BF_INEXACT ? right : left;
}

bf_proposal bf_lockstep_propose(const bf_step_state *step, const bf_options *options) {
    bool is_impossible = step->verdict.slicing == BF_SLICING_IMPOSSIBLE;
    return (bf_proposal){.slices = step->plan.slices,
                         .most_slices = is_impossible ? 1 : bf_exactness_most_slices(step, options),
                         .remedies = step->batch.remedies,
                         .available = step->batch.available,
                         .exactness = bf_step_own_slice_exactness(step),
                         .is_loose = step->is_loose,
                         .is_kept_whole = step->is_kept_whole,
                         .is_checked = step->is_checked};
}

bf_proposal bf_lockstep_join(const bf_proposal *left, const bf_proposal *right) {
    return (bf_proposal){.slices = bf_max(left->slices, right->slices),
                         .most_slices = bf_min(left->most_slices, right->most_slices),
                         .remedies = bf_remedies_joined(left->remedies, right->remedies),
                         .available = bf_remedies_capped(left->available, right->available),
                         .exactness = worse(left->exactness, right->exactness),
                         .is_loose = left->is_loose || right->is_loose,
                         .is_kept_whole = left->is_kept_whole || right->is_kept_whole,
                         .is_checked = left->is_checked && right->is_checked};
}

void bf_lockstep_adopt(bf_step_state *step, const bf_options *options, const bf_proposal *joined) {
    bool keeps_whole = joined->is_kept_whole && !joined->is_loose;
    if (keeps_whole && !step->is_kept_whole) step->verdict.slicing = BF_SLICING_INEXACT;
    step->most_slices = joined->most_slices;
    step->ranks_exactness = joined->exactness;
    step->is_checked = joined->is_checked;
    bf_exactness_set_rules(step, options, joined->is_loose);
    int64_t slices = keeps_whole ? 1 : bf_min(joined->slices, joined->most_slices);
    step->plan = bf_plan_of(&step->rules, step->batch.samples, slices);
    step->batch.available = joined->available;
    step->batch.remedies = bf_remedies_capped(joined->remedies, joined->available);
    step->ladder.tried = bf_remedies_joined(step->ladder.tried, step->batch.remedies);
}
