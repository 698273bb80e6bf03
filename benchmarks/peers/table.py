"""Every tool through every scenario."""

import dataclasses
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import frameworks
import loops
from runner import Outcome, Runner
from scenarios import SCENARIOS, Scenario
from workload import Task

Tool = Callable[[Task], Any]

PEERS: dict[str, tuple[str, Tool]] = {
    "accelerate": ("accelerate", partial(frameworks.with_accelerate, resumes=True)),
    "accelerate, restarting": ("accelerate", partial(frameworks.with_accelerate, resumes=False)),
    "Trainer": ("transformers", frameworks.with_trainer),
    "Lightning": ("lightning", frameworks.with_lightning),
    "Composer": ("composer", frameworks.with_composer),
}


def installed_peers(device: str, ranks: int = 1) -> dict[str, Tool]:
    """Composer's automatic mode needs a GPU, and its own launcher for several."""
    return {
        name: tool
        for name, (package, tool) in PEERS.items()
        if importlib.util.find_spec(package)
        and (name != "Composer" or (device, ranks) == ("cuda", 1))
    }


def _without_limits(scenario: Scenario) -> Scenario:
    return dataclasses.replace(scenario, room=None, squeezed_room=None, starves_an_update=False)


def _calibrate(runner: Runner, scenario: Scenario) -> Runner:
    """Gives a runner that knows what training needs."""
    ordinary = dataclasses.replace(
        _without_limits(scenario), has_long_sample=False, evaluation_batches=0, stops_after=2
    )
    least, whole = (
        runner.run(partial(loops.by_hand, slices=k), ordinary).peak_bytes
        for k in (runner.shape.batch, 1)
    )
    return dataclasses.replace(runner, needs=(least, whole))


def cost_of_checks(runner: Runner) -> float:
    """The time under a fixed cap, over that with exact="off"."""
    scenario = SCENARIOS["cap"]
    outcome = _calibrate(runner, scenario).run(partial(loops.in_turns, choices=[]), scenario)
    return float(outcome.returned[1])


def _choose_by_hand(runner: Runner, scenario: Scenario) -> list[int]:
    """The fewest slices that get through, and the next two numbers that divide the batch."""
    batch = runner.shape.batch
    fewest = next(
        slices
        for slices in range(1, batch + 1)
        if runner.run(partial(loops.by_hand, slices=slices), scenario).failure is None
    )
    return [fewest, *[k for k in range(fewest + 1, batch + 1) if batch % k == 0][:2]]


def _describe(outcome: Outcome, reference: Outcome, ratio: float) -> str:
    if outcome.failure is not None:
        return f"no: {outcome.failure} | | | | |"
    batch, lost, repeated = outcome.counts
    distance = (outcome.weights - reference.weights).norm() / (
        reference.weights - reference.start
    ).norm()
    return f"yes | {batch} | {lost} / {repeated} | {distance:.0e} | {ratio:.2f} |"


def compare(runner: Runner, scenario: Scenario, repeats: int) -> Any:
    """Prints the rows. Gives the figures that the scenario has targets for."""
    runner = _calibrate(runner, scenario)
    reference = runner.run(loops.plain, _without_limits(scenario))
    # No number of slices helps an update, so the hand-chosen run is spared that fault.
    spared = dataclasses.replace(scenario, starves_an_update=False)
    choices = _choose_by_hand(runner, spared)
    tools: dict[str, Tool] = {"plain loop": loops.plain, "batchfit": loops.with_batchfit}
    tools |= installed_peers(runner.shape.device, scenario.ranks)
    tools["halve, never grow"] = loops.halving
    runs: dict[str, list[Outcome]] = {name: [] for name in tools}
    by_hand: dict[int, list[float]] = {slices: [] for slices in choices}
    for _ in range(repeats):
        for slices, seconds in by_hand.items():
            seconds.append(runner.run(partial(loops.by_hand, slices=slices), spared).seconds)
        for name, tool in tools.items():
            if not any(outcome.failure for outcome in runs[name]):
                runs[name].append(runner.run(tool, scenario))
    best, slices = min((statistics.median(seconds), k) for k, seconds in by_hand.items())
    ratios = {
        name: statistics.median(o.seconds for o in each) / best for name, each in runs.items()
    }
    title = f"**{scenario.title}**, {runner.shape.device}"
    print(
        f"| {title} | by hand: {slices} x {runner.shape.batch / slices:.0f} | | | | {best:.1f} s |"
    )
    for name, each in runs.items():
        print(f"| {name} | {_describe(each[-1], reference, ratios[name])}", flush=True)
    if scenario.squeezed_room is not None:
        return runs["batchfit"][-1].late_steps
    if scenario is SCENARIOS["cap"]:
        return runner.run(partial(loops.in_turns, choices=choices), scenario).returned
    return None
