/* Asking an adviser, and what becomes of answers that cannot be followed or that end the run.
 *
 * The life of a stop. Any hook's answer makes it due. It stays due until a step ends as BF_STOPPED,
 * which is the running step if that has not committed, and else the next. Ranks must all stop at
 * the same place, so a step that one of several ranks runs alone leaves the stop to the next that
 * they vote on. A host that could not resume within an evaluation has those leave it too. From then
 * until training commits again, the run has stopped, and evaluations are let through: nothing is at
 * stake any more, and a last one is usual. */
#ifndef BF_CORE_ADVICE_H
#define BF_CORE_ADVICE_H

#include "options.h"
#include "step.h"

enum { BF_REASON_BYTES = 160 };

/* Why an answer is not followed as it was given. */
typedef enum bf_objection {
    BF_OBJECTION_AFTER_COMMIT,
    BF_OBJECTION_MORE_VALUES,
    BF_OBJECTION_NOT_OFFERED,
    BF_OBJECTION_KEPT_WHOLE,
    BF_OBJECTION_BELOW_RULES,
    BF_OBJECTION_ABOVE_RULES,
    BF_OBJECTION_TOO_LARGE,
    BF_OBJECTION_TOO_MANY_SIZES,
    BF_OBJECTION_TOO_MANY_REPEATS,
    BF_OBJECTION_LOCKSTEP,
    BF_OBJECTION_WAIT_IS_SPENT,
    BF_OBJECTION_WAIT_IS_USELESS,
    BF_OBJECTION_SKIPS_ARE_SPENT,
    BF_OBJECTION_ONLY_SUSPECTED,
    BF_OBJECTION_RANK_IS_APART,
    BF_OBJECTION_MUST_FINISH,
    BF_OBJECTION_BATCHES_HAVE_RUN,
    BF_OBJECTION_COUNT
} bf_objection;

/* Each may be NULL. The machine checks every answer. */
typedef struct bf_adviser {
    void *context;
    bf_move (*plan)(void *context, const bf_step_state *step, bf_move suggested);
    bf_move (*on_oom)(void *context, const bf_step_state *step, bf_move suggested);
    bf_move (*on_commit)(void *context, const bf_step_state *step, bf_move committed);
    /* About the latest answer. */
    void (*on_objection)(void *context, const bf_step_state *step, bf_objection objection);
    const char *reason; /* for the latest answer, if that ends a step; it may be empty */
} bf_adviser;

/* All zero at first. It outlasts any one adviser. */
typedef struct bf_stop {
    bool has_other_ranks, finishes_evaluations; /* the host's to set */
    bool is_due, has_stopped;
    char reason[BF_REASON_BYTES];
} bf_stop;

void bf_advice_object(const bf_adviser *adviser, const bf_step_state *step, bf_objection objection);

/* Objects if the rules in force change `slice` by more than balancing does. */
void bf_advice_check_size(const bf_adviser *adviser, const bf_step_state *step, int64_t slice);

/* Whether another batch may be skipped. */
static inline bool bf_step_may_skip(const bf_step_state *step, const bf_options *options) {
    return step->job->skips_in_a_row < options->max_skips;
}

/* Takes an answer of skip, give-up or stop. Gives the move that ends the step, or BF_MOVE_NONE for
 * a stop that this step cannot take. */
bf_move bf_advice_end(const bf_adviser *adviser, bf_stop *stop, bf_step_state *step,
                      const bf_options *options, bf_move_kind answer);

/* Whether the step is an evaluation after the run has stopped. */
static inline bool bf_stop_spares(const bf_stop *stop, const bf_step_state *step) {
    return stop->has_stopped && step->request.evaluates;
}

/* Whether the step leaves a stop to a later one. */
bool bf_stop_must_wait(const bf_stop *stop, const bf_step_state *step);

void bf_stop_make_due(bf_stop *stop, const bf_adviser *adviser);

/* Ends the step with a stop that is due, if it can take one. Tells if so. */
bool bf_stop_take(const bf_stop *stop, bf_step_state *step);

/* Once the step's status is final. */
static inline void bf_stop_end_step(bf_stop *stop, const bf_step_state *step) {
    if (step->status == BF_OK && !step->request.evaluates) stop->has_stopped = false;
    if (step->status != BF_STOPPED || !step->exhausted) return;
    stop->is_due = false;
    stop->has_stopped = true;
}

#endif
