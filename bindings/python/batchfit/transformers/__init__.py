"""Hugging Face's trainers, surviving running out of memory. See docs/transformers.md."""

try:
    import accelerate  # noqa: F401
    import transformers
except ImportError as error:
    raise ImportError(
        f"batchfit.transformers needs transformers and accelerate ({error}); install them with "
        "pip install 'batchfit[transformers]'"
    ) from error

from ._mixin import TrainerMixin
from ._protect import protect

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "protect"]


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with one more argument: `batchfit`, a dict of the tuner's options."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the `batchfit` argument. Generation is sliced too."""
