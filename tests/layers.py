"""Fails if C files, or their folders, depend on each other in a cycle, or core on a sibling.

A header and the source file of the same name count as one module."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SEARCHED = [ROOT / "runtime", ROOT / "tools/batchfit", ROOT]


def includes(path):
    for name in re.findall(r'^#include "(.+\.h)"', path.read_text(), re.MULTILINE):
        yield next(found for base in (path.parent, *SEARCHED) if (found := base / name).exists())


def check(edges, group):
    graph = TopologicalSorter()
    for user, used in edges:
        if group(user) != group(used):
            graph.add(group(user), group(used))
    try:
        graph.prepare()
    except CycleError as error:
        sys.exit("a cycle: " + " < ".join(str(each.relative_to(ROOT)) for each in error.args[1]))


files = [
    path
    for top in ("runtime", "tools", "bindings", "kernels")
    for path in (ROOT / top).rglob("*.[ch]")
]
edges = [(path, used.resolve()) for path in files for used in includes(path)]
assert len(edges) > 100
check(edges, lambda path: path.with_suffix(""))
check([edge for edge in edges if ROOT / "runtime" in edge[0].parents], lambda path: path.parent)
for user, used in edges:
    if user.parent == ROOT / "runtime/core" != used.parent:
        sys.exit(f"{user.name} includes {used.name}, but core must include nothing from outside")
