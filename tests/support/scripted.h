/* A host that checks its slices, as PyTorch's does, for a program that exists only as figures. */
#ifndef TESTS_SCRIPTED_H
#define TESTS_SCRIPTED_H

#include "files.h"
#include "host/host.h"

/* A sample takes `size` bytes, and each of recompute's 4 levels saves a fifth of that. A check
 * takes two samples. A slice that is exact with the batch takes `batch_bytes` more, whatever the
 * remedies.
 */
typedef struct scripted_host {
    bf_host *host;
    const bf_step_state *step;
    bf_request request; /* like the real host, it keeps what checks have found */
    bf_verdict truth;
    int64_t true_samples; /* for a check to find; 0 if the request's are right */
    int64_t room, batch_bytes, check_bytes;
    int64_t largest_slice; /* any larger is too large; 0 for no such limit */
    bool has_readings, forgets_verdict;
    int doubts; /* slices that will still ask for a redo, unless they are an attempt's first */
    /* Optional: may change any outcome before it is reported. */
    void (*meddle)(bf_action action, bf_outcome *outcome);

    /* The latest step: "32! ? 32+1" is a fault, a check, and the batch at recompute's first level.
     * "~" follows a slice that was doubted, and "w" is a wait. */
    char trail[RIG_TEXT_BYTES];
    int64_t samples_kept, moves;
    int warnings;
    char log[RIG_TEXT_BYTES];
} scripted_host;

extern scripted_host scripted;

/* Batches of 32 at size 100, not yet checked. `policy` is a policy's text, or NULL. */
void scripted_open(bf_slicing truth, int64_t room, const char *policy, const char *const *options);
int scripted_close(void **state);

bf_status scripted_step(void);

/* Runs steps that must all commit with this exactness, and gives the number of faults in them. */
int64_t scripted_run(int steps, bf_exactness exactness);

/* Changes what the program is and how much room it has, and may add stray faults, all at random. */
void scripted_open_at_random(uint64_t seed, const char *option);
void scripted_change_at_random(void);

#define SCRIPTED_TEST(name) cmocka_unit_test_setup_teardown(name, enter_folder, scripted_close)

#endif
