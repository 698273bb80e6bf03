"""Creating the C state machine, and passing its messages on."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._errors import OptionError, PolicyError, logger
from .offers import describe_offers

_LOG_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)


def log_messages(messages: list[tuple[int, str]], at_least: int = logging.DEBUG) -> None:
    while messages:
        level, text = messages.pop(0)
        logger.log(max(_LOG_LEVELS[level], at_least), "%s", text)


def create_machine(
    options: Mapping[str, Any], messages: list[tuple[int, str]], group: Any
) -> _core.Machine:
    texts = []
    for name, value in options.items():
        if name.lower() == "remedies" and isinstance(value, bool):
            value = "all" if value else "none"
        if name.lower() == "remedies" and isinstance(value, (list, tuple, set, frozenset)):
            value = ",".join(map(str, value)) or "none"
        if value is not None:
            text = value if isinstance(value, (bytes, os.PathLike)) else str(value)
            texts.append(name.encode() + b"=" + os.fsencode(text).replace(b"\0", b"\\0"))
    try:
        machine = _core.Machine(
            texts,
            describe_offers(),
            messages,
            *((0, 1) if group is None else (group.rank(), group.size())),
        )
    except ValueError as error:
        status, message = error.args
        raise (PolicyError if status == _core.POLICY_ERROR else OptionError)(message) from None
    log_messages(messages)
    return machine
