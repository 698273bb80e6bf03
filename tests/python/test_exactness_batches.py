"""Batches as people make them. Each is cut rightly or kept whole."""

import copy

import batchfit
import pytest
import torch
import torch.nn.functional as F
import transformers
from batchfit._exactness.sandbox import refuse_stray_indices
from exactness_support import assert_same_state, assert_sliced_exactly, square
from support import limited, logged, mlp, plain_step, sgd, tuner_for
from torch import nn


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize("samples", [6, 16])
def test_a_list_of_dicts_is_cut_by_item(samples):
    def loss(model, batch):
        return square(model, torch.stack([each["x"] + each["shift"] for each in batch]))

    batch = [{"x": randn(6), "shift": randn(6)} for _ in range(samples)]
    assert_sliced_exactly(mlp(), loss, batch, count=len, most=3)


@pytest.mark.parametrize("sizes", [range(4, 16), [5] * 12])
def test_a_list_of_images_is_cut_by_item(sizes):
    def loss(model, images):
        return sum(square(model, image) for image in images) / len(images)

    images = [randn(3, size, 6) for size in sizes]
    assert_sliced_exactly(nn.Conv2d(3, 2, 3).double(), loss, images, count=len)


@pytest.mark.parametrize("length", [7, 12])
def test_time_major_sequences_are_cut_by_column(length):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0])[0][-1], batch[1])

    batch = randn(length, 12, 6), torch.randint(4, (12,))
    assert_sliced_exactly(nn.GRU(6, 4).double(), loss, batch, count=lambda b: b[0].shape[1])


@pytest.mark.parametrize("most", [4, 7])
def test_pairs_that_are_stacked_in_one_tensor_are_cut_by_pair(most):
    def loss(model, batch):
        chosen, rejected = (model(batch["x"])[:, 0] * torch.tensor(batch["scale"])).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    batch = {"x": randn(16, 6), "scale": list(range(1, 17))}
    assert_sliced_exactly(mlp(), loss, batch, count=lambda b: len(b["x"]), most=most)


def test_class_weights_that_have_a_row_for_each_sample_stay_whole():
    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"], batch["weights"])

    batch = {"x": randn(12, 6), "y": torch.randint(12, (12,)), "weights": randn(12).abs()}
    assert_sliced_exactly(nn.Linear(6, 12).double(), loss, batch)


def test_a_square_mask_that_has_a_row_for_each_sample_stays_whole():
    model = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True).double()
    batch = randn(12, 12, 6), nn.Transformer.generate_square_subsequent_mask(12).double()
    assert_sliced_exactly(model, lambda model, b: model(*b)[..., 0].square().mean(), batch)


class Blocks(nn.Module):
    """Wide enough for remedies to matter."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 32)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(12))

    def forward(self, x, mix=lambda x: x):
        x = self.stem(x)
        for block in self.blocks:
            x = mix(block(x))
        return x


def packed():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=6, use_cache=False, **sizes)
    ids, places = torch.randint(32, (1, 192)), torch.arange(192)[None] % 48
    batch = {"input_ids": ids, "position_ids": places, "labels": ids}
    return transformers.LlamaForCausalLM(config), lambda model, b: model(**b).loss, batch


def patches():
    def loss(model, batch):
        images = model(batch["patches"]).split(batch["grid"].prod(1).tolist())
        return F.cross_entropy(torch.stack([each.mean(0) for each in images]), batch["labels"])

    grid = torch.randint(6, 14, (8, 2))
    rows = torch.randn(int(grid.prod(1).sum()), 6)
    return Blocks(), loss, {"patches": rows, "grid": grid, "labels": torch.randint(32, (8,))}


def graph(edges=900):
    def loss(model, batch):
        sources, targets = batch["edges"].T if edges == 600 else batch["edges"]
        return model(batch["x"], lambda x: x.index_add(0, targets, x[sources]) / 2).square().mean()

    links = torch.randint(600, (2, edges))
    return Blocks(), loss, {"x": torch.randn(600, 6), "edges": links.T if edges == 600 else links}


def graph_with_an_edge_for_each_node():
    return graph(600)


@pytest.mark.parametrize("program", [packed, patches, graph, graph_with_an_edge_for_each_node])
def test_a_batch_without_rows_of_samples_gets_remedies(memory, program):
    model, loss, batch = program()
    plain, tuner = copy.deepcopy(model), tuner_for(model)
    for share in (2, 0.6, 0.6):
        need = memory.need(lambda: plain_step(sgd(plain), lambda b: loss(plain, b), batch))
        with memory.room(share * need):
            result = tuner.step(lambda b: loss(model, b), batch)
        assert result.exact is True
    assert result.remedies
    assert_same_state(model, plain, 1e-6)


def test_a_batch_that_cannot_be_cut_is_named_in_the_first_step(caplog):
    model = nn.GRU(6, 4).double()
    batch = nn.utils.rnn.pack_sequence([randn(5, 6), randn(3, 6), randn(2, 6)])
    tuner_for(model).step(lambda b: model(b)[1].square().mean(), batch)
    assert logged(caplog, "only remedies can help")


def test_outputs_of_different_lengths_are_padded():
    def generate(prompts):
        return (torch.arange(int(prompts.max())) < prompts[:, None]).long() - 1

    tuner, prompts = tuner_for(mlp()), torch.randperm(12) + 1
    assert torch.equal(
        tuner.map(limited(generate, 5, len), prompts, pad_value=-1), generate(prompts)
    )
    with pytest.raises(batchfit.BatchError, match="pad_value"):
        tuner.map(limited(generate, 5, len), prompts)


def test_indices_that_would_kill_an_accelerator_are_refused_in_a_trial():
    values, mask = torch.zeros(4, 3), torch.ones(4, dtype=torch.bool)
    refuse_stray_indices(values, {"indices": [mask, torch.tensor([-3, 2])]})
    for given in ({"index": torch.tensor([3]), "dim": 1}, {"indices": [None, torch.tensor([-4])]}):
        with pytest.raises(IndexError, match="out of bounds for size 3"):
            refuse_stray_indices(values, given)
