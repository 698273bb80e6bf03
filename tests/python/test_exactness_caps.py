"""Ordinary programs that plain slices get wrong, under a real cap and with no hint."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from exactness_support import assert_same_state
from support import plain_step, sgd, tuner_for
from torch import nn
from torchvision.models.resnet import BasicBlock

STEPS = 5


def deep(inputs, outputs, *extra, width=48):
    blocks = [nn.Sequential(nn.Linear(width, width), *extra, nn.GELU()) for _ in range(6)]
    return nn.Sequential(nn.Linear(inputs, width), *blocks, nn.Linear(width, outputs))


def sequences(samples=32, length=64):
    labels = torch.randint(5, (samples, length))
    labels[torch.arange(length) >= torch.randint(4, length + 1, (samples, 1))] = -100
    return torch.randn(samples, length, 4), labels


def resnet():
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        nn.Sequential(*(BasicBlock(8, 8) for _ in range(6))),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return model, loss, lambda: (torch.randn(16, 1, 24, 24), torch.randint(5, (16,)))


def class_weights():
    def loss(model, batch):
        weights = torch.tensor([0.1, 9, 1, 0.3, 4])
        return F.cross_entropy(model(batch[0]).mean(1), batch[1][:, 0], weights)

    return deep(4, 5), loss, sequences


def summed():
    return deep(4, 5), lambda model, batch: model(batch[0]).square().sum() / 9999, sequences


def token_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def token_mean():
    return deep(4, 5), token_loss, lambda: sequences(64)


def contrastive():
    def loss(model, batch):
        left, right = (F.normalize(model(side).mean(1), dim=1) for side in batch)
        return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))

    return deep(4, 16), loss, lambda: (torch.randn(32, 32, 4), torch.randn(32, 32, 4))


def dice():
    def loss(model, batch):
        logits, labels = model(batch[0]), batch[1].clamp(min=0)
        chances, truth = logits.softmax(-1), F.one_hot(labels, 5)
        overlap = (chances * truth).sum((0, 1))
        score = (2 * overlap + 1) / (chances.sum((0, 1)) + truth.sum((0, 1)) + 1)
        return 1 - score.mean() + F.cross_entropy(logits.transpose(1, 2), labels)

    return deep(4, 5), loss, sequences


def router(experts="grouped_mm", shortest=4):
    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
        experts_implementation=experts,
    )

    def make_batch():
        ids = torch.randint(64, (16, 32))
        mask = (torch.arange(32) < torch.randint(shortest, 33, (16, 1))).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}

    model = transformers.MixtralForCausalLM(config).train()
    return model, lambda model, batch: model(**batch).loss, make_batch


def unpadded_router():
    return router("eager", shortest=32)


def train_under_cap(memory, program, share):
    """The cap is a share of all that the plain step holds: weights and batch too."""
    floor = memory.live_bytes
    model, loss, make_batch = program()
    batch = make_batch()
    held = memory.live_bytes - floor
    plain, results = copy.deepcopy(model), []
    tuner = tuner_for(model)
    for _ in range(STEPS):
        batch = make_batch()
        need = memory.need(lambda b=batch: plain_step(sgd(plain), lambda b: loss(plain, b), b))
        with memory.room(share * (held + need) - held):
            results.append(tuner.step(lambda b: loss(model, b), batch))
    assert all(result.exact is True for result in results)
    assert_same_state(model, plain, 2e-5)
    return results


@pytest.mark.parametrize(
    "program", [class_weights, summed, token_mean, contrastive, dice, router, unpadded_router]
)
def test_a_program_is_sliced_exactly_in_two_fifths_of_its_peak(memory, program):
    results = train_under_cap(memory, program, 0.4)
    assert len(results[-1].slices) > 1


def test_batch_norm_stays_whole_in_two_fifths_of_its_peak(memory):
    results = train_under_cap(memory, resnet, 0.4)
    assert all(result.slices == (16,) and result.remedies for result in results)


@pytest.mark.parametrize("program", [token_mean, dice, contrastive])
def test_slices_reach_far_lower(memory, program):
    train_under_cap(memory, program, 0.08 if program is token_mean else 0.15)


def first_twenty(model, batch):
    return token_loss(model, batch) + model(batch[0][:20, 0]).square().mean()


def within_capacity(model, batch):
    picks = F.one_hot(batch[1][:, 0], 5)
    is_kept = (picks.cumsum(0) * picks).sum(1) <= 8
    return (model(batch[0]).square().mean((1, 2)) * is_kept).mean()


def only_for_many(model, batch):
    logits = model(batch[0])
    return logits.square().mean() + (logits.var(0).mean() if len(logits) > 20 else 0)


@pytest.mark.parametrize("loss", [first_twenty, within_capacity, only_for_many])
def test_what_takes_more_samples_than_a_slice_has_is_seen(memory, loss):
    train_under_cap(memory, lambda: (deep(4, 5), loss, lambda: sequences(48)), 0.4)


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


def test_dropout_and_noise_do_not_stop_slicing(memory):
    model, batch = deep(4, 5, nn.Dropout(0.2), Noise()), sequences()
    need = memory.need(lambda: plain_step(sgd(model), lambda b: token_loss(model, b), batch))
    with memory.room(0.3 * need):
        result = tuner_for(model).step(lambda b: token_loss(model, b), batch)
    assert (result.exact, result.remedies) == (True, ())
    assert len(result.slices) > 1
