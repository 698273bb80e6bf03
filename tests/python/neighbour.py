"""A ResNet and a small Llama train on the test bed, beside a neighbour that changes its share.

Usage: python tests/python/neighbour.py STEPS
"""

import copy
import random
import sys
from collections import Counter

import batchfit
import torch
import torch.nn.functional as F
from card_support import MIB, run_on_card
from support import plain_step


def resnet():
    from torchvision.models.resnet import BasicBlock

    stem = [torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.ReLU()]
    head = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(8, 10)]
    blocks = torch.nn.Sequential(*(BasicBlock(8, 8) for _ in range(6)))

    def make_batch():
        return torch.randn(16, 3, 24, 24), torch.randint(10, (16,))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return torch.nn.Sequential(*stem, blocks, *head), make_batch, loss


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 128, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=2)

    def make_batch():
        tokens = torch.randint(256, (16, 96))
        mask = torch.arange(96) < torch.randint(8, 97, (16, 1))
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}

    return transformers.LlamaForCausalLM(config), make_batch, lambda model, b: model(**b).loss


def flatten(model):
    return torch.cat([value.flatten().double() for value in model.state_dict().values()])


def train(card, make, steps):
    """Gives what the run did, its distance from the plain loop, and the reserved MiB."""
    model, make_batch, loss = make()
    plain, start = copy.deepcopy(model), flatten(model)

    def batches():
        torch.manual_seed(1)
        return (make_batch() for _ in range(steps))

    optimizer = torch.optim.SGD(plain.parameters(), 0.002, momentum=0.9)
    for batch in batches():
        plain_step(optimizer, lambda b: loss(plain, b), batch)
    need_bytes = card.budget.used_bytes
    torch.cuda.empty_cache()

    optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)
    tuner = batchfit.Tuner(model, optimizer, max_wait_seconds=0)
    chance, counts, reserved, held, share = random.Random(0), Counter(), [], [], 0.5
    for step, batch in enumerate(batches()):
        if step and chance.random() < 0.1:
            share = chance.choice([0.5, 0.6, 0.8, 1.5])
            # It takes its share as soon as the cache lets go, as the allocator does at a fault.
            torch.cuda.empty_cache()
        card.leave(need_bytes * share)
        result = tuner.step(lambda b: loss(model, b), batch)
        counts.update(
            samples=sum(result.slices) * result.updated,
            exact=result.exact is True,
            retries=result.attempts - 1,
            sliced=len(result.slices) > 1,
            with_remedies=bool(result.remedies),
        )
        del result
        reserved.append(card.statistics.reserved_bytes / MIB)
        held.append(card.statistics.allocated_bytes)
    card.leave(1 << 40)
    assert max(held[steps // 2 :]) <= max(held[: steps // 2])
    distance = (flatten(model) - flatten(plain)).norm() / (flatten(plain) - start).norm()
    halves = [max(reserved[: steps // 2]), max(reserved[steps // 2 :])]
    return dict(counts), float(distance), halves, need_bytes / MIB


def check(make, steps):
    found = counts, distance, halves, plain_mib = run_on_card(train, make, steps)
    assert (counts["samples"], counts["exact"]) == (16 * steps, steps), found
    assert counts["retries"] and counts["sliced"] + counts["with_remedies"] > 0, found
    assert distance <= 1e-4, found
    assert max(halves) <= 1.25 * plain_mib, found
    return found


if __name__ == "__main__":
    for each in (resnet, llama):
        print(each.__name__, *check(each, int(sys.argv[1])))
