"""The options that Python acts on itself, kept up to date when the policy is reloaded."""

from collections.abc import Callable

from .. import _core
from .._errors import OptionError, PolicyError
from .._log import show_messages


def translate(refusal: ValueError) -> Exception:
    """One of the machine's, for a policy or an option."""
    status, message = refusal.args
    return (PolicyError if status == _core.POLICY_ERROR else OptionError)(message)


class Settings:
    """
    Attributes:
        longest_wait_seconds: The highest max_wait_seconds so far. Another rank may still have it.
        on_new_checks: Each is told when `checks` has changed.
    """

    def __init__(self, machine: _core.Machine, messages: list[tuple[int, str]]) -> None:
        self._machine, self._messages = machine, messages
        self.longest_wait_seconds = 0.0
        self.checks = machine.settings()["checks"]
        self.on_new_checks: list[Callable[[bool], None]] = []
        self._read()

    def _read(self) -> None:
        found = self._machine.settings()
        self.reloads, self.watches_peak = found["reloads"], found["watches_peak"]
        self.is_debugging, self.update_guard = found["log"] > 1, found["update_guard"]
        self.wants_speed = found["checks"] and found["wants_speed"]
        self.refuses_spill = found["refuses_spill"]
        self.longest_wait_seconds = max(self.longest_wait_seconds, found["max_wait_seconds"])
        if self.checks != found["checks"]:
            self.checks = found["checks"]
            for tell in self.on_new_checks:
                tell(self.checks)
        show_messages(self._messages, self.is_debugging)

    def reload(self) -> None:
        try:
            self._machine.reload()
        except ValueError as refusal:
            raise translate(refusal) from None
        finally:
            self._read()

    def reload_if_changed(self) -> None:
        if self._machine.reload_if_changed():
            self._read()
