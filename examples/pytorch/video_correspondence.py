"""Learns to follow points from one noisy frame to the next, without being told the motion.

A batch has four tensors and the loss has two terms. The affinity of every point with every other
is what fills the memory, and would otherwise force the batch down from 36.
"""

from typing import NamedTuple

import batchfit
import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 24


class Clips(NamedTuple):
    """The model sees the grey frames. The colours, at half the size, are only for the loss."""

    first: Tensor
    second: Tensor
    first_colours: Tensor
    second_colours: Tensor


def pan(frames: Tensor, shifts: Tensor) -> Tensor:
    return torch.stack([x.roll(s.tolist(), (1, 2)) for x, s in zip(frames, shifts, strict=True)])


def draw_clips(images: Tensor, count: int) -> tuple[Clips, Tensor]:
    """The camera pans over four tinted garments. Also gives the motion, for the test."""
    garments = images[torch.randint(len(images), (count, 4))][..., 2:-2, 2:-2]
    tinted = garments * torch.rand(count, 4, 3, 1, 1).mul(4).softmax(2) * 3
    first = torch.cat([torch.cat(row.unbind(1), 3) for row in tinted.chunk(2, 1)], 2)
    shifts = torch.randint(-6, 7, (count, 2))
    frames = first, pan(first, 2 * shifts)
    greys = [x.mean(1, keepdim=True) + 0.2 * torch.randn_like(x[:, :1]) for x in frames]
    return Clips(*greys, *[F.avg_pool2d(x, 2) for x in frames]), shifts


def affinity(clips: Clips) -> Tensor:
    first, second = (F.normalize(model(x.to(args.device)).flatten(2)) for x in clips[:2])
    return (20 * first.mT) @ second


def losses(clips: Clips) -> dict[str, Tensor]:
    scores = affinity(clips)
    onward, back = scores.softmax(2), scores.softmax(1)
    first, second = (x.to(args.device).flatten(2).mT for x in clips[2:])
    return {
        # A point that is followed onward and back again should come home.
        "cycle": -0.1 * (onward * back).sum(2).add(1e-9).log().mean(),
        "colour": 10 * F.mse_loss(onward @ second, first),
    }


args = common.parse_arguments(__doc__, batch=36, steps=80, test_samples=500)
images, _ = common.load_fashion_mnist(args.data, "train")
test_images, _ = common.load_fashion_mnist(args.data, "t10k")
test, test_shifts = draw_clips(test_images, args.test_samples)

# Padding with zeros would tell each point where it is, and the cycle would close without looking.
model = nn.Sequential(
    nn.Conv2d(1, 16, 5, stride=2, padding=2, padding_mode="circular"),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, dilation=3, padding=3, padding_mode="circular"),
).to(args.device)
tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters(), 5e-3))
common.cap_memory(args)

for step in range(args.steps):
    # Each tensor of the named tuple is cut alike, and each term comes back for the whole batch.
    result = tuner.step(losses, draw_clips(images, args.batch)[0])
    if step % 25 == 0:
        terms = ", ".join(f"{name} {term:.3f}" for name, term in result.losses.items())
        print(f"step {step}: {terms}, slices {result.slices}")

matches = tuner.map(lambda clips: affinity(clips).argmax(2), test)
points = torch.arange(SIDE * SIDE).view(1, SIDE, SIDE).expand(len(matches), 1, -1, -1)
is_right = matches == pan(points, -test_shifts).flatten(1)
is_garment = test.first_colours.mean(1).flatten(1) > 0.1
common.report(tuner, "share of points tracked", is_right[is_garment].float().mean().item())
