"""optimize="speed" on padded batches, beside the plain loop and what people do by hand.

Usage: python benchmarks/padding.py [uneven] [equal] [trainer]
It uses CUDA if there is a GPU, and fails if a target is missed. `trainer` downloads a model, and
reads the texts of Debian's fortunes-min.
"""

import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import batchfit
import torch
import transformers
from batchfit.transformers import Trainer

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
SAMPLES, STEPS, LONGEST = 32, 40, 512
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FORTUNES = Path("/usr/share/games/fortunes")

Batch = dict[str, torch.Tensor]
Step = Callable[[Batch], object]


def read_clock() -> float:
    if not HAS_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def report(target: str, ratio: float, most: float, note: str) -> bool:
    verdict = "met" if ratio <= most else "missed"
    print(f"| {target} | {most} | {ratio:.3f} | {verdict} | {note} |", flush=True)
    return ratio <= most


def make_batch(lengths: torch.Tensor) -> Batch:
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    words = torch.randint(1, 1000, mask.shape) * mask
    batch = {"input_ids": words, "attention_mask": mask.long(), "labels": words.where(mask, -100)}
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def by_hand(model: Any, slices: int) -> Step:
    """Accumulates over slices in the batch's order, each padded to its own longest sample."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(batch: Batch) -> None:
        items = (batch["labels"][:, 1:] != -100).sum()
        for parts in zip(*(tensor.chunk(slices) for tensor in batch.values()), strict=True):
            width = int(parts[1].sum(1).max())
            inputs = {name: part[:, :width] for name, part in zip(batch, parts, strict=True)}
            model(**inputs, num_items_in_batch=items).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_batchfit(model: Any) -> Step:
    tuner = batchfit.Tuner(model, torch.optim.AdamW(model.parameters(), 1e-4), optimize="speed")
    return lambda batch: tuner.step(lambda rows: model(**rows).loss, batch)


def race(draw: Callable[[], torch.Tensor], slices: list[int]) -> tuple[list[list[float]], float]:
    """Each batch goes through batchfit and each loop by hand in turn. Gives their seconds in each
    step, and how far batchfit's weights end from the first loop's."""
    width = 1024 if HAS_GPU else 128
    config = transformers.LlamaConfig.from_dict(
        {"vocab_size": 1000, "hidden_size": width, "intermediate_size": 3 * width}
        | {"num_hidden_layers": 4, "num_attention_heads": 4, "use_cache": False}
    )
    start = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)  # type: ignore[no-untyped-call]
    ours, *others = (copy.deepcopy(start) for _ in range(1 + len(slices)))
    steps = [with_batchfit(ours), *map(by_hand, others, slices)]
    seconds: list[list[float]] = [[] for _ in steps]
    for turn in range(STEPS):
        batch = make_batch(draw())
        for index in range(len(steps)) if turn % 2 else reversed(range(len(steps))):
            began = read_clock()
            steps[index](batch)
            seconds[index].append(read_clock() - began)
    return seconds, distance(ours, others[0], start)


def distance(found: Any, expected: Any, start: Any) -> float:
    ours, theirs, first = (
        torch.cat([p.detach().flatten().cpu() for p in model.parameters()])
        for model in (found, expected, start)
    )
    return float((ours - theirs).norm() / (theirs - first).norm())


def uneven() -> list[bool]:
    def draw() -> torch.Tensor:
        return torch.empty(SAMPLES).log_normal_(3.9, 1).clamp(4, LONGEST).long()

    slices = [1, 4, 8, SAMPLES]
    (ours, plain, *hands), miss = race(draw, slices)
    note = (
        f"weights {miss:.0e} apart; the first step, with its checks, took {ours[0] / plain[0]:.1f}"
    )
    rows = [("over the plain loop", plain, 0.4, note)]
    for count, seconds in zip(slices[1:], hands, strict=True):
        rows.append((f"over {count} slices by hand", seconds, 0.75, ""))
    return [
        report(name, sum(ours[1:]) / sum(other[1:]), most, text) for name, other, most, text in rows
    ]


def equal() -> list[bool]:
    (ours, plain), miss = race(lambda: torch.full((SAMPLES,), 64), [1])
    ratio = statistics.median(mine / its for mine, its in zip(ours, plain, strict=True))
    return [report("equal lengths, over the plain loop", ratio, 1.04, f"weights {miss:.0e} apart")]


def trainer() -> list[bool]:
    """It learns which of three files a text is from. Dropout is off, so that weights can match."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    data = [
        {**tokenizer(text, truncation=True, max_length=256), "labels": label}
        for label, name in enumerate(("fortunes", "literature", "riddles"))
        for text in (FORTUNES / name).read_text(encoding="utf-8").split("\n%\n")
    ]
    start = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, num_labels=3, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )

    def train(kind: Any, sampling: str = "random", **keywords: Any) -> tuple[Any, float]:
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=SAMPLES,
                num_train_epochs=2,
                learning_rate=2e-5,
                train_sampling_strategy=sampling,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=not HAS_GPU,
            )
            made = kind(
                copy.deepcopy(start),
                arguments,
                train_dataset=data,
                processing_class=tokenizer,
                **keywords,
            )
            made.remove_callback(transformers.PrinterCallback)
            began = read_clock()
            made.train()
            return made.model, read_clock() - began

    _, grouped_seconds = train(transformers.Trainer, "group_by_length")
    ours, seconds = train(Trainer, batchfit={"optimize": "speed"})
    stock, stock_seconds = train(transformers.Trainer)
    miss = distance(ours, stock, start)
    note = f"{seconds / stock_seconds:.3f} of the stock Trainer; weights {miss:.0e} apart"
    return [report("over the Trainer that groups by length", seconds / grouped_seconds, 1.1, note)]


def main() -> int:
    parts = {part.__name__: part for part in (uneven, equal, trainer)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| batchfit's time | target | measured | | |\n" + "|---" * 5 + "|")
    met = [each for name in sys.argv[1:] or parts for each in parts[name]()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
