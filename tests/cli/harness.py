"""Runs the command as a user does, on journals that are written from the schema."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = os.environ["COMMAND_UNDER_TEST"].split("|")
"""After its emulator, if it has one."""
EPOCH = 1_800_000_000
MEMORY = {"free_bytes": 3 << 30, "total_bytes": 8 << 30, "held_bytes": 1 << 30}
LEVELS = {"recompute": 8, "offload": 1, "spill": 1}
OFFERING = {
    "options": {"remedies": "all"},
    "offers": [
        {"name": "recompute", "cost_permille": 400, "flags": 1, "unit": "blocks"},
        {"name": "offload", "cost_permille": 500, "flags": 1, "unit": "levels"},
        {"name": "spill", "cost_permille": 250, "flags": 2, "unit": "levels"},
    ],
}


class Run:
    """One tuner's lines. A committed step takes a second, and a failed attempt a quarter."""

    def __init__(self, run="a", time=EPOCH, **start):
        self.run, self.time, self.steps, self.lines, self.indices = run, time, 0, [], {}
        self.offered = {offer["name"]: LEVELS[offer["name"]] for offer in start.get("offers", [])}
        self.write("start", **{"library": "0.1.0", "host": "c", "pid": 1, "options": {}, **start})

    def write(self, event, **fields):
        common = {"v": 1, "event": event, "run": self.run, "time": self.time, "steps": self.steps}
        self.lines.append(common | fields)
        return self

    def advance(self, name, steps):
        self.indices[name] = self.indices.get(name, 0) + steps
        return {"name": name, "index": self.indices[name]}

    def quiet(self, steps, slice=256, name="train", size=128, memory=MEMORY, **summary):
        self.steps += steps
        self.time += steps
        job = self.advance(name, steps) | summary
        return self.write("summary", **job, samples=256, size=size, slice=slice, memory=memory)

    def step(self, *faults, slice=256, status="ok", name="train", size=128, memory=MEMORY, **end):
        """Each fault is a dict of the fields that matter. With no status the step never ends."""
        job = self.advance(name, 1)
        plan = {"slice": 256, "slices": 1} | ({"offered": self.offered} if self.offered else {})
        self.write("step", **job, samples=256, size=size, **plan, memory=memory)
        for fault in faults:
            self.time += 0.25
            usual = {"slice": 256, "move": "retry", "lost_seconds": 0.25, "memory": memory}
            self.write("fault", **job | usual | {"cause": "unknown", "detail": ""} | fault)
            self.time += fault.get("wait_seconds", 0)
        if status == "ok":
            self.steps += 1
            self.time += 1
        waited = sum(fault.get("wait_seconds", 0) for fault in faults)
        end = {"samples": 256, "status": status, "slice": slice, "waited_seconds": waited} | end
        return self.write("end", **job | end) if status else self

    def stop(self):
        return self.write("stop")


def encode(lines):
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def eventful_night():
    first = Run("first", host="pytorch")
    first.step({"cause": "large_slice", "detail": "early"}, slice=128).quiet(99, 128)
    first.step({"probe": True, "cause": "large_slice"}, slice=128)
    first.step({"drill": True, "cause": "drill"}, slice=64)
    first.write("leak", name="train", index=102, bytes_per_step=4096, detail="4 KiB a step")
    waits = {"cause": "leak", "move": "wait", "wait_seconds": 2}
    first.step(waits, {"cause": "leak", "detail": "late"}, status="skipped", message="no room")
    first.quiet(10, name="eval").step({"cause": "large_slice", "detail": "last"}, status=None)
    second = Run("second", EPOCH + 1000).write("kill", name="train", size=128, slice=64)
    second.quiet(50, 32).step({"cause": "sunspots"}, status="gave_up", message="the end").stop()
    return first.lines + second.lines


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def file(self, content, name="run.jsonl"):
        content = encode(content) if isinstance(content, list) else content
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def batchfit(self, *words, code=0, stdin=b"", stdout=subprocess.PIPE, **variables):
        # By default a sanitiser exits with 1, as a refusal does.
        variables |= {"ASAN_OPTIONS": "exitcode=99", "UBSAN_OPTIONS": "exitcode=99"}
        done = subprocess.run(
            [*COMMAND, *words],
            input=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=self.folder,
            env=os.environ | variables,
        )
        self.assertEqual(done.returncode, code, done.stderr)
        return (done.stderr if code else done.stdout).decode()

    def as_json(self, *words, **keywords):
        return json.loads(self.batchfit(*words, "--json", **keywords), parse_constant=self.fail)

    def report(self, content):
        return self.as_json("report", self.file(content))

    def assert_has(self, found, **expected):
        self.assertEqual({key: found[key] for key in expected}, expected)
