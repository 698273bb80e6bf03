"""Holding Ctrl-C back where it would tear an update, or leave other ranks in a collective."""

# The public module converts to enums, which takes longer than the rest of the guard.
import _signal  # type: ignore[import-not-found]
from typing import Any


class HeldInterruptions:
    """A context in which SIGINT is only noted. It cannot be nested."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._has_come = False

    def __enter__(self) -> None:
        self._handler = None
        if callable(_signal.getsignal(_signal.SIGINT)):
            try:  # noqa: SIM105 (suppress is slower)
                self._handler = _signal.signal(_signal.SIGINT, self._note)
            except ValueError:  # Only the main thread gets signals.
                pass

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)

    def _note(self, _number: int, _frame: object) -> None:
        self._has_come = True

    def deliver(self) -> None:
        """Once the step is over."""
        if self._has_come:
            self._has_come = False
            _signal.raise_signal(_signal.SIGINT)
