/* The policy loader, and the hooks of whatever it accepts. */
#include "fuzz.h"
#include "simulate/failure.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const scene scenes[] = {{.batch = {64, 1, .room = 64}},
                                   {.batch = {64, 1, .room = 20}},
                                   {.batch = {64, 1, .room = 0}},
                                   {.batch = {64, 1, .room = 0.5}, .remedy_faults = 1},
                                   {.batch = {64, 1, .room = 64, .update_room = 0.6}},
                                   {.batch = {64, 1, .room = 64}}};
    const savings remedies = savings_of_pytorch();
    phrase error = {""};
    simulator *host = simulator_create(fuzz_input_file(data, size), &remedies, &error);
    REQUIRE(host || error.text[0] != '\0');
    if (!host) return 0;
    host->options.max_wait_seconds = 1;
    host->card_room = 64;
    for (const scene *met = scenes; met < scenes + BF_COUNT(scenes); met++) {
        const bf_step_state *step = simulator_step(host, met);
        bf_remedy_set in_force = step->batch.remedies;
        REQUIRE(bf_remedies_within(in_force, bf_step_offered(step)));
        double share_left = savings_memory_left(&remedies, in_force, WORK_SLICES);
        REQUIRE(
            step->status != BF_OK ||
            (step->first == 64 && step->largest_done <= trace_limit_with(&met->batch, share_left)));
    }
    if (simulator_has_failed(host)) REQUIRE(explain_failure(host).text[0] != '\0');
    simulator_destroy(host);
    return 0;
}
