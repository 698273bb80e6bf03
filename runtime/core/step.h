/* One step: what is asked, what the host is told to do and reports, and how far it has come. */
#ifndef BF_CORE_STEP_H
#define BF_CORE_STEP_H

#include "causes.h"
#include "jobs.h"
#include "reading.h"

/* Each comment names the fields of bf_outcome that the host fills in. */
typedef enum bf_action {
    BF_SURVEY,    /* read memory for the diagnosis, now and then before a step: reading */
    BF_MEASURE,   /* read memory: reading */
    BF_PREPARE,   /* save state; in training, also clear gradients: status */
    BF_PROPOSE,   /* in lockstep, join step.proposal with the other ranks': proposal; or as for
                     BF_AGREE, if one of them has voted instead */
    BF_CHECK,     /* find out whether the plan's slices are exact: as for a slice, and verdict */
    BF_RUN_SLICE, /* run step.first and step.count: status, suspect, strained, failed_remedies,
                     redo */
    BF_AGREE,     /* pool step.vote with the other ranks' votes: see votes.h; redo */
    BF_UPDATE,    /* reduce across ranks, if any, and update: the same, but undoable for strained */
    BF_ROLL_BACK, /* return to the last BF_PREPARE; undo the update if step.undo_update: status */
    BF_RECLAIM,   /* free caches as step.reclaim says, then read memory: freed_own_cache,
                     freed_allocator_cache, is_alone, reading */
    BF_WAIT,      /* sleep for step.wait_seconds: status */
    BF_GIVE_UP,   /* run the give-up callback; step.status may also be an error */
    BF_FINISH     /* return step.status */
} bf_action;

/* What cutting the batch does to the result, as far as the host knows. */
typedef enum bf_slicing {
    BF_SLICING_UNCHECKED,        /* nobody has said, and nobody will check */
    BF_SLICING_UNKNOWN,          /* until BF_CHECK */
    BF_SLICING_EXACT,            /* nothing */
    BF_SLICING_EXACT_WITH_BATCH, /* nothing, if a part of the work is done on the whole batch */
    BF_SLICING_INEXACT,          /* samples meet */
    BF_SLICING_IMPOSSIBLE        /* the program fails on a slice */
} bf_slicing;

extern const char *const bf_slicing_names[];

typedef struct bf_verdict {
    bf_slicing slicing;
    int64_t multiple; /* which slices must be of, as well as of the option's; may be 0 */
} bf_verdict;

/* Whose failure it is. */
typedef struct bf_blame {
    bool is_another_ranks;
    int rank;
} bf_blame;

/* One rank's choice of the next attempt, or the join of several: see lockstep.h. */
typedef struct bf_proposal {
    int64_t slices, most_slices;
    bf_remedy_set remedies, available;
    bf_exactness exactness; /* of slices */
    bool is_loose, is_kept_whole, is_checked;
} bf_proposal;

typedef struct bf_outcome {
    bf_status status;
    bool suspect;  /* the failure only suggests a lack of memory */
    bool strained; /* last slice: the attempt passed only because the allocator flushed its cache */
    bool undoable; /* BF_ROLL_BACK can undo this update, whether it failed or not */
    bool freed_own_cache; /* one that the caller registered */
    bool freed_allocator_cache;
    bool redo;      /* the slices must run again: another rank or a doubt has outdated them */
    bool is_outrun; /* another rank has gone on to a new attempt; the step is in lockstep now */
    bool is_alone;  /* nobody else holds memory that this step could wait for */
    bool is_inexact, is_unchecked; /* of a vote: the rank's slices are */
    bool follows_retries;          /* of a vote: the rank's error does */
    bf_remedy_set failed_remedies; /* a mask: the fault was theirs, as when a disk is full */
    bf_blame blame;
    bf_reading reading;
    bf_verdict verdict;
    int64_t samples, size; /* if the check has found other samples in the batch; else 0 */
    bf_proposal proposal;
    int64_t microseconds; /* with step.is_timed, for any action: since the first BF_PREPARE */
} bf_outcome;

typedef struct bf_request {
    const char *name;
    int64_t samples;
    int64_t size;
    int64_t min_slice;    /* what the model needs, on top of the option; may be 0 */
    bool evaluates;       /* finished slices are kept, and there is no update */
    bool only_updates;    /* it applies the gradients of earlier steps, and has no batch */
    bool across_ranks;    /* the ranks agree after their slices, and again after the update */
    bool in_lockstep;     /* and on each attempt, since their slices wait for each other */
    bool surveys;         /* the diagnosis wants a reading first */
    bf_remedy_set levels; /* how many each remedy has in this call; 0 where it cannot help */
    bf_verdict verdict;   /* as it stands */
    bool checks;          /* the host wants BF_CHECK before each attempt in exact slices */
    const int64_t *sizes; /* NULL, or one for each sample until the step ends: see fill.h */
} bf_request;

typedef enum bf_move_kind {
    BF_MOVE_NONE,
    BF_MOVE_TRY,
    BF_MOVE_WAIT,
    BF_MOVE_SKIP,
    BF_MOVE_GIVE_UP,
    BF_MOVE_STOP
} bf_move_kind;

/* What to do next. BF_MOVE_NONE is an adviser's way to take the suggestion. */
typedef struct bf_move {
    bf_move_kind kind;
    int64_t slice;          /* for BF_MOVE_TRY, and for the attempt after a wait */
    bf_remedy_set remedies; /* the same */
} bf_move;

static inline bool bf_moves_match(bf_move left, bf_move right) {
    return left.kind == right.kind && left.slice == right.slice &&
           left.remedies.bits == right.remedies.bits;
}

/* By kind, as journals and policies spell them. */
extern const char *const bf_move_names[];

typedef struct bf_fault {
    bf_status status;
    bool suspect;
    bool in_update;
    bool in_check;
    bool is_drill;        /* the slice ran through, and the fire drill calls that a fault */
    bool had_fit;         /* this plan, at this size, before it failed */
    bool was_probe;       /* and so no surprise */
    int64_t slice;        /* the plan's largest */
    int64_t first, count; /* the slice that failed */
    bf_remedy_set remedies, failed_remedies;
    bf_blame blame;
} bf_fault;

/* How much time a host may spend on freeing memory. Going through all of a program's objects can
 * take tenths of a second. */
typedef enum bf_reclaim {
    BF_RECLAIM_QUICK,   /* after a probe: leave out what is slow */
    BF_RECLAIM_USUAL,   /* all that the failed attempt can have left */
    BF_RECLAIM_THOROUGH /* all that can be freed, before the step pays for a lasting shortage */
} bf_reclaim;

extern const char *const bf_reclaim_names[];

/* What a step needs apart from its activations, as far as the host can tell. 0 is none or unknown.
 */
typedef struct bf_holdings {
    int64_t weight_bytes, gradient_bytes, optimizer_bytes;
    bool fit; /* all of it does */
} bf_holdings;

typedef struct bf_diagnosis {
    bf_cause cause;
    bf_holdings holdings;
    bf_reading reading;
    int64_t bytes;                      /* that the cause has taken away over time, or 0 */
    int64_t bytes_per_step, steps_left; /* of a leak; the second may be BF_UNKNOWN */
} bf_diagnosis;

/* How far one step has come on the recovery ladder. */
typedef struct bf_ladder {
    int64_t ceiling;              /* the largest slice to go back to */
    bf_remedy_set first_remedies; /* and the remedies to go back to */
    bf_remedy_set tried;          /* the highest level of each, over all attempts */
    bf_move fallback;             /* what has fit, while a probe withdraws a remedy */
    bool is_fallback_loose;       /* or tries to be exact again */
    int doubts;                   /* redos, and checks that changed the plan */
    bool passed_heavy_check;      /* in this attempt */
    int advice_taken;
    int repeats;
    int waits;
    int update_retries;
    int drills;
    bool retried_same_size;
    bool retried_whole;
    bool reclaimed_thoroughly;
    bool is_alone;
    bool at_bottom; /* the smallest slices have failed with every remedy since the last wait */
} bf_ladder;

typedef struct bf_step_state {
    bf_request request;
    bf_job_record *job;
    int64_t index; /* the job's steps, from 1 */
    bf_verdict verdict;
    const char *verdict_cause; /* in the host's words, or NULL */
    bool is_loose;             /* slices need not be exact: see exactness.c */
    bool is_kept_whole;        /* for the verdict's sake alone */
    bf_slice_rules rules;
    bf_batch batch; /* with this attempt's remedies; in evaluation, what was left at its start */
    bf_plan plan;
    bool is_filled;      /* its slices are, by request.sizes, and so are not balanced */
    int64_t slice_index; /* within the plan */
    int64_t first, count;
    int64_t slices_done, largest_done; /* since the last rollback; in evaluation, in all */
    int64_t attempts, faults;
    int64_t smallest_failed; /* slice */
    double wait_seconds, waited_seconds;
    bf_reading reading;
    bf_fault fault; /* the latest; its status is BF_OK if there was none */
    bf_diagnosis diagnosis;
    bf_move move;       /* the answer to it, or to a plan that is declined */
    const char *reason; /* the adviser's, for a move that ends the step; or NULL */
    bf_reclaim reclaim;
    int guard; /* whether to save what the update changes; with BF_GUARD_AUTO, if it may fail */
    bf_ladder ladder;
    bf_proposal proposal;
    int64_t most_slices;          /* that every rank in lockstep can run; else 0 */
    bf_exactness ranks_exactness; /* the worst of their slices' */
    bool is_checked;              /* they have all had BF_CHECK in this attempt */
    bf_outcome vote;
    bf_blame blame; /* of the latest agreement */
    bool is_any_rank_inexact, is_any_rank_unchecked;
    bf_status status;
    enum { BF_PHASE_START, BF_PHASE_SLICES, BF_PHASE_UPDATE, BF_PHASE_END } phase;
    int64_t microseconds; /* the latest that the host has reported */
    bool is_timed;
    bool undo_update;
    bool began_as_probe;  /* set only for an adviser */
    bool advised;         /* the adviser chose the latest plan or move */
    bool is_declined;     /* it has ended the step in place of a plan, and not for a fault */
    bool exhausted;       /* `status` is this machine's own skip, give-up or stop */
    bool follows_retries; /* `status` is an error that came after retries, on any rank */
} bf_step_state;

static inline bool bf_step_is_torn(const bf_step_state *step) {
    return step->fault.in_update && !step->undo_update;
}

/* Counting those that are done, if nothing more fails. */
static inline int64_t bf_step_slices(const bf_step_state *step) {
    return step->slices_done + step->plan.slices - step->slice_index;
}

/* What slices would be, under the rules in force. */
static inline bf_exactness bf_step_own_slice_exactness(const bf_step_state *step) {
    bf_slicing slicing = step->verdict.slicing;
    if (slicing == BF_SLICING_EXACT) return BF_EXACT;
    if (slicing == BF_SLICING_UNCHECKED || slicing == BF_SLICING_UNKNOWN) return BF_UNCHECKED;
    return slicing == BF_SLICING_EXACT_WITH_BATCH && !step->is_loose ? BF_EXACT : BF_INEXACT;
}

/* Ranks in lockstep must all run their slices in the same way. */
static inline bf_exactness bf_step_slice_exactness(const bf_step_state *step) {
    bf_exactness own = bf_step_own_slice_exactness(step);
    return own == BF_EXACT && step->most_slices > 0 ? step->ranks_exactness : own;
}

/* Whether slices that have run stay done after a fault. */
static inline bool bf_step_keeps_slices(const bf_step_state *step) {
    return step->request.evaluates && !step->request.in_lockstep;
}

/* Of this rank's running attempt, or of the one that committed. */
static inline bf_exactness bf_step_exactness(const bf_step_state *step) {
    return bf_step_slices(step) <= 1 ? BF_EXACT : bf_step_slice_exactness(step);
}

/* Of the work that a finished step has kept, on all ranks. Unchecked if it has kept none. */
static inline bf_exactness bf_step_kept_exactness(const bf_step_state *step) {
    if (step->slices_done == 0) return BF_UNCHECKED;
    if (step->is_any_rank_inexact) return BF_INEXACT;
    return step->is_any_rank_unchecked ? BF_UNCHECKED : bf_step_exactness(step);
}

static inline int64_t bf_step_smallest_slice(const bf_step_state *step) {
    return bf_plan_make(&step->rules, step->batch.samples, 1).slice;
}

/* Whether this attempt asks for more than has fit, and has something that did to go back to. */
static inline bool bf_step_is_probe(const bf_step_state *step) {
    const bf_search *search = &step->job->search;
    return step->ladder.fallback.kind == BF_MOVE_TRY ||
           (step->attempts == 1 && !bf_search_expects_fit(search, &step->batch, &step->plan) &&
            bf_search_has_fallback(search, &step->batch, &step->plan));
}

static inline bf_move bf_step_attempt(const bf_step_state *step) {
    return (bf_move){BF_MOVE_TRY, step->plan.slice, step->batch.remedies};
}

/* The highest levels that the request, the option and the kind of call allow. */
static inline bf_remedy_set bf_step_offered(const bf_step_state *step) {
    const bf_batch *batch = &step->batch;
    uint64_t helping = bf_batch_helping(batch, false).bits | bf_batch_helping(batch, true).bits;
    return (bf_remedy_set){step->request.levels.bits & batch->offers->allowed.bits & helping};
}

#endif
