"""Telling apart the errors that a trial or a slice may raise."""

import dis
import traceback
from typing import TypeVar

import torch

from .._classify import causes, classify
from .._errors import Error, Unjoinable
from .._remedies.failure import RemedyFailed
from .places import is_users

Raised = TypeVar("Raised", bound=BaseException)

# What a program raises when it meets a shape that it did not expect.
_SHAPE_ERRORS = (
    RuntimeError,
    LookupError,
    ValueError,
    AssertionError,
    ZeroDivisionError,
    torch.jit.Error,
)


def _may_come_from_cutting(error: BaseException) -> bool:
    """Not what the user's own code has raised on purpose, unless it is an assertion."""
    if not isinstance(error, _SHAPE_ERRORS) or (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, AssertionError) or not (is_raised and is_users(code.co_filename))


def is_fault(error: BaseException) -> bool:
    is_remedys = any(isinstance(each, RemedyFailed) for each in causes(error))
    return is_remedys or classify(error) in ("out_of_memory", "too_large", "suspect")


def is_of_cutting(error: BaseException) -> bool:
    if isinstance(error, Error):
        return isinstance(error, Unjoinable)
    return classify(error) == "other" and not is_fault(error) and _may_come_from_cutting(error)


def without_variables(error: Raised) -> Raised:
    for each in causes(error):
        traceback.clear_frames(each.__traceback__)
    return error
