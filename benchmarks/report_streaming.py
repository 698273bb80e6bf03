"""Time and peak memory of `batchfit report --html` at 100,000 and 1,000,000 events.

Usage: python benchmarks/report_streaming.py build/bin/batchfit
Fails unless time is linear, memory is flat and the page is under 2 MB. Needs GNU time, since a
child of Python starts with Python's peak memory.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

SIZES = (100_000, 1_000_000)
ROUNDS = 3
CAUSES = ("large_slice", "other_process", "outlier_input", "leak")


def events(steps_per_run: int, names: int) -> Iterator[dict[str, object]]:
    """Every step meets a fault, and no run stops."""
    chance = random.Random(0)
    for step in count():
        run, index = divmod(step, steps_per_run)
        line = {"v": 1, "run": f"{run:016x}", "time": 1.8e9 + step, "steps": index}
        if index == 0:
            yield line | {"event": "start", "host": "c"}
        line |= {"name": f"job {step % names}", "index": index + 1}
        memory = {"free_bytes": chance.randrange(1 << 33), "total_bytes": 1 << 34}
        yield line | {"event": "step", "samples": 256, "size": 128, "slice": 256, "memory": memory}
        cause = {"cause": chance.choice(CAUSES), "detail": "a sentence with its numbers"}
        yield line | {"event": "fault", "lost_seconds": 0.1, "memory": memory} | cause
        yield line | {"event": "end", "status": "ok", "slice": chance.randint(1, 128)}


def measure(command: str, journal: Path) -> tuple[float, float, int]:
    """Processor seconds, peak MiB, and bytes of the page."""
    words = ["time", "--format=%U %S %M", command, "report", str(journal), "--html", "-"]
    done = subprocess.run(words, capture_output=True, check=True)
    user, system, peak_kib = map(float, done.stderr.split())
    return user + system, peak_kib / 1024, len(done.stdout)


def compare(command: str, folder: Path, title: str, steps_per_run: int, names: int) -> bool:
    journals = [folder / f"{size}.jsonl" for size in SIZES]
    for size, journal in zip(SIZES, journals, strict=True):
        with journal.open("w") as file:
            lines = islice(events(steps_per_run, names), size)
            file.writelines(json.dumps(line) + "\n" for line in lines)
    rounds = [[measure(command, journal) for journal in journals] for _ in range(ROUNDS)]
    small, large = (min(each[i] for each in rounds) for i in range(len(SIZES)))
    time_ratio, memory_ratio = large[0] / small[0], large[1] / small[1]
    print(
        f"| {title} | {small[0]:.2f}, {large[0]:.2f} | {time_ratio:.1f} "
        f"| {small[1]:.1f}, {large[1]:.1f} | {memory_ratio:.2f} "
        f"| {small[2] / 1000:.0f}, {large[2] / 1000:.0f} |"
    )
    return time_ratio < 12.5 and memory_ratio < 1.15 and max(small[2], large[2]) < 2_000_000


def main() -> int:
    if len(sys.argv) != 2:
        print(__doc__, file=sys.stderr)
        return 2
    print("| journal | seconds | ratio | peak MiB | ratio | page kB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        met = [
            compare(sys.argv[1], Path(folder), "one run, one job", 10**9, 1),
            compare(sys.argv[1], Path(folder), "a new run and job every step", 1, 10**9),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
