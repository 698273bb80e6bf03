"""Showing messages, also in a program that has set no logging up."""

import logging
import sys

from ._errors import logger

_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar is drawn again below the line.
        bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
        try:
            (print if bars is None else bars.write)(self.format(record), file=sys.stderr)
        except (OSError, ValueError, AttributeError):
            self.handleError(record)


_CONSOLE = _Console()
_CONSOLE.setFormatter(logging.Formatter("batchfit: %(message)s"))


def show(level: int, text: str, is_asked_for: bool = False) -> None:
    """The option `log` has let it through. A level that the program has set on batchfit's logger
    still counts, and so does that of a program with handlers, unless the message is asked for."""
    has_handlers = logger.hasHandlers()
    if logger.level or (has_handlers and not is_asked_for):
        logger.log(level, "%s", text)
    elif level > logger.manager.disable:
        record = logger.makeRecord(logger.name, level, __file__, 0, "%s", (text,), None)
        if has_handlers:
            logger.handle(record)
        elif logger.filter(record):
            _CONSOLE.handle(record)


def show_messages(messages: list[tuple[int, str]], is_debugging: bool, at_least: int = 0) -> None:
    """Those of the C library, each with its level there."""
    while messages:
        level, text = messages.pop(0)
        show(max(_LEVELS[level], at_least), text, is_debugging)
