"""The exactness check on a GPU, whose rounding, dropout and indexing differ from the CPU's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from exactness_support import assert_same_state
from support import gpu_room, limited, plain_step, sgd, tuner_for
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda"


def deep(*extra):
    blocks = [nn.Sequential(nn.Linear(256, 256), *extra, nn.GELU()) for _ in range(6)]
    return nn.Sequential(*blocks, nn.Linear(256, 8)).to(DEVICE)


def sequences(length=512):
    labels = torch.randint(8, (64, length))
    labels[torch.arange(length) >= torch.randint(4, length, (64, 1))] = -100
    return torch.randn(64, length, 256, device=DEVICE), labels.to(DEVICE)


def token_mean(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def dice(model, batch):
    chances, truth = model(batch[0]).softmax(-1), F.one_hot(batch[1].clamp(min=0), 8)
    return 1 - (2 * (chances * truth).sum((0, 1)) / (chances + truth).sum((0, 1))).mean()


def contrastive(model, batch):
    left, right = (half.mean(1) for half in model(batch[0]).chunk(2, 1))
    return F.cross_entropy(left @ right.T, torch.arange(len(left), device=DEVICE))


@pytest.mark.parametrize("loss", [token_mean, dice, contrastive])
def test_a_loss_is_sliced_exactly_under_a_cap(loss):
    model, batch = deep(), sequences()
    plain, tuner = copy.deepcopy(model), tuner_for(model)
    for _ in range(5):
        plain_step(sgd(plain), lambda b: loss(plain, b), batch)
        with gpu_room(4 * batch[0].nbytes):
            result = tuner.step(lambda b: loss(model, b), batch)
        assert result.exact and len(result.slices) > 1
    assert_same_state(model, plain, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_dropout_in_16_bits_does_not_stop_slicing(dtype):
    layer = nn.TransformerEncoderLayer(256, 4, 256, dropout=0.2, batch_first=True)
    model = nn.Sequential(layer, deep(nn.Dropout(0.2))).to(DEVICE)
    loss_fn = torch.autocast(DEVICE, dtype)(lambda batch: token_mean(model, batch))
    tuner = tuner_for(model, scaler=torch.amp.GradScaler(DEVICE))
    assert all(tuner.step(limited(loss_fn, 16), sequences(64)).exact for _ in range(5))


def test_a_trial_on_a_wrong_layout_leaves_the_device_alive():
    def loss_fn(batch):
        nodes, neighbours = batch
        return model(nodes)[neighbours].square().mean()

    model = deep()
    batch = torch.randn(64, 256, device=DEVICE), torch.arange(64, device=DEVICE).flip(0)
    tuner_for(model, max_slice=16).step(loss_fn, batch)
    assert batch[1].sum() == 2016
