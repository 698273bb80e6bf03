"""The operations that may add samples up, and how to read their results."""

import enum
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves


class Kind(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    QUOTIENT = enum.auto()
    """A number over a count. It is a mean where the number was added up in Python."""
    OPERAND = enum.auto()
    """A Python number in a product or a quotient, such as `len(batch)`."""
    MEETING = enum.auto()
    """No total: if it runs along the samples, they meet."""


class Reduction(NamedTuple):
    kind: Kind
    source: tuple[Any, ...]
    """The shapes that went in. For a total, they grow with the slice while its own stays."""
    divisor: float | Tensor = 1.0
    """What a mean was divided by, up to a factor that is the same for every slice."""


Reader = Callable[[Sequence[Any], Mapping[str, Any], Tensor], list[Reduction]]


def _shapes_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    values = [*args, *kwargs.values()]
    values += [item for value in values if isinstance(value, (list, tuple)) for item in value]
    return tuple(value.shape for value in values if isinstance(value, Tensor))


def first_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("input")


def _reading_as(kind: Kind) -> Reader:
    return lambda args, kwargs, _: [Reduction(kind, _shapes_in(args, kwargs))]


def _read_mean(args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor) -> list[Reduction]:
    count = first_of(args, kwargs).numel() / max(out.numel(), 1)
    return [Reduction(Kind.MEAN, _shapes_in(args, kwargs), count)]


def _read_nanmean(args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor) -> list[Reduction]:
    values = first_of(args, kwargs)
    return [] if out.ndim else [Reduction(Kind.MEAN, (values.shape,), values.eq(values).sum())]


def _count_elements(args: Sequence[Any], kwargs: Mapping[str, Any]) -> float | Tensor:
    if kwargs.get("reduction") == "batchmean":
        return len(args[0]) if args[0].ndim else 1
    return int(args[0].numel())


def _count_weights(args: Sequence[Any], kwargs: Mapping[str, Any]) -> float | Tensor:
    weights = kwargs.get("weight")
    return _count_elements(args, kwargs) if weights is None else weights.detach().sum()


def _count_targets(args: Sequence[Any], kwargs: Mapping[str, Any]) -> float | Tensor:
    targets, weights = args[1], kwargs.get("weight")
    if targets.is_floating_point():
        return _count_elements(args, kwargs)
    counts = targets != kwargs.get("ignore_index", -100)
    if weights is not None:
        counts = weights.detach()[(targets * counts).long()] * counts
    total: Tensor = counts.sum(dtype=None if counts.element_size() != 2 else torch.float32)
    return total


def _count_sequences(args: Sequence[Any], _kwargs: Mapping[str, Any]) -> float | Tensor:
    return int(args[0].shape[1]) if args[0].ndim == 3 else 1


def _reading_loss(count: Callable[[Sequence[Any], Mapping[str, Any]], float | Tensor]) -> Reader:
    def read(args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor) -> list[Reduction]:
        if out.ndim:
            return []
        if kwargs.get("reduction") == "sum" or kwargs.get("size_average") is False:
            return [Reduction(Kind.SUM, (args[0].shape,))]
        return [Reduction(Kind.MEAN, (args[0].shape,), count(args, kwargs))]

    return read


def operand_of(args: Sequence[Any]) -> float | None:
    """The number that a tensor is scaled by. NumPy's count too."""
    is_number = len(args) == 2 and isinstance(args[0], Tensor) and isinstance(args[1], Real)
    return args[1] if is_number else None


def _read_quotient(args: Sequence[Any], _kwargs: Mapping[str, Any], out: Tensor) -> list[Reduction]:
    if len(args) != 2 or out.ndim or not out.requires_grad or getattr(args[1], "requires_grad", 0):
        return []
    return [Reduction(Kind.QUOTIENT, (), args[1])]


def _read_batch_norm(args: Sequence[Any], kwargs: Mapping[str, Any], _: Tensor) -> list[Reduction]:
    return [Reduction(Kind.MEETING, (args[0].shape,))] if kwargs.get("training") else []


def _read_top(args: Sequence[Any], kwargs: Mapping[str, Any], _: Tensor) -> list[Reduction]:
    """A small trial may hold fewer samples than are picked, and would not show the picking."""
    values, dim = first_of(args, kwargs), args[2] if len(args) > 2 else kwargs.get("dim", -1)
    return [Reduction(Kind.MEETING, (values.shape[dim],))] if values.ndim == 1 else []


def _read_reordering(
    args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor
) -> list[Reduction]:
    """As in mixup, which may have no effect yet."""
    dims = [*args[1:], *(value for name, value in kwargs.items() if name != "input")]
    return [Reduction(Kind.MEETING, tuple(out.shape[dim] for dim in tree_leaves(dims)))]


def _read_roll(args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor) -> list[Reduction]:
    return _read_reordering((None, args[2] if len(args) > 2 else kwargs.get("dims", 0)), {}, out)


def _read_embedding(args: Sequence[Any], kwargs: Mapping[str, Any], _: Tensor) -> list[Reduction]:
    return [Reduction(Kind.MEETING, (args[0].shape,))] if kwargs.get("scale_grad_by_freq") else []


def _both(*names: str) -> list[Any]:
    return [
        getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)
    ]


_LOSS_COUNTS = {
    **{name: _count_elements for name in vars(functional) if name.endswith("_loss")},
    **dict.fromkeys(("kl_div", "binary_cross_entropy"), _count_elements),
    "binary_cross_entropy_with_logits": _count_elements,
    **dict.fromkeys(("mse_loss", "l1_loss"), _count_weights),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _count_targets),
    "ctc_loss": _count_sequences,
}
_SUMS = ("sum", "nansum", "count_nonzero", "dot", "einsum", "mm", "matmul", "__matmul__")
_SUMS_BY_BIN = ("bincount", "histc", "index_add", "index_add_", "scatter_add", "scatter_add_")

PRODUCTS = frozenset(_both("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"))
_QUOTIENTS = _both("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
SCALINGS = PRODUCTS.union(_QUOTIENTS)

# Counts that go into these say where a slice's own rows are, as for a mixture of experts.
LAYING_OUT = frozenset(_both("cumsum", "tolist", "split", "repeat_interleave"))
CONVERSIONS = frozenset(_both("to", "cpu", "int", "long"))
EQUALITIES = frozenset(_both("eq", "ne", "__eq__", "__ne__"))

READERS: dict[Any, Reader] = {
    **dict.fromkeys(_both(*_SUMS, *_SUMS_BY_BIN), _reading_as(Kind.SUM)),
    **dict.fromkeys(_both("max", "amax", "any"), _reading_as(Kind.MAX)),
    **dict.fromkeys(_both("min", "amin", "all"), _reading_as(Kind.MIN)),
    **dict.fromkeys(_both("mean"), _read_mean),
    **dict.fromkeys(_both("nanmean"), _read_nanmean),
    **{getattr(functional, name): _reading_loss(count) for name, count in _LOSS_COUNTS.items()},
    **dict.fromkeys(PRODUCTS, lambda *_: []),
    **dict.fromkeys(_QUOTIENTS, _read_quotient),
    **dict.fromkeys(_both("topk"), _read_top),
    **dict.fromkeys(_both("flip"), _read_reordering),
    **dict.fromkeys(_both("roll"), _read_roll),
    torch.randperm: lambda _args, _kwargs, out: [Reduction(Kind.MEETING, (out.shape,))],
    functional.embedding: _read_embedding,
    functional.batch_norm: _read_batch_norm,
}
