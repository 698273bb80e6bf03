"""Fine-tunes a pretrained sentence encoder to match the first half of a text with its second.

Every other text in the batch serves as a negative, so the loss needs the whole batch. The one line
that differs from a stock sentence-transformers script is the call of `protect`.
"""

import random
import sys
import tempfile

import common
import torch
from batchfit.transformers import protect
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

MAX_TOKENS = 48

args = common.parse_arguments(
    __doc__,
    batch=192,
    steps=4,
    test_samples=64,
    cap_mib=640,
    model=("sentence-transformers/all-MiniLM-L6-v2", "an encoder's name on the hub, or its folder"),
    text=common.TEXT,
)
texts = [text.split() for text in common.load_texts(args)]
random.Random(0).shuffle(texts)
pairs = [
    {"first": " ".join(words[: len(words) // 2]), "second": " ".join(words[len(words) // 2 :])}
    for words in texts
]
test, train = pairs[: args.test_samples], pairs[args.test_samples :]
try:
    # Slices draw other dropout masks. Without any, the score can be compared with the plain run's.
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = SentenceTransformer(args.model, device=args.device, config_kwargs=no_dropout)
except (OSError, ValueError) as error:
    sys.exit(f"cannot load {args.model}: {error}\nPass a name on the hub, or a folder, in --model")
model.max_seq_length = MAX_TOKENS


@torch.no_grad()
def mean_reciprocal_rank() -> float:
    first, second = (
        model.encode([pair[half] for pair in test], batch_size=8, convert_to_tensor=True)
        for half in ("first", "second")
    )
    scores = model.similarity(first, second)
    return float((scores >= scores.diagonal()[:, None]).sum(1).reciprocal().mean())


with tempfile.TemporaryDirectory() as folder:
    arguments = SentenceTransformerTrainingArguments(
        folder,
        per_device_train_batch_size=args.batch,
        max_steps=args.steps,
        learning_rate=1e-4,
        dataloader_drop_last=True,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=args.device == "cpu",
    )
    trainer = SentenceTransformerTrainer(
        model, arguments, Dataset.from_list(train), loss=MultipleNegativesRankingLoss(model)
    )
    if not args.plain:
        protect(trainer, exact="require")
    before = mean_reciprocal_rank()
    common.cap_memory(args)
    if args.steps:
        trainer.train()

metric = f"mean reciprocal rank from {before:.4f} to"
common.report(getattr(trainer, "tuner", None), metric, mean_reciprocal_rank())
