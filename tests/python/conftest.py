import gc
import os
import signal

import pytest
import torch
from capped import build_allocator, install_allocator
from ranks import launch

# So that their failed assertions show the values, as those of a test module do.
pytest.register_assert_rewrite("ddp_support", "lightning_support", "transformers_support")


@pytest.fixture(scope="session")
def allocator_library(tmp_path_factory):
    return build_allocator(tmp_path_factory.mktemp("allocator"))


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
