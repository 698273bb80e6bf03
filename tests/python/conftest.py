import ctypes
import gc
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from ranks import launch
from torch.utils import cpp_extension

FIGURES = ("limit_bytes", "fails_at", "live_bytes", "peak_bytes", "allocations", "refusals")


class Memory(ctypes.Structure):
    """The figures of capped_allocator.cpp, through which every CPU tensor is allocated."""

    _fields_ = [(name, ctypes.c_int64) for name in FIGURES]

    @contextmanager
    def room(self, extra_bytes):
        before, self.limit_bytes = self.limit_bytes, self.live_bytes + int(extra_bytes)
        try:
            yield
        finally:
            self.limit_bytes = before

    @contextmanager
    def failing(self, nth):
        self.fails_at = self.allocations + nth
        try:
            yield
        finally:
            self.fails_at = 0

    def need(self, work):
        """How far above the present level `work` goes."""
        before = self.peak_bytes = self.live_bytes
        work()
        return self.peak_bytes - before


def install_allocator(library):
    install = ctypes.CDLL(str(library)).install_capped_allocator
    install.restype = ctypes.POINTER(Memory)
    # oneDNN allocates through an interface that this allocator does not offer.
    torch.backends.mkldnn.enabled = False
    return install().contents


@pytest.fixture(scope="session")
def allocator_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("allocator") / "capped_allocator.so"
    command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", "-o", library]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-I{path}" for path in cpp_extension.include_paths()]
    command += [Path(__file__).with_name("capped_allocator.cpp")]
    command += [f"-L{path}" for path in cpp_extension.library_paths()] + ["-lc10"]
    subprocess.run(command, check=True)
    return library


@pytest.fixture(scope="session")
def allocator(allocator_library):
    return install_allocator(allocator_library)


@pytest.fixture
def run_ranks(allocator_library, tmp_path_factory):
    """See ranks.py."""
    return lambda *arguments, **keywords: launch(
        allocator_library, tmp_path_factory.mktemp("ranks"), *arguments, **keywords
    )


@pytest.fixture
def memory(allocator):
    gc.collect()
    return allocator


@pytest.fixture(autouse=True)
def _steady_start(monkeypatch):
    for name in os.environ:
        if name.startswith("BATCHFIT_"):
            monkeypatch.delenv(name)
    # A shell makes a job in the background ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Each real fault runs the cycle collector, which need not go through the libraries again.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()
