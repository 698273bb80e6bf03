"""TRL, PEFT and sentence-transformers, protected, against their stock runs with enough memory."""

import random

import pytest
import torch
from batchfit.transformers import protect
from support import out_of_memory
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers_support import (
    ARGUMENTS,
    NO_DROPOUT,
    SHAPE,
    WORDS,
    assert_same,
    outcome,
    trained,
    transformers,
)

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")
sentence_transformers = pytest.importorskip("sentence_transformers")

SETTINGS = {**ARGUMENTS, "num_train_epochs": 1, "gradient_accumulation_steps": 1, "bf16": False}
CONFIG = {**SHAPE, "max_position_embeddings": 128, "eos_token_id": 1, "bos_token_id": None}


def make_tokenizer():
    words = ["<pad>", "<end>", *(f"w{index}" for index in range(WORDS - 2))]
    pieces = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    pieces.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="<pad>", eos_token="<end>"
    )


def make_data(*columns, rows=16):
    chance = random.Random(0)

    def text():
        return "".join(f" w{chance.randrange(WORDS - 2)}" for _ in range(chance.randint(2, 9)))

    return datasets.Dataset.from_dict({name: [text() for _ in range(rows)] for name in columns})


def saved(folder, kind=transformers.LlamaForCausalLM, **config):
    """TRL loads a reference model by the model's own path."""
    torch.manual_seed(0)
    kind(kind.config_class(**CONFIG, **config)).save_pretrained(folder / "model")
    make_tokenizer().save_pretrained(folder / "model")
    return str(folder / "model")


def sft(folder, columns=("text",), lora=False, **settings):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]) if lora else None
    model, data = saved(folder), make_data(*columns)
    arguments = trl.SFTConfig(folder, **{**SETTINGS, "eval_strategy": "epoch", **settings})
    return trl.SFTTrainer(
        model, arguments, train_dataset=data, eval_dataset=data.take(8), peft_config=adapter
    )


def dpo(folder, lora=False):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]) if lora else None
    return trl.DPOTrainer(
        saved(folder),
        args=trl.DPOConfig(folder, **SETTINGS),
        train_dataset=make_data("prompt", "chosen", "rejected"),
        peft_config=adapter,
    )


def reward(folder):
    model = saved(folder, transformers.LlamaForSequenceClassification, num_labels=1)
    data = make_data("chosen", "rejected")
    return trl.RewardTrainer(model, trl.RewardConfig(folder, **SETTINGS), train_dataset=data)


def grpo(folder):
    def by_length(completions, **_):
        return [float(len(text) % 7) for text in completions]

    settings = {"num_generations": 4, "max_completion_length": 6, "gradient_accumulation_steps": 2}
    arguments = trl.GRPOConfig(folder, **{**SETTINGS, **settings})
    data = make_data("prompt", rows=8)
    return trl.GRPOTrainer(saved(folder), by_length, arguments, train_dataset=data)


def embeddings(folder):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    path = saved(folder, transformers.BertModel, **NO_DROPOUT)
    model = sentence_transformers.SentenceTransformer(path, device="cpu")
    return sentence_transformers.SentenceTransformerTrainer(
        model,
        sentence_transformers.SentenceTransformerTrainingArguments(folder, **SETTINGS),
        make_data("anchor", "positive"),
        loss=MultipleNegativesRankingLoss(model),
    )


TRAINERS = {
    "SFT": sft,
    "SFT on completions, with LoRA": lambda at: sft(at, ("prompt", "completion"), lora=True),
    "SFT without padding": lambda at: sft(at, padding_free=True, max_length=None),
    "SFT, packed": lambda at: sft(at, packing=True, max_length=12, per_device_train_batch_size=6),
    "DPO": dpo,
    "DPO with LoRA": lambda at: dpo(at, lora=True),
    "reward": reward,
    "GRPO": grpo,
    "in-batch negatives": embeddings,
}


def limit(model, most_tokens):
    """No more tokens than that fit through a forward pass that keeps activations."""

    def check(_module, inputs, _output):
        if torch.is_grad_enabled() and inputs[0].shape[:2].numel() > most_tokens:
            raise out_of_memory()

    layers = [each for name, each in model.named_modules() if name.endswith(("o_proj", "dense"))]
    layers[0].register_forward_hook(check)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_that_runs_out_of_memory_gives_its_stock_run(tmp_path, name):
    expected, ours = outcome(trained(TRAINERS[name](tmp_path))), TRAINERS[name](tmp_path)
    limit(protect(ours, exact="require", max_wait_seconds=0).model, 70 if "DPO" in name else 45)
    assert_same(outcome(trained(ours)), expected, 2e-4)
    assert ours.state.log_history[0]["batchfit/retries"] > 0
