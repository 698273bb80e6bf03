"""The tuner's state beside a checkpoint, and a last checkpoint when a run cannot go on."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .. import Tuner
from ..integration import SavedRandomness

logger = logging.getLogger("batchfit")


def _state_path(folder: str, args: Any) -> Path:
    rank = f"_{args.process_index}" if args.world_size > 1 else ""
    return Path(folder, f"batchfit_state{rank}.json")


def save_tuner(tuner: Tuner, folder: str, args: Any) -> None:
    _state_path(folder, args).write_text(json.dumps(tuner.state_dict()))


def load_tuner(tuner: Tuner, folder: str, args: Any) -> None:
    """The state holds hints, so a run resumes without it."""
    path = _state_path(folder, args)
    try:
        tuner.load_state_dict(json.loads(path.read_text()))
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        logger.warning("cannot use %s (%s); slice sizes are learned again", path, error)


def hold_counters(trainer: Any) -> Callable[[], None]:
    """Gives a call that puts them back to where they are now."""
    state, flos = trainer.state, trainer.current_flos
    counts = state.global_step, state.epoch, state.num_input_tokens_seen

    def put_back() -> None:
        state.global_step, state.epoch, state.num_input_tokens_seen = counts
        trainer.current_flos = flos

    return put_back


class LastStep:
    """What the Trainer's loop changes between the end of one update and the next update."""

    def __init__(self) -> None:
        self._saved_step: int | None = None
        self._has_evaluated_since = False
        self._randomness = SavedRandomness()
        self._counts = 0, 0.0

    def mark(self, trainer: Any) -> None:
        self._randomness.save([trainer.args.device])
        self._counts = trainer.state.num_input_tokens_seen, trainer.current_flos
        if self._saved_step is None:
            self.note_checkpoint(trainer.state.global_step)

    def note_checkpoint(self, step: int) -> None:
        self._saved_step, self._has_evaluated_since = step, False

    def note_evaluation(self) -> None:
        """One at an epoch's end follows its last step's checkpoint, and may move the schedule."""
        self._has_evaluated_since = True

    def rewind(self, trainer: Any) -> None:
        self._randomness.restore()
        trainer.state.num_input_tokens_seen, trainer.current_flos = self._counts

    def save(self, trainer: Any, may_overwrite: bool) -> None:
        """Where memory is short, overwriting could ruin a checkpoint that is good enough."""
        step = trainer.state.global_step
        if trainer.args.save_strategy == "no" or self._saved_step is None:
            return
        if self._saved_step == step and not (may_overwrite and self._has_evaluated_since):
            return
        folder = Path(trainer._get_output_dir(trainer._trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
        is_new = not folder.exists()
        try:
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        except Exception:
            logger.exception("could not save a checkpoint of step %d", step)
            # Memory is short, so this may well happen, and resuming would pick the latest folder.
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
        else:
            logger.warning("saved %s, to resume from", folder)
