/* Cases that run unchanged on a GPU and on the stand-in. Each has a process of its own. */
#ifndef TESTS_GPU_CASES_H
#define TESTS_GPU_CASES_H

/* For a case that this machine cannot run. It ends the process. */
void skip_case(const char *reason);

void kernels_match_plain_arithmetic(void);
void kernels_pass_two_billion_elements(void);
void a_failed_malloc_mid_step_leaves_no_trace(void);
void a_step_does_not_wait_for_the_device(void);
void recovery_needs_no_device_memory(void);
void slices_shrink_for_a_second_process_and_grow_back(void);
void a_sticky_error_is_never_retried(void);
void stream_capture_is_refused(void);
void each_device_has_its_own_tuner(void);
void the_network_matches_the_cpus(void);
void the_network_survives_each_failed_allocation(void);
void recomputing_gives_the_same_bits_in_less_memory(void);
void recomputing_survives_each_failed_allocation(void);
void the_workspace_shrinks_before_slices_and_comes_back(void);
void the_network_goes_through_a_squeeze(void);

#endif
