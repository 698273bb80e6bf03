"""One call at a time, from one thread, in the process that made the tuner.

An interrupt can strike at any instruction, also in the code that ends a call. So a flag that says
"busy" cannot be trusted. A turn names the frame that runs it, and is busy while that is on a stack.
"""

import os
import sys
import threading
from traceback import walk_stack
from types import FrameType

from .._errors import Error

_process = [object()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _process.insert(0, object()))


class Turn:
    """One call's hold on a tuner.

    Attributes:
        is_in_part: Whether the caller's own code is running a pass, in `with part:`.
    """

    __slots__ = ("frame", "is_in_part", "thread")

    def __init__(self, frame: FrameType) -> None:
        self.thread = threading.get_ident()
        self.frame: FrameType | None = frame
        self.is_in_part = False

    def is_busy(self) -> bool:
        top = sys._current_frames().get(self.thread)
        frames = () if top is None else walk_stack(top)
        return top is not None and (self.is_in_part or any(f is self.frame for f, _ in frames))


class Turns:
    def __init__(self) -> None:
        self._process = _process[0]
        # Of a dict's methods, setdefault tests and sets in one go.
        self._table: dict[None, Turn] = {}

    def take(self, turn: Turn) -> Turn | None:
        """Gives None, or else the turn of a call that was left unfinished and must be ended."""
        if self._process is not _process[0]:
            raise Error("this tuner was made before a fork; make a new one in this process")
        holder = self._table.setdefault(None, turn)
        if holder is turn:
            return None
        if holder.thread == turn.thread:
            if holder.is_busy():
                raise Error("the tuner is in the middle of a step; use a second tuner inside it")
        elif holder.thread in sys._current_frames():
            raise Error("another thread is using this tuner; give each its own, or take turns")
        return holder

    def holds(self, turn: Turn) -> bool:
        return self._table.get(None) is turn

    def release(self) -> None:
        self._table.pop(None).frame = None
