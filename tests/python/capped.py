"""Real allocation failures on the CPU, for the tests and the benchmarks."""

import ctypes
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils import cpp_extension

FIGURES = ("limit_bytes", "fails_at", "live_bytes", "peak_bytes", "allocations", "refusals")


class Memory(ctypes.Structure):
    """The figures of capped_allocator.cpp, through which every CPU tensor is allocated."""

    _fields_ = [(name, ctypes.c_int64) for name in FIGURES]
    limit_bytes: int
    live_bytes: int
    peak_bytes: int

    @contextmanager
    def room(self, extra_bytes: float) -> Iterator[None]:
        before, self.limit_bytes = self.limit_bytes, self.live_bytes + int(extra_bytes)
        try:
            yield
        finally:
            self.limit_bytes = before

    @contextmanager
    def failing(self, nth: int) -> Iterator[None]:
        self.fails_at = self.allocations + nth
        try:
            yield
        finally:
            self.fails_at = 0

    def need(self, work: Callable[[], object]) -> int:
        """How far above the present level `work` goes."""
        before = self.peak_bytes = self.live_bytes
        work()
        return self.peak_bytes - before


def install_allocator(library: Path) -> Memory:
    install = ctypes.CDLL(str(library)).install_capped_allocator
    install.restype = ctypes.POINTER(Memory)
    # oneDNN allocates through an interface that this allocator does not offer.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    memory: Memory = install().contents
    return memory


def build_allocator(folder: Path) -> Path:
    library = folder / "capped_allocator.so"
    command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", "-o", str(library)]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-I{path}" for path in cpp_extension.include_paths()]
    command += [str(Path(__file__).with_name("capped_allocator.cpp"))]
    command += [f"-L{path}" for path in cpp_extension.library_paths()] + ["-lc10"]
    subprocess.run(command, check=True)
    return library
