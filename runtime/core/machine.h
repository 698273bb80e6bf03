/* The step state machine. It makes every decision, and has no I/O, clock or allocation.
 *
 * A host drives it:
 *
 *     bf_action action = bf_machine_begin(machine, &request);
 *     while (action != BF_FINISH) {
 *         bf_outcome outcome = carry_out(action, &machine->step);
 *         action = bf_machine_report(machine, &outcome);
 *     }
 *
 * Hosts, advisers and observers read `machine->step`. Only its diagnosis and its verdict's cause
 * are written from outside. */
#ifndef BF_CORE_MACHINE_H
#define BF_CORE_MACHINE_H

#include "advice.h"

typedef enum bf_event {
    BF_EVENT_FAULT,    /* step.fault happened, and step.move follows */
    BF_EVENT_STRAINED, /* this plan keeps straining the allocator, and is given up */
    BF_EVENT_LEAKING,  /* from the diagnosis: memory held between attempts keeps rising */
    BF_EVENT_GREW,     /* a larger slice than before has fit, for the first time */
    BF_EVENT_RESIZED,  /* any other commit with a different number of slices */
    BF_EVENT_REMEDIES, /* a commit with other remedies than job.last_remedies */
    BF_EVENT_VERDICT,  /* a check has changed step.verdict, and the attempt is what follows */
    BF_EVENT_DOUBTED,  /* the host doubts the slice that has just run, so the attempt is redone */
    BF_EVENT_INEXACT,  /* a commit that is, after one that was not */
    BF_EVENT_EXACT     /* a commit that is not inexact, after one that was */
} bf_event;

/* Start from all zero, then set `options`. Offers, the adviser and the observer are optional. */
typedef struct bf_machine {
    const bf_options *options;
    bf_offers offers;
    bf_adviser adviser;
    bf_stop stop;
    void (*observe)(void *observer, bf_event event, const bf_step_state *step);
    void *observer;
    bool lacks_model; /* to replay a journal from before there was one */
    bf_action action;
    bf_step_state step;

    bf_jobs jobs;
} bf_machine;

/* Checks the limits of step.h. A message puts `prefix` before the name of the field. */
bf_status bf_request_check(const bf_request *request, const char *prefix, bf_error *error);

/* After that check, gives each sample a size, and the request the largest of them. */
bf_status bf_request_take_sizes(bf_request *request, const int64_t *sizes, const char *prefix,
                                bf_error *error);

/* The request has passed bf_request_check. */
bf_action bf_machine_begin(bf_machine *machine, const bf_request *request);

bf_action bf_machine_report(bf_machine *machine, const bf_outcome *outcome);

/* Whether the other ranks expect another vote from this one in this step. */
bool bf_machine_owes_vote(const bf_machine *machine);

/* Ends a step that the host has left, as BF_INTERRUPTED unless its status was final. */
void bf_machine_abandon(bf_machine *machine);

#endif
