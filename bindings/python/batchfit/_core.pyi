"""The C state machine. runtime/core/step.h explains the actions and outcomes."""

from typing import Any, TypedDict

VERSION: str
SPILL_MARGIN_BYTES: int
UNKNOWN: int

OK: int
OUT_OF_MEMORY: int
TOO_LARGE: int
FAILED: int
DEVICE_LOST: int
SKIPPED: int
GAVE_UP: int
STOPPED: int
TORN_UPDATE: int
INTERRUPTED: int
POLICY_ERROR: int

SURVEY: int
MEASURE: int
PREPARE: int
CHECK: int
RUN_SLICE: int
PROPOSE: int
AGREE: int
UPDATE: int
ROLL_BACK: int
RECLAIM: int
WAIT: int
GIVE_UP: int
FINISH: int

SLICING_UNCHECKED: int
SLICING_UNKNOWN: int
SLICING_EXACT: int
SLICING_EXACT_WITH_BATCH: int
SLICING_INEXACT: int
SLICING_IMPOSSIBLE: int

UNCHECKED: int
EXACT: int
INEXACT: int

GUARD_SNAPSHOT: int
GUARD_NONE: int

RECLAIM_QUICK: int
RECLAIM_THOROUGH: int

HELPS_SLICES: int
HELPS_UPDATE: int
HELPS_EVALUATION: int

def host_room_bytes() -> int:
    """The least that the machine, each cgroup and the process's limits have left, or UNKNOWN."""

def name_cuda_code(code: int, /) -> str:
    """The status that a CUDA error code stands for, such as "device_lost"."""

class _Settings(TypedDict):
    log: int
    update_guard: int
    watches_peak: bool
    max_wait_seconds: float
    checks: bool
    wants_speed: bool
    refuses_spill: bool
    reloads: bool

class Machine:
    def __init__(
        self,
        options: list[bytes],
        offers: list[tuple[str, float, int, str]],
        messages: list[tuple[int, str]],
        rank: int,
        ranks: int,
        /,
    ) -> None:
        """An offer is a remedy's name, cost, flags and unit. It appends (level, text) to
        `messages`, and raises ValueError(status, text)."""

    def begin(
        self,
        name: str,
        samples: int,
        size: int,
        min_slice: int,
        evaluates: bool,
        only_updates: bool,
        across_ranks: bool,
        in_lockstep: bool,
        levels: bytes,
        verdict: tuple[int, int],
        checks: bool,
        /,
    ) -> int:
        """`levels` tells how many each offer has in this call. A verdict is a SLICING_ value and a
        multiple. Gives the first action."""

    def succeed(self, strained: bool = False, undoable: bool = True, /) -> int:
        """This and the next four report an outcome, and give the next action."""

    def fail(
        self, status: int, suspect: bool, undoable: bool, failed_remedy: str = ..., /
    ) -> int: ...
    def redo(self) -> int: ...
    def follow(self) -> int:
        """Another rank has gone on to a new attempt."""

    def report_verdict(
        self, verdict: tuple[int, int], samples: int = 0, size: int = 0, /
    ) -> int: ...
    def report_reading(
        self,
        free_bytes: int,
        total_bytes: int,
        peak_bytes: int,
        held_bytes: int,
        refused_bytes: int = ...,
        stranded_bytes: int = ...,
        freed_own_cache: bool = False,
        freed_allocator_cache: bool = False,
        /,
    ) -> int: ...
    def vote(self) -> tuple[int, bool, bool]:
        """This rank's status, suspect and undoable, for AGREE."""

    def report_votes(self, votes: list[tuple[int, bool, bool]], redo: bool, /) -> int:
        """Answers AGREE with every rank's vote, and gives the next action."""

    def proposal(self) -> tuple[int, ...]:
        """For PROPOSE."""

    def report_proposals(self, proposals: list[tuple[int, ...]], /) -> int:
        """Answers PROPOSE with the other ranks', and gives the next action."""

    def blamed_rank(self) -> int | None:
        """The other rank whose failure the latest agreement took."""

    def slice(self) -> tuple[int, int, int, int]:
        """The first sample, count, index and number of slices."""

    def counts(self, samples: int = ..., slices: int = ..., /) -> tuple[int, ...]:
        """Of every slice in this attempt, or of the like for another number of samples. With
        `slices`, of as many as the rules allow, up to that number."""

    def pack(
        self, sizes: bytes, padded_size: int, multiple: int, may_overfill: bool, /
    ) -> list[int]:
        """The samples in each slice of a padded batch, whose sizes are 64-bit integers. It is
        empty if the batch is to run whole."""

    def times_whole(self) -> bool: ...
    def note_speed(self, slices: int, area: int, padded_size: int, seconds: float, /) -> None: ...
    def ending(self) -> tuple[int, int]:
        """The step's status and attempts."""

    def attempt(self) -> tuple[dict[str, int], int, int]:
        """The level of each remedy in force, the update's guard, and the attempt's exactness."""

    def rules(self) -> tuple[int, int]:
        """The options min_slice and slice_multiple."""

    def reclaim_depth(self) -> int: ...
    def state_holdings(self, weights: int, gradients: int, optimizer: int, fit: bool, /) -> None:
        """Their bytes, for the diagnosis, and whether there is room for all of them."""

    def wait_seconds(self) -> float: ...
    def explain(self, detail: str | None, /) -> str: ...
    def settings(self) -> _Settings: ...
    def reload(self) -> None:
        """The policy's file. It raises as the constructor does."""

    def reload_if_changed(self) -> bool: ...
    def is_declined(self) -> bool:
        """Whether the policy has ended the step in place of a plan, and not for a fault."""

    def finish_evaluations(self) -> None: ...
    def has_stopped(self) -> bool: ...
    def set_stopped(self, has_stopped: bool, /) -> None: ...
    def set_detail(self, text: bytes, /) -> None:
        """Why this step fails, for the journal."""

    def set_cause(self, text: bytes, /) -> None:
        """Why slices are inexact or impossible, until the next `begin`. 255 bytes are kept."""

    def abandon(self) -> bool:
        """Ends a step that will not reach FINISH. Tells whether other ranks expect a vote."""

    def identify(self, model: int, device_bytes: int, /) -> None:
        """For the profile."""

    def close(self) -> None:
        """Ends the journal and the profile."""

    def forget(self) -> None: ...
    def export_jobs(self) -> dict[str, dict[str, Any]]: ...
    def import_jobs(self, jobs: object, /) -> None: ...
