/* A rig whose program offers remedies, and whose need for memory follows their levels. */
#ifndef TESTS_REMEDIED_H
#define TESTS_REMEDIED_H

#include "files.h"

enum { RECOMPUTE, OFFLOAD, OFFLOAD_OPTIMIZER, SINGLE_TENSOR, REMEDY_COUNT };

/* A sample takes job.size bytes. Each of recompute's 16 levels saves a twentieth of that, and each
 * of offload's 4 an eighth of the rest. offload_optimizer moves the state out in 8 parts, for as
 * long as its level stays. The update takes its temporaries, or a quarter with
 * single_tensor_update. */
typedef struct remedied_program {
    int64_t room, state_bytes, update_bytes;
    bool has_readings, disk_is_full, faults_kill;
    int parts_offloaded, updates;
    bf_remedy remedies[REMEDY_COUNT];
} remedied_program;

/* Opening the rig leaves it alone; set_up_program gives it plenty of room and no state. */
extern remedied_program program;

void set_up_program(void);

/* The same, and enters a folder. */
int reset_program(void **state);

/* Batches of 32 at size 100. `policy` is a policy's text, or NULL. */
bf_status try_open_remedied(const char *policy, const char *const *options, rig **opened);
rig *open_remedied(const char *policy, const char *const *options);

/* The oracle: whether the slices and the update fit at these levels. */
bool would_fit(int64_t count, int64_t size, const uint8_t levels[REMEDY_COUNT]);

#define REMEDY_TEST(name) cmocka_unit_test_setup_teardown(name, reset_program, leave_folder)

#endif
