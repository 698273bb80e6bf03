#include "memory/backend.h"
#include "support/kernel_cases.h"
#include "support/testing.h"

TEST(the_cpu_kernels_match_plain_arithmetic) {
    bf_backend host;
    assert_ok(bf_backend_complete(NULL, &host, NULL));
    kernel_cases_run(&host);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cpu_kernels_match_plain_arithmetic),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
