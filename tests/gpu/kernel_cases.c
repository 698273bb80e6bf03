#include "tests/support/kernel_cases.h"
#include "cases.h"
#include "scene.h"

void kernels_match_plain_arithmetic(void) {
    bf_cuda *cuda;
    CHECK_OK(bf_cuda_create(NULL, &cuda, NULL));
    kernel_cases_run(bf_cuda_backend(cuda));
    bf_cuda_destroy(cuda);
}

void kernels_pass_two_billion_elements(void) {
    const int64_t elements = (INT64_C(1) << 31) + 12345;
    size_t bytes = (size_t)elements * 2;
    if (device_free_bytes() < bytes * 5 / 4) skip_case("it needs 5 GiB of device memory");
    bf_cuda *cuda;
    CHECK_OK(bf_cuda_create(NULL, &cuda, NULL));
    const bf_backend *backend = bf_cuda_backend(cuda);
    bf_tensor all = {NULL, elements, BF_BFLOAT16};
    CHECK_OK(backend->allocate(backend->context, bytes, &all.data));
    uint16_t *last = (uint16_t *)all.data + elements - 1;
    CHECK_OK(cudaMemsetAsync(all.data, 0xFF, bytes, NULL));
    CHECK_OK(backend->zero(backend->context, &all, 1));
    CHECK_OK(cudaMemcpy(last, &(uint16_t){0x3F80}, 2, cudaMemcpyHostToDevice)); /* 1 */
    CHECK_OK(backend->accumulate(backend->context, &all, &all, 1, 1, 2));
    double norm;
    CHECK_OK(backend->norm(backend->context, &all, 1, &norm));
    CHECK(norm == 3);
    backend->release(backend->context, all.data, bytes);
    bf_cuda_destroy(cuda);
}
