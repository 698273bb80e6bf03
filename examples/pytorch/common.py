"""What the examples share: their flags, Fashion-MNIST, and a cap on memory."""

import argparse
import atexit
import ctypes
import gc
import gzip
import math
import os
import re
import resource
import struct
import sys
import zlib
from pathlib import Path

# MKL would keep a buffer for each shape that it has multiplied, and those use up a cap.
os.environ["MKL_DISABLE_FAST_MM"] = "1"

import batchfit
import torch
from plain import PlainLoop
from torch import Tensor

CLASSES = 10
TEXT = "/usr/share/games/fortunes/literature", "texts, parted by % lines or else by empty ones"

# The numbers that glibc's malloc.h gives to these settings of mallopt.
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


def parse_arguments(
    about: str | None,
    batch: int,
    steps: int,
    test_samples: int,
    cap_mib: int = 64,
    **inputs: tuple[str, str],
) -> argparse.Namespace:
    """Each of `inputs` is a flag's default and help. With none, the input is Fashion-MNIST."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--plain", action="store_true", help="train without batchfit")
    add("--cap-mib", type=int, default=cap_mib, help="memory to train in; 0 for no cap")
    add("--batch", type=int, default=batch, help="samples in a step")
    add("--steps", type=int, default=steps, help="0 tests the untrained model")
    add("--test-samples", type=int, default=test_samples, help="samples in the final test")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto prefers a GPU")
    inputs = inputs or {"data": ("/usr/share/datasets/fashion-mnist", "Fashion-MNIST's folder")}
    for name, (default, meaning) in inputs.items():
        add(f"--{name}", default=default, help=meaning)
    args = parser.parse_args()

    for name, least in {"cap_mib": 0, "batch": 1, "steps": 0, "test_samples": 16}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if args.device == "cpu":
        # DataParallel would take any GPU that it can see.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; use --device cpu")
    args.device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.plain:
        vars(batchfit)["Tuner"] = PlainLoop
    torch.manual_seed(0)
    return args


def _read_idx(path: Path, *sides: int) -> Tensor:
    content = bytearray(gzip.decompress(path.read_bytes()))
    header = struct.Struct(f">{2 + len(sides)}I")
    magic, *shape = header.unpack_from(content[: header.size].ljust(header.size, b"\0"))
    if magic != 0x801 + len(sides) or shape[1:] != list(sides):
        raise ValueError("its header is that of another kind of file")
    if not 0 < math.prod(shape) == len(content) - header.size:
        raise ValueError(f"it does not hold the {shape[0]} items that its header promises")
    return torch.frombuffer(content, dtype=torch.uint8, offset=header.size).view(shape)


def load_fashion_mnist(folder: str, part: str, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` images (N x 1 x 28 x 28, from 0 to 1) and labels of "train" or "t10k"."""
    try:
        path = Path(folder, f"{part}-images-idx3-ubyte.gz")
        images = _read_idx(path, 28, 28)
        path = Path(folder, f"{part}-labels-idx1-ubyte.gz")
        labels = _read_idx(path).long()
        if len(labels) != len(images) or labels.max() >= CLASSES:
            raise ValueError(f"it does not give each of {len(images)} images a class from 0 to 9")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}. Install Debian's "
            "dataset-fashion-mnist, or name a folder with its four files in --data"
        )
    return images[:count, None].float().div_(255), labels[:count]


def load_texts(args: argparse.Namespace) -> list[str]:
    try:
        content = Path(args.text).read_text(encoding="utf-8-sig")
        parts = re.split("\n%\n" if "\n%\n" in content else r"\n\s*\n", content)
        texts = [part.strip() for part in parts if part.strip()]
        if len(texts) < args.batch + args.test_samples:
            raise ValueError(f"it holds {len(texts)} texts, too few for a batch and the test")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot use {args.text}: {error}. Install Debian's fortunes-min, or pass --text")
    return texts


def _cap_gpu(room_bytes: int) -> None:
    # cuBLAS keeps a workspace for the forward thread and one for backward's, whatever the slice.
    ones = torch.ones(64, 64, device="cuda", requires_grad=True)
    torch.nn.functional.linear(ones, ones, ones[0]).sum().backward()
    torch.cuda.empty_cache()
    share = (torch.cuda.memory_reserved() + room_bytes) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(share, 1.0))


def _cap_host(room_bytes: int) -> None:
    if not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        sys.exit("the cap on the CPU needs Linux with glibc; use a GPU, or --cap-mib 0")
    # A thread that cannot get its stack ends the process, and oneDNN and NNPACK do not report a
    # lack of memory as one.
    torch.set_num_threads(1)
    torch.backends.mkldnn.set_flags(False, _fp32_precision=None)
    torch.backends.nnpack.set_flags(False)
    # Holes in the heap, too small for activations, serve the code that must not fail at the cap.
    libc.malloc.restype = ctypes.c_void_p
    for block in [libc.malloc(32 << 10) for _ in range(512)][::2]:
        libc.free(ctypes.c_void_p(block))
    # A heap that grows does not shrink again, and so uses up the cap. Whatever it has no room for
    # gets a mapping of its own, and the padding makes growth fail wherever a mapping does.
    libc.mallopt(_M_MMAP_THRESHOLD, 0)
    libc.mallopt(_M_TOP_PAD, 1 << 30)
    (used_kib,) = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    limit, ceiling = (int(used_kib) << 10) + room_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]
    limit = min(limit, sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def cap_memory(args: argparse.Namespace) -> None:
    """Leaves the program --cap-mib more than it holds now. Allocations beyond that really fail."""
    # A fault runs the cycle collector, which need not go through the libraries each time.
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Some libraries report what is left at exit as a leak.
    if args.cap_mib:
        (_cap_gpu if args.device == "cuda" else _cap_host)(args.cap_mib << 20)
        print(f"{args.device}: memory is capped at {args.cap_mib} MiB above the present level")


def report(tuner: batchfit.Tuner | None, metric: str, value: float) -> None:
    jobs = tuner.state_dict()["jobs"].values() if tuner else ()
    faults = sum(job["faults"] for job in jobs)
    print(f"{faults} faults recovered, {metric} {value:.4f}")
