"""Protecting a trainer that has been built already."""

from typing import Any, TypeVar, cast

import transformers

from .. import OptionError
from . import _refusals
from ._mixin import TrainerMixin, derive

Protected = TypeVar("Protected", bound=transformers.Trainer)


def protect(trainer: Protected, **options: Any) -> Protected:
    """Makes a Trainer of any subclass survive running out of memory, and returns it.

    Args:
        options: Keyword arguments for the `batchfit.Tuner`, which is `trainer.tuner`.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise OptionError(f"protect takes a transformers.Trainer, not a {type(trainer).__name__}")
    if isinstance(trainer, TrainerMixin):
        raise OptionError("this trainer is protected already")
    _refusals.check_version()
    _refusals.check_options(options)
    _refusals.check_arguments(trainer.args)
    _refusals.check_accelerator(trainer.accelerator)
    own_class, before = type(trainer), dict(vars(trainer))
    derive(trainer, (TrainerMixin, own_class))
    try:
        cast("TrainerMixin", trainer)._protect(own_class, options)
    except BaseException:
        trainer.__class__, trainer.__dict__ = own_class, before
        raise
    return trainer
