/* The policy loader, and the hooks of whatever it accepts. */
#include "fuzz.h"
#include "simulate/failure.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int64_t rooms[] = {64, 20, 0, 64};
    phrase error = {""};
    simulator *host = simulator_create(fuzz_input_file(data, size), &error);
    REQUIRE(host || error.text[0] != '\0');
    if (!host) return 0;
    host->options.max_wait_seconds = 1;
    host->card_room = 64;
    for (size_t i = 0; i < BF_COUNT(rooms); i++) {
        const bf_step_state *step = simulator_step(host, &(scene){.batch = {64, 1, rooms[i]}});
        REQUIRE(step->status != BF_OK || (step->first == 64 && step->largest_done <= rooms[i]));
    }
    if (simulator_has_failed(host)) REQUIRE(explain_failure(host).text[0] != '\0');
    simulator_destroy(host);
    return 0;
}
