"""Fine-tunes a pretrained language model on texts of uneven length.

The loss is a mean over tokens, which batchfit finds out by itself. `size` tells how long a batch's
longest text is, so that short batches get larger slices than long ones.
"""

import math
import random
import sys

import batchfit
import common
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_TOKENS, PADDING = 64, -100

args = common.parse_arguments(
    __doc__,
    batch=16,
    steps=5,
    test_samples=32,
    cap_mib=2304,
    model=("HuggingFaceTB/SmolLM2-135M", "a causal language model's name on the hub, or folder"),
    text=common.TEXT,
)
texts = common.load_texts(args)
try:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
except (OSError, ValueError) as error:
    sys.exit(f"cannot load {args.model}: {error}\nPass a name on the hub, or a folder, in --model")

end = [tokenizer.eos_token_id]
tokens = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
samples = [torch.tensor((end + ids + end)[:MAX_TOKENS]) for ids in tokens]
random.seed(0)
random.shuffle(samples)
test, train = sorted(samples[: args.test_samples], key=len), samples[args.test_samples :]


def count_tokens(texts: list[Tensor]) -> int:
    return sum(len(text) - 1 for text in texts)


def text_losses(texts: list[Tensor]) -> Tensor:
    """Each slice is padded to its own longest text. A causal model needs no mask for that."""
    padded = pad_sequence(texts, batch_first=True, padding_value=PADDING).to(args.device)
    logits = model(padded[:, :-1].clamp(min=0), use_cache=False).logits
    each = F.cross_entropy(logits.flatten(0, 1), padded[:, 1:].flatten(), reduction="none")
    return each.view(len(texts), -1).sum(1)


def loss(texts: list[Tensor]) -> Tensor:
    return text_losses(texts).sum() / count_tokens(texts)


def perplexity() -> float:
    model.eval()
    return math.exp(tuner.map(text_losses, batchfit.PerSample(test)).sum() / count_tokens(test))


model.to(args.device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
tuner = batchfit.Tuner(model, optimizer, max_grad_norm=1.0)
common.cap_memory(args)

before = perplexity()
model.train()
for step in range(args.steps):
    # Longest first: slices need little padding, and one that is too large fails early.
    batch = sorted(random.sample(train, args.batch), key=len, reverse=True)
    result = tuner.step(loss, batchfit.PerSample(batch), size=len(batch[0]))
    print(f"step {step}: loss {result.loss:.3f}, longest {len(batch[0])}, slices {result.slices}")

common.report(tuner, f"test perplexity from {before:.4f} to", perplexity())
