"""How a remedy says that it cannot work."""

from .._errors import Error


class RemedyFailed(Error):
    """The attempt must be rolled back, and the next one must do without the remedy `name`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.name} cannot be used: {self.reason}"
