"""The settings under which a step cannot be rolled back or sliced."""

from collections.abc import Mapping
from typing import Any, NoReturn

import transformers
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from .. import OptionError

_OWN_ENGINE = "its engine makes the update, and has no way back from a failed pass"
_STEPS_IN_BACKWARD = "it changes weights during backward, which a rollback cannot undo"

# The Trainer has no public way to what these do. Were one renamed, its override would be ignored.
_PRIVATE_METHODS = ("_get_output_dir", "_prepare_inputs", "_save_checkpoint", "_save_rng_state")
_OLDEST = 4, 56

_OWNED_OPTIONS = {
    "max_grad_norm": "set max_grad_norm in the TrainingArguments",
    "scaler": "set fp16 in the TrainingArguments",
    "before_update": "use a callback's on_pre_optimizer_step",
    "process_group": "the Trainer's ranks are used",
    "defer_sync": "the ranks always meet in the first step",
}


def refuse(setting: str, reason: str) -> NoReturn:
    raise OptionError(f"batchfit does not support {setting}: {reason}")


def check_version() -> None:
    version = transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        refuse(f"transformers {version}", "it needs {}.{} or later".format(*_OLDEST))
    for name in _PRIVATE_METHODS:
        if not hasattr(transformers.Trainer, name):
            refuse(f"transformers {version}", f"its Trainer has no {name}; try a later batchfit")


def check_options(options: Mapping[str, Any]) -> None:
    for name, way_out in _OWNED_OPTIONS.items():
        if name in options:
            refuse(f"{name} among a Trainer's batchfit options", way_out)


def check_arguments(args: Any) -> None:
    if args.deepspeed:
        refuse("DeepSpeed", _OWN_ENGINE)
    if is_sagemaker_mp_enabled():
        refuse("SageMaker model parallelism", _OWN_ENGINE)
    if args.auto_find_batch_size:
        refuse("auto_find_batch_size", "it changes the batch, which batchfit keeps; turn it off")
    optim = getattr(args.optim, "value", args.optim)
    if optim.endswith(("lomo", "layerwise")):
        refuse(f"optim={optim!r}", _STEPS_IN_BACKWARD)


def check_accelerator(accelerator: Any) -> None:
    """`accelerate launch` can turn on what the arguments do not show."""
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM"):
        refuse(kind, _OWN_ENGINE)
    if kind == "XLA":
        refuse("XLA", "it runs operations later, so a fault cannot be traced to a slice")
    if accelerator.mixed_precision == "fp8":
        refuse("fp8", "its scaling history is not rolled back, and is shared between ranks")
    config = getattr(accelerator, "parallelism_config", None)
    for name in ("cp", "sp"):
        if getattr(config, f"{name}_size", 1) > 1:
            refuse(f"parallelism_config with {name}_size above 1", "it cuts the batch in place")


def check_model(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        refuse(
            "DataParallel, which the Trainer uses when one process sees several GPUs",
            "its loss depends on how a batch falls on them; use torchrun or CUDA_VISIBLE_DEVICES",
        )
    kinds = {parameter.device.type for parameter in trainer.model.parameters()}
    is_replicated = not (trainer.is_fsdp_enabled or trainer.tuner.is_sharded)
    if trainer.args.world_size > 1 and is_replicated and kinds != {trainer.args.device.type}:
        refuse(
            "a model that is not on its rank's device (see fp16_full_eval and bf16_full_eval)",
            "the memory for summing its gradients is set aside now; move the model there first",
        )


def check_optimizer(optimizer: object) -> None:
    kind = type(optimizer).__name__
    if kind in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer"):
        refuse(kind, _STEPS_IN_BACKWARD)


def refuse_collective(*_arguments: object, **_keywords: object) -> NoReturn:
    refuse(
        "padding across ranks or gathering objects, inside compute_loss or a step",
        "each rank runs its own number of slices; gather tensors, or do it in a callback",
    )
