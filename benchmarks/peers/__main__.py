"""batchfit beside the alternatives, and against its targets. It uses a GPU if there is one.

Fails if a target is missed.
"""

import argparse
import dataclasses
import importlib.metadata
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "python"))

import overhead
import table
import torch
from capped import build_allocator
from runner import Runner
from scenarios import SCENARIOS
from workload import Shape

SHAPES = {"cpu": Shape(64, 32, 96, "cpu"), "cuda": Shape(256, 48, 1024, "cuda")}


def report(target: str, figure: str, is_met: bool) -> bool:
    print(f"| {target} | {figure} | {'met' if is_met else 'missed'} |", flush=True)
    return is_met


def check_overhead(device: str, library: Path) -> list[bool]:
    resnet = overhead.of_resnet(device)
    share = resnet.own_seconds / resnet.plain_seconds
    low, high = resnet.interval
    own = f"; batchfit's own code takes {share:.2%}" if device == "cpu" else ""
    added = overhead.peers_seconds(Runner(Shape(8, 4, 16, device), library))
    figures = ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in added.items())
    alone = overhead.of_small_model(device).added_seconds
    few, many = (overhead.with_tensors(count, device).own_seconds for count in (100, 10_000))
    return [
        report(
            "ResNet-18: at most 1.01 times the plain loop",
            f"{resnet.ratio:.4f} ({low:.4f} to {high:.4f}){own}",
            high <= 1.01,
        ),
        report(
            "a small model: adds less than any peer",
            f"ms: {figures}",
            min(added.values()) == added["batchfit"],
        ),
        report("a 2-layer MLP: adds at most 0.1 ms", f"{alone * 1e3:.3f} ms", alone <= 1e-4),
        report(
            "100 times the tensors: at most 100 times the cost",
            f"{few * 1e3:.2f} ms to {many * 1e3:.1f} ms, {many / few:.0f} times",
            many <= 100 * few,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python benchmarks/peers", description=__doc__)
    parts = [*SCENARIOS, "checks", "overhead"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--repeats", type=int, default=3, help="times are medians of this many runs"
    )
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    packages = ["torch", "accelerate", "transformers", "lightning"]
    packages += ["mosaicml"] if "Composer" in table.installed_peers(device) else []
    print(*(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ")
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU, one thread a process", "\n")

    with tempfile.TemporaryDirectory() as folder:
        library = build_allocator(Path(folder))
        print(
            "| tool | finished | batch | lost / repeated | distance | time |\n" + "|---" * 6 + "|"
        )
        found = {}
        for name, scenario in SCENARIOS.items():
            place = device if torch.cuda.device_count() >= scenario.ranks else "cpu"
            if name in arguments.only:
                found[name] = table.compare(
                    Runner(SHAPES[place], library), scenario, arguments.repeats
                )

        print("\n| target | measured | |\n|---|---|---|")
        met = []
        if "cap" in found:
            for ratio, other in zip(found["cap"], ("by hand", "without checks"), strict=True):
                target = f"a fixed cap: at most 1.03 times {other}"
                met.append(report(target, f"{ratio:.3f}", ratio <= 1.03))
        if "checks" in arguments.only:
            wide = dataclasses.replace(SHAPES[device], width=4 * SHAPES[device].width)
            ratio = table.cost_of_checks(Runner(wide, library))
            target = "the same with a model four times as wide"
            met.append(report(target, f"{ratio:.3f}", ratio <= 1.03))
        if (steps := found.get("squeeze")) is not None:
            readings = "with" if device == "cuda" else "without"
            met.append(
                report(
                    "back within 20 steps of a squeeze",
                    f"{steps}, {readings} readings",
                    steps <= 20,
                )
            )
        if "overhead" in arguments.only:
            met += check_overhead(device, library)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
