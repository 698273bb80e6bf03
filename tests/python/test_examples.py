"""Runs a short form of each script of examples/pytorch, under its real cap on the CPU."""

import gzip
import os
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    BertConfig,
    BertModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

EXAMPLES = ROOT / "examples" / "pytorch"

# The flags, and a score that lies well above that of the untrained model (--steps 0).
SHORT_FORMS = {
    "filter_pruning": ("--batch 96 --cap-mib 20 --steps 15 --test-samples 200", 0.4),
    "question_answering": ("--batch 48 --cap-mib 24 --steps 28 --test-samples 200", 0.4),
    "video_correspondence": ("--batch 4 --cap-mib 24 --steps 12 --test-samples 16", 0.65),
    "detector_pruning": ("--batch 8 --cap-mib 14 --steps 110 --test-samples 100", 0.1),
    "metric_learning": ("--batch 40 --cap-mib 20 --steps 20 --test-samples 500", 0.635),
}


def run(script, *flags):
    return subprocess.run(
        [sys.executable, EXAMPLES / f"{script}.py", "--device", "cpu", *flags],
        env={
            **os.environ,
            "HF_HUB_OFFLINE": "1",
            "BATCHFIT_MAX_WAIT_SECONDS": "0",
            # Under the cap, a tokenizer's threads take a page for each small allocation.
            "TOKENIZERS_PARALLELISM": "false",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )


def rescued_scores(script, *flags):
    """The figures of the last line, once the same run has crashed without batchfit."""
    with ThreadPoolExecutor() as pool:
        plain, tuned = pool.map(lambda mode: run(script, *flags, *mode), (["--plain"], []))
    assert plain.returncode == 1, plain.stdout + plain.stderr
    assert "can't allocate memory" in plain.stderr.splitlines()[-1], plain.stderr
    assert re.search(r'(plain|trainer)\.py", line \d+, in \w*step', plain.stderr), (
        "it must crash in training"
    )
    assert tuned.returncode == 0, tuned.stdout + tuned.stderr
    last_line = tuned.stdout.splitlines()[-1]
    assert re.match(r"[1-9]\d* faults recovered, ", last_line)
    return [float(score) for score in re.findall(r"\d+\.\d+", last_line)]


@pytest.mark.parametrize("script", SHORT_FORMS)
@pytest.mark.slow
def test_a_program_crashes_without_batchfit_and_learns_with_it(script):
    flags, least_score = SHORT_FORMS[script]
    (score,) = rescued_scores(script, *flags.split())
    assert score >= least_score


SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}


def save_tokenizer(folder):
    """Gives its number of words."""
    pieces = ByteLevelBPETokenizer()
    pieces.train(
        "/usr/share/games/fortunes/literature", 2000, special_tokens=["<end>"], show_progress=False
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


@pytest.mark.slow
def test_in_batch_negatives_crash_without_batchfit_and_train_with_it(tmp_path):
    config = BertConfig(vocab_size=save_tokenizer(tmp_path), num_hidden_layers=2, **SIZES)
    BertModel(config).save_pretrained(tmp_path)
    flags = ["--cap-mib", "64", "--steps", "2", "--batch", "128"]
    before, after = rescued_scores("sentence_embeddings", "--model", tmp_path, *flags)
    assert after != before


@pytest.mark.slow
def test_fine_tuning_crashes_without_batchfit_and_learns_with_it(tmp_path):
    config = LlamaConfig(vocab_size=save_tokenizer(tmp_path), num_hidden_layers=1, **SIZES)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    flags = ["--cap-mib", "28", "--steps", "15", "--test-samples", "16"]
    before, after = rescued_scores("fine_tuning", "--model", tmp_path, *flags)
    assert after < 0.9 * before


def idx(*shape, fill=0, missing_bytes=0):
    header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
    return gzip.compress(header + bytes([fill]) * (torch.Size(shape).numel() - missing_bytes))


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (None, None, "images-idx3-ubyte.gz: No such file"),
        (b"plain text", None, "Not a gzipped file"),
        (idx(2, 28, 28)[:-12], None, "ended before"),
        (gzip.compress(b""), None, "another kind of file"),
        (idx(2, 32, 32), None, "another kind of file"),
        (idx(2, 28, 28, missing_bytes=1), None, "does not hold the 2 items"),
        (idx(2, 28, 28), idx(3), "labels-idx1-ubyte.gz: it does not give each of 2 images"),
        (idx(2, 28, 28), idx(2, fill=10), "a class from 0 to 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_with_its_package(tmp_path, monkeypatch, images, labels, cause):
    monkeypatch.syspath_prepend(EXAMPLES)
    from common import load_fashion_mnist

    for name, content in {"images-idx3": images, "labels-idx1": labels}.items():
        if content is not None:
            (tmp_path / f"train-{name}-ubyte.gz").write_bytes(content)
    with pytest.raises(SystemExit, match=f"{cause}.*dataset-fashion-mnist"):
        load_fashion_mnist(tmp_path, "train")
