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
        if callable(handler := _signal.getsignal(_signal.SIGINT)):
            self._handler = handler
            try:
                _signal.signal(_signal.SIGINT, self._note)
            except ValueError:  # Only the main thread gets signals.
                self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            self._handler = None

    def _note(self, _number: int, _frame: object) -> None:
        self._has_come = True

    def deliver(self) -> None:
        """Once the step is over. Another signal's handler may have cut the context short."""
        self.__exit__()
        if self._has_come:
            self._has_come = False
            _signal.raise_signal(_signal.SIGINT)
