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
    BF_RUN_SLICE, /* run step.first and step.count: status, suspect, strained */
    BF_AGREE,     /* pool step.vote with the other ranks' votes: see votes.h; redo */
    BF_UPDATE,    /* reduce across ranks, if any, and update: status, suspect, undoable */
    BF_ROLL_BACK, /* return to the last BF_PREPARE; undo the update if step.undo_update: status */
    BF_RECLAIM, /* free caches, then read memory: freed_own_cache, freed_allocator_cache, reading */
    BF_WAIT,    /* sleep for step.wait_seconds: status */
    BF_GIVE_UP, /* run the give-up callback */
    BF_FINISH   /* return step.status */
} bf_action;

/* Whose failure it is. */
typedef struct bf_blame {
    bool is_another_ranks;
    int rank;
} bf_blame;

typedef struct bf_outcome {
    bf_status status;
    bool suspect;  /* the failure only suggests a lack of memory */
    bool strained; /* last slice: the attempt passed only because the allocator flushed its cache */
    bool undoable; /* BF_ROLL_BACK can undo this update, whether it failed or not */
    bool freed_own_cache; /* one that the caller registered */
    bool freed_allocator_cache;
    bool redo; /* another rank has changed what this one's slices were computed from */
    bf_blame blame;
    bf_reading reading;
} bf_outcome;

typedef struct bf_request {
    const char *name;
    int64_t samples;
    int64_t size;
    int64_t min_slice; /* what the model needs, on top of the option; may be 0 */
    bool evaluates;    /* finished slices are kept, and there is no update */
    bool across_ranks; /* the ranks agree after their slices, and again after the update */
    bool surveys;      /* the diagnosis wants a reading first */
} bf_request;

/* What to do next. BF_MOVE_NONE is an adviser's way to take the suggestion. */
typedef struct bf_move {
    enum { BF_MOVE_NONE, BF_MOVE_TRY, BF_MOVE_WAIT, BF_MOVE_SKIP, BF_MOVE_GIVE_UP } kind;
    int64_t slice; /* for BF_MOVE_TRY, and for the attempt after a wait */
} bf_move;

/* By kind, as journals and policies spell them. */
extern const char *const bf_move_names[];

typedef struct bf_fault {
    bf_status status;
    bool suspect;
    bool in_update;
    bool is_drill;        /* the slice ran through, and the fire drill calls that a fault */
    bool had_fit;         /* this plan, at this size, before it failed */
    bool was_probe;       /* and so no surprise: BF_RECLAIM may leave out what is slow */
    int64_t slice;        /* the plan's largest */
    int64_t first, count; /* the slice that failed */
    bf_blame blame;
} bf_fault;

typedef struct bf_diagnosis {
    bf_cause cause;
    bf_reading reading;
    int64_t bytes;                      /* that the cause has taken away over time, or 0 */
    int64_t bytes_per_step, steps_left; /* of a leak; the second may be BF_UNKNOWN */
} bf_diagnosis;

/* How far one step has come on the recovery ladder. */
typedef struct bf_ladder {
    int64_t ceiling; /* the largest slice to go back to */
    int advice_taken;
    int repeats;
    int waits;
    int update_retries;
    int drills;
    bool retried_same_size;
    bool retried_whole;
    bool at_bottom; /* the smallest slices have failed since the last wait */
} bf_ladder;

typedef struct bf_step_state {
    bf_request request;
    bf_job_record *job;
    int64_t index; /* the job's steps, from 1 */
    bf_slice_rules rules;
    bf_batch batch; /* in evaluation, what was left at the start of this attempt */
    bf_plan plan;
    int64_t slice_index; /* within the plan */
    int64_t first, count;
    int64_t slices_done, largest_done; /* since the last rollback; in evaluation, in all */
    int64_t attempts, faults;
    int64_t smallest_failed; /* slice */
    double wait_seconds, waited_seconds;
    bf_reading reading;
    bf_fault fault; /* the latest; its status is BF_OK if there was none */
    bf_diagnosis diagnosis;
    bf_move move; /* the answer to it */
    bf_ladder ladder;
    bf_outcome vote;
    bf_blame blame; /* of the latest agreement */
    bf_status status;
    enum { BF_PHASE_START, BF_PHASE_SLICES, BF_PHASE_UPDATE, BF_PHASE_END } phase;
    bool undo_update;
    bool advised;   /* the adviser chose the latest plan or move */
    bool exhausted; /* `status` is this machine's own skip or give-up */
} bf_step_state;

static inline bool bf_step_is_torn(const bf_step_state *step) {
    return step->fault.in_update && !step->undo_update;
}

/* Counting those that are done, if nothing more fails. */
static inline int64_t bf_step_slices(const bf_step_state *step) {
    return step->slices_done + step->plan.slices - step->slice_index;
}

static inline int64_t bf_step_smallest_slice(const bf_step_state *step) {
    return bf_plan_make(&step->rules, step->batch.samples, 1).slice;
}

/* Each may be NULL. The machine checks every answer. */
typedef struct bf_adviser {
    void *context;
    bf_move (*plan)(void *context, const bf_step_state *step, bf_move suggested);
    bf_move (*on_oom)(void *context, const bf_step_state *step, bf_move suggested);
    void (*on_commit)(void *context, const bf_step_state *step);
} bf_adviser;

#endif
