"""A step under each remedy, beside the same thing set up by hand in the same run.

Usage: python benchmarks/remedies.py [--rounds N] [NAME ...]
It uses CUDA if there is a GPU. The target for each ratio is 1.05 or less.
"""

import argparse
import copy
import math
import mmap
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import batchfit
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TARGET = 1.05
WARM_UP_ROUNDS = 3

Step = Callable[[], None]


def transformer() -> tuple[nn.Sequential, torch.Tensor]:
    """Activations take most of its memory."""
    width, shape = (1024, (8, 1024)) if HAS_GPU else (256, (2, 256))
    layers = [
        nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu", batch_first=True)
        for _ in range(6)
    ]
    return nn.Sequential(*layers).to(DEVICE), torch.randn(*shape, width, device=DEVICE)


def wide_layers() -> tuple[nn.Sequential, torch.Tensor]:
    """Weights and the optimizer take most of its memory, and much of its time."""
    width = 4096 if HAS_GPU else 768
    layers = [layer for _ in range(12) for layer in (nn.Linear(width, width), nn.LayerNorm(width))]
    return nn.Sequential(*layers).to(DEVICE), torch.randn(32, width, device=DEVICE)


def loss_of(output: torch.Tensor) -> torch.Tensor:
    return output[..., 0].square().mean()


def adamw(parameters: Any, **settings: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-5, **settings)


def loop(forward: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        loss_of(forward()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def recompute_by_hand(model: nn.Sequential, batch: torch.Tensor) -> Step:
    def forward() -> torch.Tensor:
        x = batch
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    return loop(forward, adamw(model.parameters()))


def offload_by_hand(model: nn.Sequential, batch: torch.Tensor) -> Step:
    """As `save_on_cpu(pin_memory=True)` does, or to a file, and in both cases not the weights."""
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def to_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
        device = tensor.device
        return lambda: host.to(device, non_blocking=True)

    def to_file(tensor: torch.Tensor, file: Any) -> Callable[[], torch.Tensor]:
        offset, shape, dtype = file.tell(), tensor.shape, tensor.dtype
        file.write(tensor.detach().contiguous().numpy())

        def read() -> torch.Tensor:
            back = torch.empty(shape, dtype=dtype)
            os.preadv(file.fileno(), [back.numpy()], offset)  # type: ignore[list-item, unused-ignore]
            return back

        return read

    def step() -> None:
        with tempfile.TemporaryFile(buffering=0) as file:

            def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
                if tensor.untyped_storage().data_ptr() in weights or tensor.device != batch.device:
                    return tensor.detach
                return to_host(tensor) if HAS_GPU else to_file(tensor, file)

            with saved_tensors_hooks(pack, lambda fetch: fetch()):
                plain()

    plain = loop(lambda: model(batch), adamw(model.parameters()))
    return step


def in_file(tensor: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryFile() as file:
        file.truncate(tensor.nbytes)
        mapping = mmap.mmap(file.fileno(), tensor.nbytes)
    return torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def offload_optimizer_by_hand(model: nn.Sequential, batch: torch.Tensor) -> Step:
    """The state lies in mapped files, or in pinned memory with one optimizer for each parameter."""
    moments = ("exp_avg", "exp_avg_sq")
    parameters = list(model.parameters())
    optimizers = [adamw([p]) for p in parameters] if HAS_GPU else [adamw(parameters)]
    loss_of(model(batch)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
        for state in optimizer.state.values():
            for name in moments:
                state[name] = state[name].cpu().pin_memory() if HAS_GPU else in_file(state[name])
    if not HAS_GPU:
        return loop(lambda: model(batch), optimizers[0])

    def step() -> None:
        loss_of(model(batch)).backward()
        for parameter, optimizer in zip(parameters, optimizers, strict=True):
            state = optimizer.state[parameter]
            homes = {name: state[name] for name in moments}
            state.update({name: home.cuda(non_blocking=True) for name, home in homes.items()})
            optimizer.step()
            optimizer.zero_grad()
            for name, home in homes.items():
                state[name] = home.copy_(state[name], non_blocking=True)

    return step


def single_tensor_update_by_hand(model: nn.Sequential, batch: torch.Tensor) -> Step:
    return loop(lambda: model(batch), adamw(model.parameters(), foreach=False))


CASES = {
    "single_tensor_update": (wide_layers, single_tensor_update_by_hand, {"foreach": True}),
    "recompute": (transformer, recompute_by_hand, {}),
    "offload": (transformer, offload_by_hand, {}),
    "offload_optimizer": (wide_layers, offload_optimizer_by_hand, {}),
}


def through_tuner(name: str, model: nn.Module, batch: torch.Tensor, **settings: Any) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "always.lua")
        policy.write_text(
            f'return {{ plan = function() return {{ remedies = {{ "{name}" }} }} end }}'
        )
        tuner = batchfit.Tuner(model, adamw(model.parameters(), **settings), policy=policy)

    def step() -> None:
        result = tuner.step(lambda part: loss_of(model(part)), batch)
        if list(result.remedies) != [name] or result.attempts != 1:
            raise RuntimeError(f"a step did not run under {name} alone: {result}")

    return step


def measure_seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def compare(name: str, rounds: int) -> str:
    """The median ratio over rounds that run both in random order, and its 95% interval."""
    make, by_hand, settings = CASES[name]
    model, batch = make()
    steps = [by_hand(copy.deepcopy(model), batch), through_tuner(name, model, batch, **settings)]
    order = random.Random(0)
    turns = [
        {which: measure_seconds(steps[which]) for which in order.sample([0, 1], 2)}
        for _ in range(WARM_UP_ROUNDS + rounds)
    ][WARM_UP_ROUNDS:]
    ratios = sorted(turn[1] / turn[0] for turn in turns)
    # The number of ratios below the true median is binomial, whatever their distribution.
    outside = max(int((rounds - 1.96 * math.sqrt(rounds)) / 2), 1)
    ratio, hand_ms = statistics.median(ratios), statistics.median(t[0] for t in turns) * 1e3
    interval = f"{ratios[outside - 1]:.3f} to {ratios[-outside]:.3f}"
    verdict = "met" if ratio <= TARGET else "missed"
    return f"| `{name}` | {hand_ms:.0f} | {ratio:.3f} | {interval} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12 if HAS_GPU else 60)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"there is no remedy {min(unknown)}; choose from {', '.join(CASES)}")
    if arguments.rounds < 6:
        parser.error("an interval takes 6 rounds or more")
    torch.manual_seed(0)
    if not HAS_GPU:
        torch.set_num_threads(1)
    place = torch.cuda.get_device_name() if HAS_GPU else "the CPU, one thread"
    print(f"PyTorch {torch.__version__} on {place}, {arguments.rounds} rounds")
    print(f"| remedy | by hand, ms | ratio | 95% interval | target of {TARGET} |")
    print("|---|---|---|---|---|")
    for name in arguments.names or CASES:
        print(compare(name, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
