/* What NVIDIA's own libraries can show without a GPU. */
#include <batchfit/cudnn.h>

#include "cuda/convolution.h"
#include "support/testing.h"

TEST(without_a_device_it_says_so) {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) == cudaSuccess) skip();
    bf_cuda *cuda;
    bf_error error = BF_ERROR_INIT;
    assert_int_equal(bf_cuda_create(NULL, &cuda, &error), BF_DEVICE_LOST);
    assert_contains(error.message, "no CUDA device");
    assert_int_equal(bf_cuda_status(cudaErrorMemoryAllocation), BF_OUT_OF_MEMORY);
}

TEST(descriptors_are_read_and_a_tensor_of_two_billion_elements_is_too_large) {
    bf_convolution of;
    assert_ok(cudnnCreateTensorDescriptor(&of.input) | cudnnCreateFilterDescriptor(&of.filter) |
              cudnnCreateConvolutionDescriptor(&of.convolution));
    of.output = of.input;
    cudnnStatus_t status = cudnnSetTensor4dDescriptor(of.input, CUDNN_TENSOR_NHWC, CUDNN_DATA_HALF,
                                                      2048, 1, 1024, 1024);
    assert_int_equal(bf_cudnn_status(status), BF_TOO_LARGE);
    assert_ok(cudnnSetTensor4dDescriptor(of.input, CUDNN_TENSOR_NHWC, CUDNN_DATA_HALF, 7, 4, 5, 5));
    assert_ok(
        cudnnSetFilter4dDescriptor(of.filter, CUDNN_DATA_HALF, CUDNN_TENSOR_NHWC, 4, 4, 3, 3));
    assert_ok(cudnnSetConvolution2dDescriptor(of.convolution, 1, 2, 1, 1, 1, 1,
                                              CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));

    bf_problem problem;
    assert_ok(bf_convolution_describe(&(bf_convolution_call){.descriptors = &of}, &problem));
    assert_memory_equal(problem.input.sides, ((int[CUDNN_DIM_MAX]){7, 4, 5, 5}),
                        sizeof problem.input.sides);
    assert_memory_equal(problem.input.strides, ((int[CUDNN_DIM_MAX]){100, 1, 20, 4}),
                        sizeof problem.input.strides);
    assert_memory_equal(problem.filter_sides, ((int[CUDNN_DIM_MAX]){4, 4, 3, 3}),
                        sizeof problem.filter_sides);
    assert_memory_equal(problem.padding, ((int[CUDNN_DIM_MAX]){1, 2}), sizeof problem.padding);
    assert_int_equal(problem.groups, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(without_a_device_it_says_so),
        cmocka_unit_test(descriptors_are_read_and_a_tensor_of_two_billion_elements_is_too_large),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
