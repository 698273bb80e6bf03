"""One run of each trainer through faults. `scripts/test versions` repeats it on other versions."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from batchfit.lightning import BatchFit
from batchfit.transformers import protect
from support import limited, make_batch, mlp, out_of_memory
from transformers_support import assert_same, build, outcome, trained


def test_the_trainer_gives_its_stock_run_and_resumes(tmp_path):
    def make():
        return build(tmp_path, eval_strategy="epoch", save_strategy="steps", save_steps=4)

    def fail_above_three(_module, inputs, _output):
        if len(inputs[0]) > 3:
            raise out_of_memory()

    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        expected = outcome(trained(make(), resume=checkpoint))
        ours = protect(make(), exact="require", max_wait_seconds=0)
        ours.model.lm_head.register_forward_hook(fail_above_three)
        found = outcome(trained(ours, resume=checkpoint))
        if checkpoint:
            # transformers 4.56 then ends on a micro-batch that is in no update, but in this figure.
            del found["log"][-1]["train_loss"], expected["log"][-1]["train_loss"]
        assert_same(found, expected)
        assert ours.tuner.state_dict()["jobs"]["train"]["faults"] > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_gives_its_stock_run(name, tmp_path):
    package = importlib.import_module(name)

    class Module(package.LightningModule):
        def __init__(self, most):
            super().__init__()
            self.net = mlp()
            self.loss = limited(lambda b: F.cross_entropy(self.net(b[0]), b[1]), most)

        def training_step(self, batch, _index):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def validation_step(self, batch, _index):
            self.log("validation", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def run(most, *callbacks):
        torch.manual_seed(0)
        module, batches = Module(most), [make_batch(8) for _ in range(4)]
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        logger = package.loggers.CSVLogger(tmp_path, version=most)
        trainer = package.Trainer(
            accelerator="cpu",
            precision="64-true",
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            callbacks=list(callbacks),
            logger=logger,
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, loader, loader)
        logged = (tmp_path / "lightning_logs" / f"version_{most}" / "metrics.csv").read_text()
        return [module.state_dict(), dict(trainer.callback_metrics)], "batchfit/slices" in logged

    (found, has_figures), (expected, _) = run(3, BatchFit(exact="require")), run(8)
    torch.testing.assert_close(found, expected)
    assert has_figures
