"""The Trainer and Lightning under a real cap on a GPU, against the stock ones without it."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_weights, gpu_room
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 1 << 20


def check_under_a_cap(train, room_mib, tolerance):
    expected = train(False)
    with gpu_room(room_mib * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            train(False)
        gc.collect()
        actual = train(True)
    assert actual[1] == expected[1]
    assert_same_weights(actual[0], expected[0], tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [({}, 1e-5), ({"fp16": True}, 1e-3)])
def test_the_trainer_finishes_with_the_stock_weights(tmp_path, precision, tolerance):
    transformers = pytest.importorskip("transformers", "5.27")
    from batchfit.transformers import Trainer

    config = transformers.LlamaConfig(8192, 128, 256, num_hidden_layers=2, num_attention_heads=4)
    start, tokens = transformers.LlamaForCausalLM(config), torch.randint(8192, (512, 256))
    labels = tokens.masked_fill(torch.arange(256) > torch.randint(8, 256, (512, 1)), -100)
    data = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]

    def train(is_guarded):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=64,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.5,
            save_strategy="no",
            disable_tqdm=True,
            **precision,
        )
        kind = Trainer if is_guarded else transformers.Trainer
        trainer = kind(copy.deepcopy(start), arguments, train_dataset=data)
        trainer.train()
        return trainer.model.cpu(), trainer.state.global_step

    check_under_a_cap(train, 700, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-10), ("16-mixed", 1e-3)])
def test_lightning_finishes_with_the_stock_weights(tmp_path, precision, tolerance):
    lightning = pytest.importorskip("lightning")
    from batchfit.lightning import BatchFit

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = [nn.Conv2d(3, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh()]
            self.net = nn.Sequential(
                *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4)
            )

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)

    start = Classifier()
    data = torch.utils.data.TensorDataset(torch.randn(2048, 3, 64, 64), torch.randint(4, (2048,)))

    def train(is_guarded):
        model = copy.deepcopy(start)
        trainer = lightning.Trainer(
            devices=1,
            precision=precision,
            max_epochs=1,
            barebones=True,
            default_root_dir=tmp_path,
            callbacks=[BatchFit()] if is_guarded else [],
        )
        trainer.fit(model, torch.utils.data.DataLoader(data, 512))
        return model.cpu(), trainer.global_step

    check_under_a_cap(train, 500, tolerance)
