#include "padded.h"

/* Beyond this many, hosts add up 16-bit gradients in a second copy. */
enum { MAX_CHOSEN_SLICES = 16 };

bool bf_padded_pack(const bf_machine *machine, const bf_padded *padded, bf_packing *packing) {
    const bf_step_state *step = &machine->step;
    bool wants_speed = machine->options->optimize == BF_OPTIMIZE_SPEED;
    bf_slice_rules rules = step->rules;
    rules.multiple = padded->multiple;
    bf_plan plan = bf_plan_make(&rules, padded->samples, step->plan.slice);
    if (plan.slices == 1 && !wants_speed) return false;
    rules.max_slice = bf_min(bf_min(rules.max_slice, step->ladder.ceiling), padded->samples - 1);
    if (!padded->may_overfill) rules.max_slice = bf_min(rules.max_slice, plan.slice);
    *packing = (bf_packing){padded->sizes, padded->samples, rules,
                            (double)plan.slice * (double)padded->padded_size,
                            bf_speed_guess(padded->padded_size)};
    /* With no more slices than the plan has, it cannot be slower, whatever the overhead is. */
    int64_t most_slices = bf_max(plan.slices, wants_speed ? MAX_CHOSEN_SLICES : 1);
    bool pays = wants_speed &&
                bf_speed_choose(&step->job->speed, packing, padded->padded_size, most_slices);
    return (pays || plan.slices > 1) && bf_packing_limit(packing, most_slices).slices > 1;
}
