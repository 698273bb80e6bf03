"""The test bed: PyTorch's own CUDA allocator, serving CPU tensors from a budget. It is no GPU.

    def program(card, *arguments): ...      # at the top level of a test module
    def test():
        returned = run_on_card(program, *arguments)

Each program gets a process of its own, in which torch.cuda's readings are those of that allocator
and batchfit takes every model for one on cuda:0. scripts/setup-card builds the libraries.
"""

import ctypes
import gc
import logging
import os
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch
from batchfit._inventory import Inventory
from ranks import CONTEXT
from support import ROOT

MIB = 1 << 20
FOLDER = ROOT / "build" / "card"

needs_card = pytest.mark.skipif(
    not (FOLDER / "bridge.so").exists(), reason="needs the test bed of scripts/setup-card"
)


class Budget(ctypes.Structure):
    _names = ("total_bytes", "neighbour_bytes", "used_bytes", "allocations", "may_spill", "spills")
    _fields_ = [(name, ctypes.c_size_t) for name in _names]


class Statistics(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("flushes", "refusals", "allocated_bytes", "peak_bytes", "reserved_bytes")
    ]


class Card:
    def __init__(self, total_mib):
        names = ("runtime.so", "torch/lib/libc10_cuda.so", "bridge.so")
        runtime, _, self._bridge = (ctypes.CDLL(FOLDER / name) for name in names)
        self.budget = Budget.in_dll(runtime, "card_budget")
        self.budget.total_bytes = total_mib * MIB
        self._call("install")
        self._log = BufferingHandler(1 << 30)
        logging.getLogger("batchfit").addHandler(self._log)
        logging.getLogger("batchfit").setLevel(logging.INFO)

    def _call(self, name, *arguments):
        function = getattr(self._bridge, f"card_{name}")
        function.restype = ctypes.c_char_p
        if (message := function(*arguments)) is not None:
            raise RuntimeError(message.decode())

    def said(self, words):
        return [text for record in self._log.buffer if words in (text := record.getMessage())]

    @property
    def statistics(self):
        self._call("read_statistics", ctypes.byref(found := Statistics()))
        return found

    @property
    def free_bytes(self):
        budget = self.budget
        return max(budget.total_bytes - budget.used_bytes - budget.neighbour_bytes, 0)

    def leave(self, own_bytes):
        """A neighbour takes all but so much, as far as that is free."""
        self.budget.neighbour_bytes = self.budget.total_bytes - max(
            min(int(own_bytes), self.budget.total_bytes), self.budget.used_bytes
        )

    def _read_nested(self, _device=None):
        found = self.statistics
        return {
            "num_alloc_retries": found.flushes,
            "allocated_bytes": {
                "all": {"current": found.allocated_bytes, "peak": found.peak_bytes}
            },
            "reserved_bytes": {"all": {"current": found.reserved_bytes}},
        }

    def _read_fraction(self, _device=None):
        self._call("read_fraction", ctypes.byref(fraction := ctypes.c_double()))
        return fraction.value

    def stand_in_for_cuda(self):
        vars(torch.cuda).update(
            memory_stats_as_nested_dict=self._read_nested,
            memory_reserved=lambda _=None: self.statistics.reserved_bytes,
            mem_get_info=lambda _=None: (self.free_bytes, self.budget.total_bytes),
            get_device_properties=lambda _: SimpleNamespace(total_memory=self.budget.total_bytes),
            get_per_process_memory_fraction=self._read_fraction,
            set_per_process_memory_fraction=lambda share, _=None: self._call(
                "set_fraction", ctypes.c_double(share)
            ),
            reset_peak_memory_stats=lambda _=None: self._call("reset_peak"),
            empty_cache=lambda: self._call("empty_cache"),
            synchronize=lambda _=None: None,
            get_rng_state=lambda _: None,
            set_rng_state=lambda *_: None,
            is_current_stream_capturing=lambda: False,
        )
        Inventory.accelerators = lambda _: [torch.device("cuda", 0)]


def _run(program, arguments, total_mib, settings):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    # Sharing segments with other processes would need NVIDIA's management library.
    os.environ["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"
    # The allocator prints a line for each allocation that fails.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.freeze()
    card = Card(total_mib)
    card.stand_in_for_cuda()
    return program(card, *arguments)


def run_on_card(program, *arguments, total_mib=1024, settings=""):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_run, program, arguments, total_mib, settings).result()
