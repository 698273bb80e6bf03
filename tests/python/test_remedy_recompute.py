"""Recomputing gives the plain loop's bits, whatever the blocks do."""

import copy
import itertools
import pickle
import random

import batchfit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from remedy_support import (
    FULL,
    Residual,
    Stack,
    Stepper,
    assert_fails,
    assert_plain,
    language_loss,
    llama,
    momentum_sgd,
    square_loss,
    step_need,
)
from support import assert_same_weights, plain_step, sgd
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

ALL = {"recompute": FULL}


def rows(count=32):
    return torch.randn(count, 16)


class Noisy(Residual):
    def __init__(self):
        super().__init__(nn.Dropout(0.3))
        self.own = torch.Generator().manual_seed(random.randrange(99))
        self.others = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3)]

    def forward(self, x):
        if random.random() < 0.2:
            return x
        scale = np.random.rand() + sum(each.random() for each in self.others)
        return super().forward(x * (scale / 2) * torch.rand(len(x), 1, generator=self.own))


class Counting(Residual):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.notes = {"seen": []}
        self.average = torch.ones(16)
        self.register_buffer("rebound", torch.ones(()))
        self.register_buffer("large", torch.ones(20_000))
        self.register_buffer("constant", torch.rand(20_000))

    def forward(self, x):
        self.calls += 1
        self.notes["seen"].append(self.calls)
        self.rebound = self.rebound * 0.9
        self.average.data.lerp_(x.detach().mean(0), 0.5)
        self.large.data.mul_(0.9)
        scale = self.rebound * self.large[0] * self.constant[0] / len(self.notes["seen"])
        return super().forward(x * scale + self.average / self.calls)


class EditsInput(Residual):
    def forward(self, x):
        return super().forward(F.leaky_relu(x.mul_(0.5), 0.1, inplace=True))


class EditsWeight(Residual):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight.mul_(0.9)
        return super().forward(x)


class Checkpointed(Residual):
    def __init__(self, use_reentrant):
        super().__init__(nn.Dropout(0.3), nn.BatchNorm1d(32))
        self.use_reentrant = use_reentrant

    def forward(self, x):
        return checkpoint(super().forward, x.sin(), use_reentrant=self.use_reentrant).sin()


class Differentiates(Residual):
    def forward(self, x):
        (slope,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
        return x * slope.tanh()


class HooksInput(Residual):
    def forward(self, x):
        x.register_hook(lambda grad: grad * 0.5)
        return super().forward(x)


class EndsInNoise(Residual):
    def forward(self, x):
        return F.rrelu(super().forward(x), training=True)


def with_spectral_norm(normalise):
    return lambda: Residual(normalise(nn.Linear(32, 32)))


BLOCKS = {
    "dropout": lambda: Residual(nn.Dropout(0.5)),
    "generators": Noisy,
    "batch norm": lambda: Residual(nn.BatchNorm1d(32), nn.BatchNorm1d(32, momentum=None)),
    "spectral norm": with_spectral_norm(nn.utils.parametrizations.spectral_norm),
    "spectral norm by hook": with_spectral_norm(nn.utils.spectral_norm),
    "counters": Counting,
    "input edited": EditsInput,
    "reentrant checkpoint inside": lambda: Checkpointed(True),
    "checkpoint inside": lambda: Checkpointed(False),
    "hook on the input": HooksInput,
    "saved before it is filled": EndsInNoise,
    "gradient inside": Differentiates,
}


class Runs:
    """Counts the forwards of a model's blocks, in a place where batchfit cannot restore it."""

    def __init__(self, monkeypatch):
        self.blocks = []
        forward = Residual.forward
        monkeypatch.setattr(
            Residual, "forward", lambda m, x: self.blocks.append(m) or forward(m, x)
        )

    def of(self, model):
        return [sum(run is block for run in self.blocks) for block in model.blocks]


@pytest.fixture
def runs(monkeypatch):
    return Runs(monkeypatch)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("levels", [ALL, {"recompute": 2, "offload": 7}], ids=["alone", "both"])
def test_blocks_give_the_plain_bits(name, levels, runs):
    plain, model = assert_plain(lambda: Stack(BLOCKS[name]), rows(), levels)
    assert sum(runs.of(model)) > sum(runs.of(plain))


def test_plain_attributes_advance_once():
    plain, model = assert_plain(lambda: Stack(Counting), rows(), ALL)
    for ours, theirs in zip(model.blocks, plain.blocks, strict=True):
        assert (ours.calls, ours.notes) == (3, {"seen": [1, 2, 3]})
        assert torch.equal(ours.average, theirs.average)


def test_a_level_recomputes_the_earliest_blocks_that_hold_activations(runs):
    def make():
        model = Stack(count=6)
        model.first.requires_grad_(False)
        model.blocks[:2].requires_grad_(False)
        model.blocks[3].requires_grad_(False)
        return model

    _, model = assert_plain(make, rows(), {"recompute": 2}, steps=1)
    assert runs.of(model) == [1, 1, 2, 2, 1, 1]


def test_a_block_that_edits_its_weight_keeps_its_activations(runs):
    _, model = assert_plain(lambda: Stack(EditsWeight), rows(), ALL, steps=1)
    assert runs.of(model) == [1] * 4


@pytest.mark.parametrize("name", ["batch norm", "spectral norm", "counters", "generators"])
def test_a_shared_block_starts_each_call_from_its_own_state(name):
    def make():
        model = Stack(BLOCKS[name], count=1)
        model.blocks.extend([model.blocks[0]] * 2)
        return model

    assert_plain(make, rows(), ALL)


def test_the_caller_may_edit_an_input_after_the_block():
    class Adds(Stack):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x += block(x)
            return x

    class Scaled(Residual):
        def forward(self, x):
            return super().forward(x * 0.5)

    assert_plain(lambda: Adds(Scaled), rows(), ALL)


def test_keyword_and_nested_arguments():
    class Block(Residual):
        def forward(self, *, state, extras, losses):
            y = super().forward(state["x"] * extras[0][0] * extras[1] + len(losses))
            losses.append(y.square().mean())
            state["x"] = y
            return {"y": y}

    class Model(Stack):
        def forward(self, x):
            state, losses = {"x": self.first(x)}, []
            extras = ([state["x"].sigmoid()], 0.5)
            for block in self.blocks:
                y = block(state=state, extras=extras, losses=losses)["y"]
            assert len(losses) == 4
            return y + sum(losses)

    assert_plain(lambda: Model(Block), rows(), ALL)


def test_hooks_that_look_run_once_and_hooks_that_change_run_again():
    def make_loss(model):
        features = []
        for block in model.blocks:
            block.up.register_forward_hook(
                lambda _m, _i, out: features.append((out * torch.rand(())).square().mean())
            )
            block.down.register_forward_hook(lambda _m, _i, out: out.sin())
            block.down.register_forward_pre_hook(lambda _m, inputs: (F.dropout(inputs[0]),))

        def loss_fn(batch):
            loss = model(batch).square().mean() + sum(features)
            assert len(features) == 4
            features.clear()
            return loss

        return loss_fn

    assert_plain(Stack, rows(), ALL, make_loss=make_loss)


def test_a_hook_that_is_removed_before_backward_is_still_replayed():
    def make_loss(model):
        def loss_fn(batch):
            with model.blocks[1].up.register_forward_hook(lambda _m, _i, out: out * 2):
                return model(batch).square().mean()

        return loss_fn

    _, model = assert_plain(Stack, rows(), ALL, make_loss=make_loss)
    assert not model.blocks[1].up._forward_hooks


@pytest.mark.parametrize("levels", [ALL, {"offload": FULL}])
def test_autocast_inside_the_function(levels):
    def make_loss(model):
        return torch.autocast("cpu", torch.bfloat16)(square_loss(model))

    assert_plain(lambda: Stack(BLOCKS["dropout"]), rows(), levels, make_loss=make_loss)


@pytest.mark.parametrize("levels", [ALL, {"offload": FULL}])
def test_autocast_around_the_step(levels):
    with torch.autocast("cpu", torch.bfloat16):
        assert_plain(lambda: Stack(BLOCKS["dropout"]), rows(), levels, steps=1)


@pytest.mark.parametrize("levels", [ALL, {"offload": FULL}])
def test_double_backward(levels):
    def make_loss(model):
        def loss_fn(batch):
            batch = batch.clone().requires_grad_()
            loss = model(batch).square().mean()
            (slope,) = torch.autograd.grad(loss, batch, create_graph=True)
            return loss + slope.square().sum()

        return loss_fn

    assert_plain(lambda: Stack(BLOCKS["batch norm"]), rows(), levels, make_loss=make_loss)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_users_checkpoint_around_blocks(use_reentrant, runs):
    class Model(Stack):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks[:2]:
                x = checkpoint(block, x, use_reentrant=use_reentrant)
            return self.blocks[3](self.blocks[2](x))

    _, model = assert_plain(lambda: Model(BLOCKS["dropout"]), rows(), ALL, steps=1)
    assert runs.of(model) == [2] * 4


def test_weights_that_are_swapped_for_one_call():
    def make_loss(model):
        def loss_fn(batch):
            weights = {name: p * 0.5 for name, p in model.named_parameters()}
            return torch.func.functional_call(model, weights, (batch,)).square().mean()

        return loss_fn

    assert_plain(Stack, rows(), ALL, make_loss=make_loss)


def test_lazy_layers():
    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.05)

    make = lambda: Stack(lambda: Residual(nn.LazyLinear(32), nn.Dropout()))  # noqa: E731
    assert_plain(make, rows(), ALL, make_optimizer=make_optimizer)


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(
        Stack(), *[layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.ReLU())]
    )
    before = [set(vars(module)) for module in model.modules()]
    Stepper(model, momentum_sgd(model), **ALL).step(square_loss(model), rows())
    assert [set(vars(module)) for module in model.modules()] == before
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(torch.ones(1, 16)), model(torch.ones(1, 16)))


def test_each_level_needs_no_more_memory_and_nothing_stays(memory):
    model, batch = Stack(lambda: Residual(nn.GELU(), nn.Dropout()), count=8), rows(512)
    live = memory.live_bytes
    needs = [step_need(memory, model, batch, {"recompute": level}) for level in range(9)]
    # Recomputing the last block saves nothing, and the values kept for checking take a little.
    assert needs[:-1] == sorted(needs[:-1], reverse=True) and needs[-1] < 1.01 * needs[-2]
    assert needs[-1] < 0.35 * needs[0]
    assert memory.live_bytes == live


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_llama_with_its_cache_left_on(use_reentrant):
    def make():
        model = llama(attention_dropout=0.1)
        if use_reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
        return model

    assert_plain(make, torch.randint(48, (2, 12)), ALL, make_loss=language_loss)


def test_a_cache_with_a_sliding_window():
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(vocab_size=48, sliding_window=4, **sizes, **heads)
    tokens = torch.randint(48, (2, 12))
    assert_plain(lambda: MistralForCausalLM(config), tokens, ALL, make_loss=language_loss)


def test_a_block_that_needs_a_cache_that_is_gone_says_so():
    from transformers import DynamicCache

    class Shares(Residual):
        def forward(self, x, cache, index):
            keys = self.up(x)[None, None]
            cache.update(keys, keys, index)
            return super().forward(x + self.down(cache.layers[0].keys[0, 0]))

    class Model(Stack):
        def forward(self, x):
            cache = DynamicCache()
            for index, block in enumerate(self.blocks):
                x = block(x, cache, index)
            return x

    model = Model(Shares)
    assert_fails("recompute", "Shares failed to run again", model, square_loss(model), rows(), ALL)


def test_a_cache_that_a_second_pass_reads():
    def make_loss(model):
        def loss_fn(tokens):
            cache = model(input_ids=tokens[:, :5], use_cache=True).cache
            loss = model(input_ids=tokens[:, 5:], labels=tokens[:, 5:], cache=cache).loss
            assert cache.get_seq_length() == 12
            return loss

        return loss_fn

    assert_plain(llama, torch.randint(48, (2, 12)), ALL, make_loss=make_loss)


def test_a_long_sample_needs_a_small_share_of_the_plain_peak(memory):
    model, tokens = llama(layers=8), torch.randint(48, (1, 24 * 32))
    plain = step_need(memory, model, tokens, {}, language_loss)
    assert step_need(memory, model, tokens, ALL, language_loss) < 0.27 * plain
    assert step_need(memory, model, tokens, {**ALL, "offload": FULL}, language_loss) < 0.18 * plain


EXTRA_LOSSES = []


def test_globals_that_a_forward_names_advance_once():
    noise = np.random.default_rng()

    class Block(Residual):
        def forward(self, x):
            EXTRA_LOSSES.append(x.square().mean())
            return super().forward(x * noise.random())

    def make_loss(model):
        noise.bit_generator.state = np.random.default_rng(0).bit_generator.state

        def loss_fn(batch):
            loss = model(batch).square().mean() + sum(EXTRA_LOSSES)
            EXTRA_LOSSES.clear()
            return loss

        return loss_fn

    assert_plain(lambda: Stack(Block), rows(), ALL, make_loss=make_loss)


def test_what_a_second_forward_leaves_elsewhere_cannot_reach_a_gradient():
    left = []
    leave = left.append

    class Block(Residual):
        def forward(self, x):
            leave(x.square().mean())
            return super().forward(x)

    model = Stack(Block)
    Stepper(model, momentum_sgd(model), **ALL).step(square_loss(model), rows())
    with pytest.raises(batchfit.Error, match="that Block stored outside the model"):
        left[-1].backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, call: x * (1 + call / 1000), "other values"),
        (lambda x, call: x.sin() if call < 4 else x, "failed to run again"),
    ],
)
def test_a_block_that_reads_hidden_state_is_noticed(change, words):
    calls = itertools.count()

    class Block(Residual):
        def forward(self, x):
            return super().forward(change(x, next(calls)))

    model = Stack(Block)
    assert_fails("recompute", words, model, square_loss(model), rows(), ALL)


def test_a_weight_that_is_edited_before_backward_is_noticed():
    model = Stack()

    def loss_fn(batch):
        loss = model(batch).sum()
        with torch.no_grad():
            model.blocks[1].up.bias.add_(1)
        return loss

    assert_fails("recompute", "later edited in place", model, loss_fn, rows(), ALL)


def test_the_users_error_passes_through_and_nothing_stays_patched():
    class Broken(Residual):
        def forward(self, x):
            raise KeyError("the user's own")

    model = Stack(Broken)
    with pytest.raises(KeyError, match="the user's own"):
        Stepper(model, momentum_sgd(model), **ALL).step(square_loss(model), rows())
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_functional_gradient_around_the_blocks_runs_without_recomputing():
    def make_loss(model):
        return lambda batch: torch.func.grad(square_loss(model))(batch).square().sum()

    assert_plain(Stack, rows(), ALL, make_loss=make_loss)


@pytest.mark.parametrize("how", ["wrapper", "in place", "each block", "function"])
@pytest.mark.parametrize("remedy", ["recompute", "offload"])
def test_a_compiled_model_needs_less_and_is_not_compiled_again(how, remedy, memory):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    settings = {"backend": backend, "fullgraph": True}
    model, batch = Stack(lambda: Residual(nn.GELU()), count=6), rows(256)
    plain = copy.deepcopy(model)
    loss_fn = square_loss(torch.compile(model, **settings) if how == "wrapper" else model)
    for module in {"in place": [model], "each block": model.blocks}.get(how, []):
        module.compile(**settings)
    if how == "function":
        loss_fn = torch.compile(loss_fn, **settings)
    stepper, optimizer, needs = Stepper(model, sgd(model)), sgd(plain), []
    for levels in ({}, {}, {remedy: FULL}, {remedy: 2}, {}):
        stepper.levels = levels
        needs.append(memory.need(lambda: stepper.step(loss_fn, batch)))
        plain_step(optimizer, square_loss(plain), batch)
    assert needs[2] < 0.7 * needs[1] and needs[4] == needs[1]
    assert backend.frame_count == 1
    assert_same_weights(model, plain, tolerance=1e-6)


class Branches(Residual):
    def forward(self, x):
        def inner(x):
            return torch.cond(x[0, 0] > 0, lambda x: self.up(x).sin(), self.up, (x,))

        return x + self.down(torch.cond(x.sum() > 0, inner, self.up, (x,)))


@pytest.mark.parametrize("remedy", ["recompute", "offload"])
def test_an_operator_that_needs_the_compiler(remedy):
    assert_plain(lambda: Stack(Branches, count=2), rows(), {remedy: FULL}, steps=1)


def test_a_cache_whose_layers_count_in_place(memory):
    from transformers import Lfm2Config, Lfm2ForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = Lfm2Config(vocab_size=48, full_attn_idxs=[1], use_cache=True, **sizes, **heads)
    tokens = torch.randint(48, (1, 128))
    _, model = assert_plain(lambda: Lfm2ForCausalLM(config), tokens, ALL, make_loss=language_loss)
    plain = step_need(memory, model, tokens, {}, language_loss)
    assert step_need(memory, model, tokens, ALL, language_loss) < 0.6 * plain


def flat_layers():
    return nn.Sequential(*[nn.Linear(16, 16) for _ in range(4)])


@pytest.mark.parametrize("make", [Stack, flat_layers])
def test_a_model_that_is_copied_during_a_step_is_an_ordinary_one(make):
    model, batch, copies = make(), rows(), []

    def loss_fn(batch):
        loss = square_loss(model)(batch)
        copies[:] = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        return loss

    expected = model(batch)
    Stepper(model, sgd(model), **ALL).step(loss_fn, batch)
    for each in copies:
        assert torch.equal(each(batch), expected)
        assert b"batchfit" not in pickle.dumps(each)


class AveragesThroughData(Residual):
    """As a codebook does. Nothing that the block saves depends on the average."""

    def __init__(self, is_trained):
        super().__init__()
        self.average = nn.Parameter(torch.ones(2000, 16), requires_grad=is_trained)

    def forward(self, x):
        self.average.data[7].lerp_(x.detach().mean(0), 0.1)
        return super().forward(x)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_block_that_edits_its_weight_through_data_keeps_its_activations(is_trained, runs):
    _, model = assert_plain(lambda: Stack(lambda: AveragesThroughData(is_trained)), rows(), ALL)
    assert runs.of(model) == [3] * 4


def test_attention_kernels_that_are_chosen_around_forward():
    def make():
        return nn.Sequential(*[nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0) for _ in (1, 2)])

    def make_loss(model):
        return sdpa_kernel(SDPBackend.MATH)(square_loss(model))

    assert_plain(make, torch.randn(8, 1, 16), ALL, make_loss=make_loss)
