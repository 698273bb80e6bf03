"""The messages here are written for these tests, after the forms that libraries use."""

import batchfit
import pytest
import torch

MESSAGES = {
    "out_of_memory": [
        "MPS backend out of memory",
        "hipErrorOutOfMemory",
        "status CUSPARSE_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cudaErrorMemoryAllocation in my kernel",
        "RESOURCE_EXHAUSTED: no room",
        "Failed to allocate 12 MiB for the workspace",
        "std::bad_alloc",
        "OOM when allocating a tensor of 4 rows",
        "CUDA OOM on rank 3",
        "out of memory; for tips see the shared memory guide",
    ],
    "too_large": [
        "this kernel needs 32-bit indexing",
        "numel exceeds INT_MAX",
        "no seed when the batch size exceeds (65535)",
        "cudaErrorInvalidConfiguration",
        "integer out of range",
    ],
    "suspect": [
        "could not create a primitive",
        "FIND was unable to find an engine",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_NOT_SUPPORTED.",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART",
        "CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm",
        "Expected mha_graph->execute(handle, pack, workspace).is_good() to be true",
        "Expected mha_graph.execute(handle, pack, workspace).is_good() to be true",
    ],
    "device_lost": [
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "cudaErrorLaunchFailure",
        "CUDA driver error: unknown error",
        "out of memory, then an illegal instruction",
    ],
    "other": [
        "could not create a primitive descriptor for a convolution",
        "the room is full of zoom lenses",
        "no label 'OOM' in the table",
        "cannot read runs/oom/3.png",
        "unable to mmap 4096 bytes from file </torch_1_2>: Cannot allocate memory (12)",
        "invalid configuration: no such layer",
        "the kernel is out of shared memory",
        "unable to allocate shared memory(shm) for file",
        "too many resources requested for launch",
        "CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH",
        "no kernel image\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "Traceback (most recent call last):\n    log('out of memory')\nValueError: no",
    ],
}


@pytest.mark.parametrize(
    ("kind", "message"), [(k, m) for k, messages in MESSAGES.items() for m in messages]
)
def test_a_message_tells_the_kind(kind, message):
    assert batchfit.classify(RuntimeError(message)) == kind


def test_type_and_code_come_before_the_message():
    assert batchfit.classify(torch.OutOfMemoryError("")) == "out_of_memory"
    assert batchfit.classify(MemoryError()) == "out_of_memory"
    assert batchfit.classify(FileNotFoundError(2, "No such file", "oom/x.png")) == "other"
    assert batchfit.classify(KeyError("out of memory")) == "other"
    assert batchfit.classify(KeyboardInterrupt("out of memory")) == "other"
    assert batchfit.classify(batchfit.GaveUp("out of memory")) == "other"
    error = type("AcceleratorError", (RuntimeError,), {})("out of memory")
    for error.error_code, kind in [(700, "device_lost"), (2, "out_of_memory"), (209, "other")]:
        assert batchfit.classify(error) == kind


def test_wrapped_causes_count_but_an_error_in_a_handler_does_not():
    by_cause, by_field, in_handler = RuntimeError("a"), RuntimeError("b"), RuntimeError("c")
    by_cause.__cause__ = by_field
    by_field.inner_exception = in_handler.__context__ = MemoryError()
    by_field.__cause__ = by_cause
    assert batchfit.classify(by_cause) == "out_of_memory"
    assert batchfit.classify(in_handler) == "other"


def test_pytorchs_own_cpu_error_is_out_of_memory():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60)
    assert batchfit.classify(raised.value) == "out_of_memory"
