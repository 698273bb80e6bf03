"""The trainers with their own FSDP settings, against their stock runs with enough memory.

They all refuse FSDP without a GPU, so each test tells its trainer that the CPU will do."""

import os
from contextlib import nullcontext
from functools import partial

import batchfit
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from batchfit.transformers import protect
from fine_tuning_support import dpo, sft
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning_support import assert_close, batch_fit, loader, make_trainer, pl
from sharded import Block, Net, Run, adamw, classify, fsdp2, whole_weights
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers_support import assert_same, build, llama, log_of, trained

EXACT = {"exact": "require", "max_wait_seconds": 0}


def let_accelerate_shard():
    os.environ["ACCELERATE_USE_CPU"] = "true"
    set_up = AcceleratorState.__init__

    def set_up_for_fsdp(state, *given, fsdp_plugin=None, **settings):
        set_up(state, *given, fsdp_plugin=fsdp_plugin, **settings)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = set_up_for_fsdp
    stock = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda self, *given, **settings: stock(
        self, *given, **{**settings, "device_id": torch.device("cpu")}
    )


def sharded_outcome(trainer):
    assert trainer.is_fsdp_enabled
    return {"weights": whole_weights(trainer.model_wrapped), "log": log_of(trainer)}


def under_a_cap(rank, memory, make, share):
    room = share * memory.need((stock := make()).train)
    ours = trained(protect(make(), **EXACT), memory.room(room) if rank == 1 else None)
    assert ours.tuner.is_sharded and ours.state.log_history[0]["batchfit/slices"] > 1
    assert_same(sharded_outcome(ours), sharded_outcome(stock), 2e-4)
    return room


def with_the_trainer(rank, memory, folder, version):
    let_accelerate_shard()
    config = {
        "version": version,
        "sync_module_states": False,
        "state_dict_type": "SHARDED_STATE_DICT",
    }
    settings = {"fsdp": True, "fsdp_config": config, "eval_strategy": "epoch"}

    def make(**others):
        trainer = build(folder, llama, **settings, **others)
        trainer.model.float()
        return trainer

    room = under_a_cap(rank, memory, make, 0.6)
    stock = trained(make(save_strategy="epoch"))
    checkpoint = str(folder / f"checkpoint-{stock.state.global_step // 2}")
    stock = trained(make(), resume=checkpoint)
    resumed = trained(protect(make(), max_slice=(8, 3)[rank], **EXACT), resume=checkpoint)
    assert_same(whole_weights(resumed.model_wrapped), whole_weights(stock.model_wrapped), 2e-4)
    with pytest.raises(RuntimeError, match=("Connection|imed out", "allocate")[rank]):
        trained(make(), memory.room(room) if rank == 1 else None)


@pytest.mark.parametrize("version", [2, 1])
@pytest.mark.slow
def test_the_trainer_finishes_under_a_cap_that_ends_the_stock_run(run_ranks, tmp_path, version):
    run_ranks(2, with_the_trainer, tmp_path, version, timeout=20)


def with_trl(rank, memory, folder):
    let_accelerate_shard()
    settings = {
        "fsdp": True,
        "fsdp_config": {"version": 2, "sync_module_states": False},
        "per_device_train_batch_size": 4,
    }
    settings["per_device_eval_batch_size"] = 4
    under_a_cap(rank, memory, partial(sft, folder, ("prompt", "completion"), **settings), 0.75)
    under_a_cap(rank, memory, partial(dpo, folder, **settings), 0.75)


@pytest.mark.slow
def test_sft_and_dpo_give_their_stock_runs(run_ranks, tmp_path):
    run_ranks(2, with_trl, tmp_path)


def with_accelerate(rank, memory):
    let_accelerate_shard()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
    )
    run = Run("FSDP2")
    torch.manual_seed(0)
    model = Net().double()
    run.model, optimizer = Accelerator(fsdp_plugin=plugin).prepare(model, adamw(model.parameters()))
    run.loss = partial(classify, run.model)
    run.tuner = batchfit.Tuner(run.model, optimizer, max_grad_norm=0.5, max_slice=(8, 3)[rank])
    assert run.tuner.is_sharded
    assert [run.step().slices for _ in range(2)] == [(3, 3, 2)] * 2
    run.assert_plain_weights()


def test_a_plain_accelerate_loop(run_ranks):
    run_ranks(2, with_accelerate)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net(depth=6)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := classify(self.net, batch), sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", classify(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        return adamw(self.parameters())


class SelfSharding(Module):
    def configure_model(self):
        fsdp2(self.net, self.device_mesh["data_parallel"])


class OnTheCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def with_lightning(rank, memory):
    torch.manual_seed(rank)
    batches = [(torch.randn(512, 12), torch.randint(5, (512,))) for _ in range(4)]
    newer = partial(ModelParallelStrategy, data_parallel_size=2, tensor_parallel_size=1)
    for kind, strategy in (
        (SelfSharding, newer),
        (Module, partial(OnTheCpu, auto_wrap_policy={Block})),
    ):
        runs = []

        def fit(*callbacks, kind=kind, strategy=strategy, runs=runs):
            settings = {"devices": 2, "use_distributed_sampler": False, "precision": "32-true"}
            trainer = make_trainer(
                *callbacks, strategy=strategy(), accumulate_grad_batches=2, **settings
            )
            trainer.fit(kind(), loader(batches), loader(batches[:2]))
            runs.append([whole_weights(trainer.strategy.model).tolist(), trainer.logger.lines])

        room, before = 0.4 * memory.need(fit), memory.refusals
        with memory.room(room) if rank == 1 else nullcontext():
            fit(batch_fit(exact="require"))
        assert (memory.refusals > before) == (rank == 1)
        assert_close(*runs, tolerance=1e-5)
        dist.barrier()


@pytest.mark.slow
def test_lightning_with_either_fsdp(run_ranks):
    run_ranks(2, with_lightning)
