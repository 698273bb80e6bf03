"""The trainers of TRL, PEFT and sentence-transformers, on tiny models and made-up texts."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers_support import (
    ARGUMENTS,
    NO_DROPOUT,
    SHAPE,
    WORDS,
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
    model, path = kind(kind.config_class(**CONFIG, **config)), folder / "model"
    if not (path.exists() or (dist.is_initialized() and dist.get_rank())):
        model.save_pretrained(path)
        make_tokenizer().save_pretrained(path)
    if dist.is_initialized():
        dist.barrier()
    return str(path)


def sft(folder, columns=("text",), lora=False, model=None, **settings):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]) if lora else None
    model, data = model or saved(folder), make_data(*columns)
    arguments = trl.SFTConfig(folder, **{**SETTINGS, "eval_strategy": "epoch", **settings})
    return trl.SFTTrainer(
        model, arguments, train_dataset=data, eval_dataset=data.take(8), peft_config=adapter
    )


def dpo(folder, lora=False, **settings):
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]) if lora else None
    return trl.DPOTrainer(
        saved(folder),
        args=trl.DPOConfig(folder, **{**SETTINGS, **settings}),
        train_dataset=(data := make_data("prompt", "chosen", "rejected")),
        eval_dataset=data.take(8),
        peft_config=adapter,
    )


def experts(folder):
    balanced = {"num_local_experts": 4, "router_aux_loss_coef": 0.5, "output_router_logits": True}
    model = saved(folder, transformers.MixtralForCausalLM, num_key_value_heads=2, **balanced)
    return sft(folder, model=model)


def pictures(folder):
    """Qwen2-VL, whose images differ in their number of patches."""
    tokenizer = make_tokenizer()
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    tokenizer.chat_template = (
        "{% for m in messages %}{% for c in m.content %}{% if c.type == 'image' %}"
        "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ c.text }}{% endif %}"
        "{% endfor %} <end>{% endfor %}"
    )
    patches = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 256}}
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=tokenizer.chat_template,
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {**CONFIG, "vocab_size": len(tokenizer), "hidden_size": 16, "num_key_value_heads": 2}
    names = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    config = transformers.Qwen2VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 8,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 2,
        },
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )

    def with_image(row, index):
        image = numpy.random.default_rng(index).integers(256, size=(4 + index % 3 * 4, 8, 3))
        turns = {"user": row["question"], "assistant": row["answer"]}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return {"messages": messages, "images": [Image.fromarray(image.astype("uint8"))]}

    data = datasets.Dataset.from_list(
        [with_image(row, index) for index, row in enumerate(make_data("question", "answer"))]
    )
    torch.manual_seed(0)
    return trl.SFTTrainer(
        transformers.Qwen2VLForConditionalGeneration(config),
        trl.SFTConfig(folder, **SETTINGS, max_length=None),
        train_dataset=data,
        processing_class=processor,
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
    "SFT of experts, with their balance loss": experts,
    "SFT with images": pictures,
    "DPO": dpo,
    "DPO with LoRA": lambda at: dpo(at, lora=True),
    "reward": reward,
    "GRPO": grpo,
    "in-batch negatives": embeddings,
}
