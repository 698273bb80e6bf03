"""Builds examples/libtorch and tests/libtorch against an installed batchfit, and runs them."""

import difflib
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT
from test_classify import MESSAGES

EXAMPLE = ROOT / "examples/libtorch"
# The whole batch needs three activations of 64 MiB at once.
ROOM_BYTES = 96 << 20


def run(*command, **keywords):
    # Each further thread has a stack, which counts against the cap.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=900, **keywords
    )


def succeed(*command, **keywords):
    done = run(*command, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(folder):
    library, prefix, programs = folder / "library", folder / "prefix", folder / "programs"
    succeed("cmake", "-S", ROOT, "-B", library, "-DCMAKE_BUILD_TYPE=Debug", "-DBATCHFIT_CUDA=OFF")
    succeed("cmake", "--build", library, "--target", "batchfit")
    succeed("cmake", "--install", library / "runtime", "--prefix", prefix)
    # conda-forge's LibTorch needs the libraries of its environment, libstdc++ among them.
    flags = [
        f"-DCMAKE_PREFIX_PATH={prefix};{sys.prefix};{torch.utils.cmake_prefix_path}",
        f"-DCMAKE_EXE_LINKER_FLAGS=-L{sys.prefix}/lib -Wl,-rpath,{sys.prefix}/lib",
    ]
    # It reads LibTorch's headers in half of GCC's time.
    if shutil.which("clang++-14"):
        flags.append("-DCMAKE_CXX_COMPILER=clang++-14")
    succeed("cmake", "-S", ROOT / "tests/libtorch", "-B", programs, *flags)
    succeed("cmake", "--build", programs)
    return programs


def check_messages(test_torch):
    cases = [(kind, message) for kind, messages in MESSAGES.items() for message in messages]
    # A C++ program meets no Python traceback.
    cases = [case for case in cases if not case[1].startswith("Traceback")]
    messages = [message for _, message in cases]
    kinds = succeed(test_torch, "classify", input="\0".join(messages)).stdout.split()
    assert list(zip(kinds, messages, strict=True)) == cases


def load_weights(path):
    return [parameter.detach() for parameter in torch.jit.load(path).parameters()]


def check_example(programs, folder):
    status = succeed(programs / "test_torch", "status").stdout
    (idle_kib,) = re.findall(r"VmData:\s*(\d+)", status)
    capped = ["prlimit", f"--data={(int(idle_kib) << 10) + ROOM_BYTES}"]
    plain, sliced = programs / "example/plain", programs / "example/sliced"

    crashed = run(*capped, plain)
    assert crashed.returncode == 1 and "can't allocate memory" in crashed.stderr, crashed.stderr
    succeed(plain, folder / "plain.pt")
    assert "retrying as" in succeed(*capped, sliced, folder / "capped.pt").stderr
    expected = load_weights(folder / "plain.pt")
    assert len(expected) == 4
    # One step moves a weight by up to 1e-3.
    torch.testing.assert_close(load_weights(folder / "capped.pt"), expected, rtol=0, atol=1e-5)


# It is one test, so that no second worker builds the programs again.
@pytest.mark.slow
@pytest.mark.skipif(
    torch.version.cuda and not shutil.which("nvcc"), reason="this LibTorch needs the CUDA Toolkit"
)
@pytest.mark.filterwarnings("ignore:`torch.jit.load` is")
def test_libtorch_programs_pass_and_the_example_survives_a_real_cap(tmp_path):
    programs = build(tmp_path)
    succeed(programs / "test_torch")
    check_messages(programs / "test_torch")
    check_example(programs, tmp_path)


def test_the_example_differs_from_the_plain_loop_by_ten_lines_at_most():
    plain, sliced = ((EXAMPLE / name).read_text() for name in ("plain.cpp", "sliced.cpp"))
    lines = difflib.ndiff(plain.splitlines(), sliced.splitlines())
    assert 0 < sum(line[0] in "+-" for line in lines) <= 10


def test_the_manuals_excerpts_are_from_programs_that_run():
    sources = [*EXAMPLE.glob("*.cpp"), EXAMPLE / "CMakeLists.txt"]
    sources.append(ROOT / "tests/libtorch/test_torch.cpp")
    known = {line.strip() for path in sources for line in path.read_text().splitlines()}
    _, manual = (ROOT / "docs/cpp.md").read_text().split("\n## LibTorch\n")
    manual += (ROOT / "README.md").read_text()
    blocks = re.findall(r"^```(?:cpp|cmake|diff)\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    quoted = {line.lstrip("+- ") for block in blocks for line in block.splitlines()}
    assert quoted and quoted - known == set()
