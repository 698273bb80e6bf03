"""What an exception says about memory. It reads names and text, so it needs no PyTorch."""

import errno
import re
from collections.abc import Iterator
from typing import Literal

from ._core import name_cuda_code
from ._errors import Error

Kind = Literal["out_of_memory", "too_large", "suspect", "device_lost", "other"]

_MAX_CAUSES = 32
_MAX_TEXT = 20_000

_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
# Mistakes in a program, whatever their text happens to quote.
_PLAIN_TYPES = (LookupError, AttributeError, NameError, TypeError, ImportError, SyntaxError)

# cudaErrorNotReady is sometimes a lack of memory in disguise.
_CUDA_NOT_READY = 600


def _any_of(*phrases: str) -> re.Pattern[str]:
    """A space matches an underscore, a hyphen or nothing, as in the names of status codes."""
    return re.compile("|".join(phrases).replace(" ", r"[\s_-]?"))


# The first match wins. A dead device outranks all else, since retrying on one is futile.
_PATTERNS: list[tuple[Kind, re.Pattern[str]]] = [
    (
        "device_lost",
        _any_of(
            "illegal (memory access|address|instruction)",
            "device side assert triggered",
            "(cuda|hip) error assert",
            "launch (failure|timed out|timeout)",
            "cuda error launch failed",
            "misaligned address",
            "hardware stack error",
            "invalid program counter",
            "operation not supported on global/shared address space",
            "uncorrectable",
            "device (was |is )?lost",
            "gpu is lost",
            "fallen off the bus",
            "memory access fault",
            "cuda (driver )?error: unknown error",
            "invalid access of peer gpu memory",
        ),
    ),
    # Memory of other kinds, which no slice size frees.
    (
        "other",
        _any_of("(out of|allocate|resource:) shared memory", "dataloader worker", "unable to mmap"),
    ),
    (
        "out_of_memory",
        _any_of(
            "out of (device |host |gpu )?memory",
            "oom when allocating",
            "(cuda|gpu|hip|device) oom\\b",
            "cuda error memory allocation",
            "alloc(ation)? (failed|failure)",
            "bad alloc",
            "resource exhausted",
            "(failed to|unable to|cannot|can't|could not|couldn't) alloc(ate)?\\b.{0,60}"
            r"(memory|bytes|buffer|array|tensor|workspace|\d [kmgt]i?b?\b)",
            "(not enough|insufficient) (device |gpu |free )?memory",
            "available memory of .{0,30} is smaller than requested",
            "invalid buffer size",
            "nvml success == .{0,80}cudacachingallocator",
        ),
    ),
    (
        "too_large",
        _any_of(
            "32 bit index",
            r"batch size (exceeds|must be (less|smaller) than).{0,20}6553[56]",
            r"\bint(32)? max\b",
            r"numeric limits<int(32 t)?>::max",
            "integer out of range",
            "invalid configuration argument",
            "error invalid configuration",
            r"2 (\*\*|\^) 3[12]\b.{0,20}elements",
        ),
    ),
    (
        "suspect",
        _any_of(
            "internal assert failed.{0,120}cachingallocator",
            "device not ready",
            "ur result error out of resources",
            "cublas status (not initialized|internal error|execution failed)",
            "cudnn status (internal error|execution failed|not initialized|not supported(?!_))",
            r"mha graph.{1,2}execute",
            "cufft internal error",
            "cusolver status internal error",
            "(cusolverdn|cublas|cusparse)create",
            "unable to find (a valid cudnn algorithm|an engine)",
            "could not create a primitive(?! descriptor)",
            "miopen status (unknown|internal) error",
        ),
    ),
]


def causes(exception: BaseException) -> Iterator[BaseException]:
    """The exception, and those that it wraps on purpose.

    One that was merely being handled is left out: an error in a handler is an error of its own.
    """
    pending = [exception]
    for _ in range(_MAX_CAUSES):
        if not pending:
            return
        current = pending.pop(0)
        yield current
        wrapped = [current.__cause__, getattr(current, "inner_exception", None), *current.args]
        if type(current).__name__ == "ExceptionGroup":
            wrapped += getattr(current, "exceptions", ())
        pending += [inner for inner in wrapped if isinstance(inner, BaseException)]


def _by_type(exception: BaseException) -> Kind | None:
    names = {cls.__name__ for cls in type(exception).__mro__}
    if names & _MEMORY_TYPES:
        return "out_of_memory"
    if isinstance(exception, OSError) and exception.errno is not None:
        return "out_of_memory" if exception.errno == errno.ENOMEM else "other"
    code = getattr(exception, "error_code", None)
    # PyTorch gives other accelerators' errors the same class, with codes of their own.
    if "AcceleratorError" in names and isinstance(code, int) and "HIP" not in _text_of(exception):
        name = "suspect" if code == _CUDA_NOT_READY else name_cuda_code(code)
        return next((kind for kind, _ in _PATTERNS if kind == name), "other")
    return None


def _text_of(exception: BaseException) -> str:
    try:
        text = str(exception)
    except Exception:
        return ""
    # A rebuilt exception quotes its traceback, whose indented lines are source code.
    if "Traceback (most recent call last)" in text:
        text = "\n".join(line for line in text.splitlines() if not line.startswith("  "))
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT // 2] + text[-_MAX_TEXT // 2 :]


def _by_text(exception: BaseException) -> Kind:
    if isinstance(exception, _PLAIN_TYPES):
        return "other"
    text = _text_of(exception).lower()
    return next((kind for kind, pattern in _PATTERNS if pattern.search(text)), "other")


def classify(exception: BaseException) -> Kind:
    """Tells whether a smaller slice can cure an exception: by type and code, then by message.

    "suspect" is an error that is often, but not always, a lack of memory in disguise.
    """
    if isinstance(exception, Error) or not isinstance(exception, Exception):
        return "other"
    kinds = {_by_type(cause) or _by_text(cause) for cause in causes(exception)}
    return next((kind for kind, _ in _PATTERNS if kind in kinds and kind != "other"), "other")
