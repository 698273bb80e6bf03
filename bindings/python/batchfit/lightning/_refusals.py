"""Settings under which the promises cannot be kept."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from .. import OptionError

# By name, which serves both of Lightning's packages.
_CLASSES = {
    "DeepSpeedStrategy": "its engine makes the update, and has no way back from a failed pass",
    "XLAAccelerator": "XLA runs a step later than it is called, so a fault cannot be rolled back",
    "BatchSizeFinder": "it looks for the faults that batchfit absorbs, and changes the batch",
    "LBFGS": "it runs the step many times inside its update, which cannot be rolled back",
}

_OWNED_BY_TRAINER = {
    "max_grad_norm": "Trainer(gradient_clip_val=...)",
    "scaler": "Trainer(precision='16-mixed')",
    "before_update": "the hook on_before_optimizer_step",
    "process_group": "Trainer(strategy='ddp')",
}

STEPS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


def refuse(setting: str, reason: str) -> NoReturn:
    raise OptionError(f"batchfit does not support {setting}: {reason}")


def refusing(setting: str) -> Callable[..., NoReturn]:
    """Stands in for a collective."""
    return lambda *_, **__: refuse(
        f"{setting} inside a step",
        "a retry on one rank would hang the others; move it to a hook such as on_train_batch_end",
    )


def check_options(options: Mapping[str, Any]) -> None:
    for name, instead in _OWNED_BY_TRAINER.items():
        if name in options:
            refuse(f"{name}= under Lightning", f"use {instead}")


def check_classes(*objects: object) -> None:
    for value in objects:
        for base in type(value).__mro__:
            if base.__name__ in _CLASSES:
                refuse(base.__name__, _CLASSES[base.__name__])


def is_overridden(owner: object, method: str) -> bool:
    home = getattr(getattr(owner, method), "__module__", None) or ""
    return home.partition(".")[0] not in ("lightning", "pytorch_lightning", "lightning_fabric")


def _check_methods(owner: object, *methods: str) -> None:
    for method in methods:
        if is_overridden(owner, method):
            refuse(
                f"an overridden {type(owner).__name__}.{method}",
                "batchfit does that part of the step itself, and would leave yours out",
            )


def check_trainer(trainer: Any, module: Any, stage: str) -> None:
    check_classes(trainer.strategy, trainer.accelerator, *trainer.callbacks)
    _check_methods(trainer.strategy, *STEPS[stage])
    for step in STEPS[stage]:
        function = getattr(module, step)
        if function is not None and "dataloader_iter" in inspect.signature(function).parameters:
            refuse(f"{step}(dataloader_iter)", "a batch that the step fetches cannot be cut")
    if stage == "fit":
        _check_training(trainer, module)


def _check_training(trainer: Any, module: Any) -> None:
    if not module.automatic_optimization:
        refuse(
            "automatic_optimization=False",
            "training_step would update once a slice; call a batchfit.Tuner inside it instead",
        )
    strategy, steps = trainer.strategy, ("pre_backward", "backward", "post_backward")
    _check_methods(module, "backward")
    _check_methods(strategy, *steps, "optimizer_step")
    _check_methods(trainer.precision_plugin, *steps, "optimizer_step")
    if getattr(strategy, "_ddp_comm_hook", None) is not None:
        refuse("ddp_comm_hook", "batchfit reduces the gradients itself, and would leave it out")
