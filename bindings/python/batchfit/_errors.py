import logging
import traceback

logger = logging.getLogger("batchfit")


def summarise(error: BaseException) -> bytes:
    """Its kind and first line, for the journal and for other ranks."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return lines[0].encode(errors="replace")[:200]


class OneWarning:
    """Logs its message the first time that it is called, and never again."""

    def __init__(self, message: str) -> None:
        self._message: str | None = message

    def __call__(self, *arguments: object) -> None:
        if self._message is not None:
            logger.warning(self._message, *arguments)
        self._message = None


class Error(Exception):
    """The base of batchfit's own errors."""


class GaveUp(Error):
    """Nothing fit. State is that of the last committed step, and the tuner can be used again."""


class Stopped(Error):
    """The policy ends the run. State is that of the last committed step, and `map` still works."""


class TornUpdate(Error):
    """The update failed and may be half applied. Reload a checkpoint, and do not save one."""


class Interrupted(Error):
    """`tuner.interrupt` was called. State is that of the last committed step."""


class PolicyError(Error):
    """The Lua policy could not be loaded."""


class OptionError(Error, ValueError):
    """An option or argument is unknown, out of range or not supported."""


class BatchError(Error, ValueError):
    """The batch, or what the function made of it, cannot be sliced. The model is untouched."""


class EmptyBatch(BatchError):
    """It has no samples, which is no mistake while another rank has some."""


class UnclearBatch(BatchError):
    """It does not show its samples in the way that was tried. Another way may work."""


class Unjoinable(BatchError):
    """The slices' outputs do not fit together."""


class Overruled(Error):
    """Leaves an action that another rank's failure has made pointless. No caller sees it."""
