"""Programs made of parts at random, run under faults beside the plain loop.

Usage: python tests/python/programs.py [FIRST_SEED] COUNT
"""

import copy
import logging
import random
import sys
from collections import Counter

import batchfit
import numpy as np
import torch
import torch.nn.functional as F
from support import out_of_memory
from torch import nn

WIDTH, TOKENS, CLASSES = 6, 5, 4


class Noise(nn.Module):
    """It notes what each sample drew last, and the plain loop's copy uses that."""

    def __init__(self, draw):
        super().__init__()
        notes = {}

        def factors(x, ids, replays):
            if not replays:
                notes.update(zip(ids, draw(torch.ones_like(x.detach())).tolist(), strict=True))
            return torch.tensor([notes[each] for each in ids], dtype=x.dtype)

        self.factors = factors


class Stateful(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("queue", torch.zeros(7, WIDTH))
        self.count, self.work = 0, forward

    def forward(self, x):
        return self.work(self, x)


def warm_up(self, x):
    self.calls += 1
    return x * (0.5 + self.calls / 10)


def count_in_attribute(self, x):
    self.count += 1
    return x * (0.5 + self.count / 10)


def count_samples(self, x):
    x = x * (1 + self.calls / 100)
    self.calls += len(x)
    return x


def move_centre(self, x):
    out = x - self.centre
    self.centre = 0.8 * self.centre + 0.2 * x.detach().mean((0, 1))
    return out


def move_centre_first(self, x):
    self.centre.lerp_(x.detach().mean((0, 1)), 0.3)
    return x - self.centre


def keep_queue(self, x):
    out = x + self.queue.mean(0)
    self.queue = torch.cat([self.queue, x.detach()[:, 0]])[-7:]
    return out


class Channels(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x.transpose(1, 2)).transpose(1, 2)


def from_numpy(ones):
    return ones + 0.3 * torch.from_numpy(np.random.randn(*ones.shape)).to(ones.dtype)


ADDITIVE_LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "instance norm": lambda: Channels(nn.InstanceNorm1d(WIDTH, track_running_stats=True)),
    "dropout": lambda: Noise(lambda ones: F.dropout(ones, 0.3)),
    "noise": lambda: Noise(lambda ones: ones + 0.3 * torch.randn_like(ones)),
    "drop path": lambda: Noise(lambda ones: ones * (0.5 + (torch.rand(len(ones), 1, 1) < 0.5))),
    "numpy's noise": lambda: Noise(from_numpy),
    "one number": lambda: Noise(lambda ones: ones * (0.5 + random.random())),
    "warm-up": lambda: Stateful(warm_up),
    "attribute": lambda: Stateful(count_in_attribute),
    "sample counter": lambda: Stateful(count_samples),
    "moving centre": lambda: Stateful(move_centre),
}
OTHER_LAYERS = {
    "batch norm": lambda: Channels(nn.BatchNorm1d(WIDTH)),
    "centred": lambda: Stateful(lambda _, x: x - x.mean(0)),
    "scaled by its peak": lambda: Stateful(lambda _, x: x / x.detach().abs().max()),
    "mixup": lambda: Stateful(lambda _, x: 0.8 * x + 0.2 * x.roll(1, 0)),
    "by place": lambda: Stateful(lambda _, x: x + torch.arange(len(x)).view(-1, 1, 1) / 9),
    "centre first": lambda: Stateful(move_centre_first),
    "queue": lambda: Stateful(keep_queue),
}


def by_token(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


def mask_of(batch):
    return batch["labels"] != -100


def weigh_classes(logits, batch, _):
    weights = torch.arange(1, CLASSES + 1).to(logits.dtype)
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], weights)


def dice(logits, batch, _):
    truth = F.one_hot(batch["labels"].clamp(min=0), CLASSES)
    chances = logits.softmax(-1)
    overlap, size = (chances * truth).sum((0, 1)), chances.sum((0, 1)) + truth.sum((0, 1))
    return 1 - ((2 * overlap + 1) / (size + 1)).mean()


def balance(logits, *_):
    rows = logits.flatten(0, 1)
    return (
        F.one_hot(rows.argmax(1), CLASSES).to(rows.dtype).mean(0) * rows.softmax(1).mean(0)
    ).sum()


def contrast(logits, *_):
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))


def pairs(logits, *_):
    better, worse = logits[:, 0, 0].chunk(2)
    return -F.logsigmoid(better - worse).mean()


def if_any(logits, batch, _):
    picked = batch["labels"] == 0
    return logits[picked].square().mean() if picked.any() else logits.sum() * 0


ADDITIVE_TERMS = {
    "mean": lambda z, b, _: F.cross_entropy(z[:, 0], b["classes"]),
    "squares": lambda z, *_: z.square().mean(),
    "sum": lambda z, *_: z.square().sum() / 50,
    "over len": lambda z, *_: z.abs().sum() / len(z),
    "over len, inverted": lambda z, *_: (1 / len(z)) * z.sin().sum(),
    "divided first": lambda z, *_: (z.cos() / len(z)).sum(),
    "tokens": lambda z, b, _: F.cross_entropy(z.flatten(0, 1), b["labels"].flatten()),
    "masked": lambda z, b, _: (by_token(z, b) * mask_of(b)).sum() / mask_of(b).sum(),
    "clamped": lambda z, b, _: by_token(z, b).sum() / mask_of(b).sum().clamp(min=1),
    "int": lambda z, b, _: by_token(z, b).sum() / max(int(mask_of(b).sum()), 1),
    "picked": lambda z, b, _: z[mask_of(b)].square().mean(),
    "normalised mask": lambda z, b, _: (
        by_token(z, b) * (mask_of(b).to(z) / mask_of(b).sum())
    ).sum(),
    "class weights": weigh_classes,
    "loop": lambda z, *_: sum(row.square().mean().sqrt() for row in z) / len(z),
    "penalty": lambda z, _, model: z.mean() + 0.1 * model.head.weight.square().sum(),
}
OTHER_TERMS = {
    "root": lambda z, *_: z.square().mean().sqrt(),
    "smoothed": lambda z, b, _: by_token(z, b).sum() / (mask_of(b).sum() + 1),
    "dice": dice,
    "balance": balance,
    "if any": if_any,
    "contrast": contrast,
    "pairs": pairs,
    "hardest": lambda z, *_: z.square().mean((1, 2)).topk(min(6, len(z))).values.mean(),
    "spread": lambda z, *_: z[:, 0, 0].std(),
    "counted in Python": lambda z, b, _: by_token(z, b).sum() / max(sum(b["lengths"]), 1),
}


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.ModuleList(layers)

    def forward(self, x, ids, replays):
        x = self.stem(x).tanh()
        for layer in self.layers:
            x = x * layer.factors(x, ids, replays) if isinstance(layer, Noise) else layer(x)
        return self.head(x)


class Program:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        self.is_additive = chance.random() < 0.6
        layers = ADDITIVE_LAYERS | ({} if self.is_additive else OTHER_LAYERS)
        self._terms = ADDITIVE_TERMS | ({} if self.is_additive else OTHER_TERMS)
        self.layers = chance.sample(list(layers), chance.randint(0, 3))
        # Each with its factor, and the step from which it counts.
        self.terms = [
            (name, chance.choice([1, 1, 0.5, 1e-3]), index and chance.choice([0, 0, 2]))
            for index, name in enumerate(
                chance.sample(list(self._terms), chance.choice([1, 1, 2, 3]))
            )
        ]
        self.dtype = chance.choice([torch.float64, torch.float64, torch.float32])
        self.model = Model([layers[name]() for name in self.layers]).to(self.dtype)
        self.has_dict, self.pads_from = chance.random() < 0.3, chance.choice([0, 0, 2, 3])
        self.call = chance.choice(["step", "step", "attempts", "backward"])

    def __str__(self):
        return f"{self.layers} {self.terms} {self.dtype} {self.call}, padded from {self.pads_from}"

    def make_batch(self, step):
        chance = self.chance
        samples = chance.choice([8, 12, 16, 20])
        odds = chance.choice([0.1, 0.5, 0.9]) if step >= self.pads_from else 0
        lengths = [
            chance.randrange(TOKENS) if chance.random() < odds else TOKENS for _ in range(samples)
        ]
        lengths[chance.randrange(samples)] = TOKENS
        labels = torch.randint(CLASSES, (samples, TOKENS))
        labels[torch.arange(TOKENS) >= torch.tensor(lengths)[:, None]] = -100
        return {
            "x": torch.randn(samples, TOKENS, WIDTH, dtype=self.dtype),
            "labels": labels,
            "classes": torch.randint(CLASSES, (samples,)),
            "lengths": lengths,
            "ids": list(range(samples)),
        }

    def loss(self, model, batch, step, replays):
        logits = model(batch["x"], batch["ids"], replays)
        terms = {
            name: factor * self._terms[name](logits, batch, model)
            for name, factor, start in self.terms
            if step >= start
        }
        return terms if self.has_dict and not replays else sum(terms.values())

    def run_tuner(self, tuner, batch, step, most):
        calls = [self.chance.choice([0, 0, 0, 2, 5, 9, 14])]

        def loss_fn(rows):
            loss = self.loss(self.model, rows, step, replays=False)
            calls[0] -= 1
            if len(rows["x"]) > most or (calls[0] == 0 and most > 7):
                raise out_of_memory()
            return loss

        if self.call == "step":
            return tuner.step(loss_fn, batch)
        if self.call == "backward":
            for parameter in self.model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            result = tuner.backward(loss_fn, batch)
            assert tuner.update().exact == result.exact
            return result
        attempts = tuner.attempts(batch)
        for part in attempts:
            with part:
                part.backward(loss_fn(part.batch))
        return attempts.result


def check_program(seed):
    """Gives how each of its steps ended."""
    program, endings = Program(seed), []
    model, tolerance = program.model, 1e-9 if program.dtype == torch.float64 else 3e-5
    tuner = batchfit.Tuner(model, torch.optim.SGD(model.parameters(), 0.1), max_wait_seconds=0)
    limits = [program.chance.choice([99, 99, 3, 6]), *[program.chance.choice([2, 3, 4, 5, 9])] * 4]
    for step, most in enumerate(limits):
        batch, plain = program.make_batch(step), copy.deepcopy(model)
        where = f"seed {seed}, step {step}, slices of {most}: {program}"
        try:
            result = program.run_tuner(tuner, batch, step, most)
        except batchfit.GaveUp:
            assert not program.is_additive, f"gave up at {where}"
            return [*endings, "gave up"]
        except (RuntimeError, ValueError):
            # Slices that are not exact, as a last try, may be ones that it cannot run on.
            assert any(name == "pairs" for name, *_ in program.terms), where
            return [*endings, "raised its own error"]
        assert result.exact or not program.is_additive, f"refused at {where}"
        if not result.exact:
            endings.append("said to be inexact")
            continue
        loss = program.loss(plain, batch, step, replays=True)
        loss.backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        found, expected = (
            [each.state_dict(), [getattr(layer, "count", 0) for layer in each.layers]]
            for each in (model, plain)
        )
        torch.testing.assert_close(
            [*found, result.loss],
            [*expected, loss.detach()],
            atol=tolerance,
            rtol=tolerance,
            equal_nan=True,
            msg=lambda text, where=where: f"wrong at {where}: {text}",
        )
        endings.append("exact, in slices" if len(result.slices) > 1 else "exact, whole")
    return endings


def main():
    *first, count = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    endings = Counter()
    for seed in range(sum(first), sum(first) + count):
        try:
            endings.update(check_program(seed))
        except Exception as error:
            endings["failures"] += 1
            print(
                f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:420]}",
                flush=True,
            )
    print(f"{count} programs, whose steps were: {dict(endings)}")
    sys.exit(bool(endings["failures"]))


if __name__ == "__main__":
    main()
