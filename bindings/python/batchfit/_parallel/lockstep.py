"""Surviving a fault in code that talks to other ranks.

The ranks vote before each collective, so none enters one that another will never reach. They make
the same attempt, which the machine agrees on, and so reach the same collectives.

The check is another matter, since its trials depend on a rank's own samples. So they talk to
nobody: each collective gets a made-up result. Whether slices add up does not depend on the values
of the weights. Afterwards the ranks compare their findings, and all take the dearest."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .._errors import OptionError, Overruled, logger, summarise
from .._exactness.places import is_of_sharding
from .._update.updater import Updater
from .collectives import ONE_TO_ONE, Collective
from .gate import is_in_backward, keeping
from .shards import Shards
from .sync_points import SyncPoint, SyncPoints

_OWN_COUNTS = (
    "the function adds a number up over the ranks, and weight= is given too. If the loss is "
    "divided by that number, it is weighted twice and the gradient is wrong: leave weight= out"
)


class StandIns:
    """For passes that involve no other rank.

    Attributes:
        share_gradients: Whether the program's own backward has sent any to other ranks.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.share_gradients = False

    def _keep(self, collective: Collective, _run: object) -> Any:
        if is_in_backward() and not is_of_sharding(sys._getframe(), with_tensors=True):
            self.share_gradients = True
        collective.stand_in()
        return collective.answer()

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        with self._shards.around_pass(), keeping(self._keep):
            yield


class Lockstep:
    """One for each tuner whose ranks work together.

    Attributes:
        is_on: Without it, each rank runs slices of its own. The first collective turns it on.
    """

    def __init__(
        self, meet: Callable[[], SyncPoints], updater: Updater, shards: Shards, is_on: bool
    ) -> None:
        self._meet = meet
        self._updater = updater
        self.shards = shards
        self.stand_ins = StandIns(shards)
        self.is_on = is_on
        self._adds_counts = self._has_warned = False

    def warn_of_own_counts(self) -> None:
        """For a step with `weight`."""
        if self._adds_counts and not self._has_warned:
            self._has_warned = True
            logger.warning(_OWN_COUNTS)

    def _keep_in_pass(self, collective: Collective, run: Callable[[], Any]) -> Any:
        if self.is_on:
            if collective.may_add_counts and not is_in_backward():
                self._adds_counts |= not is_of_sharding(sys._getframe(), with_tensors=True)
            return self._keep(collective, run)
        if collective.name in ONE_TO_ONE:
            return run()
        # The ranks may be in different slices, so only the kind of collective can be compared.
        self._meet().attend(SyncPoint.COLLECTIVE, collective.describe(with_size=False))
        self.is_on = self._meet().is_outrun = True
        raise Overruled("the ranks start again, in lockstep")

    def _keep(self, collective: Collective, run: Callable[[], Any]) -> Any:
        if collective.name in ONE_TO_ONE:
            raise OptionError(
                "send and recv, as in pipeline parallelism, are not supported inside a step: "
                "their ranks are at different places, and cannot unwind together"
            )
        sync_points, undoable = self._meet(), self._updater.undoable
        # Groups that are smaller than the tuner's may each have data of another size.
        name = collective.describe(with_size=collective.group.size() == sync_points.count)
        name += self.shards.name_subject(sys._getframe())
        steps = collective.set_aside()
        sync_points.attend(SyncPoint.COLLECTIVE, name, undoable)
        try:
            if steps is None:
                return run()
            for work in steps[0]():
                work.wait()
        except Exception as error:
            reason = f"{name} has failed: {summarise(error).decode(errors='replace')}"
        else:
            steps[1]()
            return collective.answer()
        raise sync_points.fail(reason, undoable)

    @contextmanager
    def _voting(self, keeper: Callable[..., Any]) -> Iterator[None]:
        """The program may catch Overruled, or turn it into another error."""
        try:
            with keeping(keeper):
                yield
        except Exception as error:
            if isinstance(error, Overruled) or not self._meet().is_overruled:
                raise
        if self._meet().is_overruled:
            raise Overruled(self._meet().reasons)

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        with self.shards.around_pass(), self._voting(self._keep_in_pass):
            yield

    def around_update(self) -> AbstractContextManager[None]:
        return self._voting(self._keep)
