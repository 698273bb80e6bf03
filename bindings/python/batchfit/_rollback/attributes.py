"""What modules keep besides their trained weights: modes, attributes and buffers."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._data.nest import is_array
from .randomness import is_generator

Cell = tuple[Any, Any]
"""A place for one value: a table, such as a module's `__dict__` or buffers, and a key."""

MISSING: Any = type("Missing", (), {})()
"""The value of a cell whose key is not in its table."""

_TORCHS_OWN = frozenset(vars(nn.Module()))
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ATOMS = frozenset((bool, int, float, str, tuple, type(None)))
# Every step copies what is saved. Larger things are mostly constants, such as a vocabulary.
_MAX_ITEMS = 256
_MAX_DEPTH = 3
_MAX_TENSOR_BYTES = 256 << 10
_MAX_FROZEN_BYTES = 1 << 20

_keys_of, _values_of = methodcaller("keys"), methodcaller("values")
_weights_of, _buffers_of = attrgetter("_parameters"), attrgetter("_buffers")
_version_of = attrgetter("_version")


def read(cell: Cell) -> Any:
    table, key = cell
    return table[key] if key in table else MISSING  # noqa: SIM401  TorchScript's tables lack get.


def write(cell: Cell, value: Any) -> None:
    table, key = cell
    if value is not MISSING:
        table[key] = value
    elif key in table:
        del table[key]


def is_metric(module: Any) -> bool:
    """Of torchmetrics, which need not be installed."""
    return hasattr(type(module), "add_state") or hasattr(type(module), "add_metrics")


def _own_keys(module: nn.Module) -> list[str]:
    constants = getattr(type(module), "__constants__", ())
    is_stock = type(module).__module__.startswith("torch.nn.")
    return [
        key
        for key in vars(module)
        if key not in _TORCHS_OWN and key not in constants and not (is_stock and key[0] == "_")
    ]


def _was_consumed(items: Any, saved: list[Any]) -> bool:
    """Whether it has only lost items at one end, as a source does that is read once."""
    ends = (saved, saved[len(saved) - len(items) :])
    return len(items) < len(saved) and any(all(map(is_, items, end)) for end in ends)


class SavedAttributes:
    """It makes no container for each module, since thousands would set off the cycle collector.

    Attributes:
        tensors: Whose values the caller saves.
        metric_tables: The identities of the tables that belong to metrics.
    """

    def __init__(self) -> None:
        self._layout: list[int] = []
        self._own_cells: list[Cell] = []
        self._metrics: list[nn.Module] = []
        self._frozen: list[Cell] = []
        self._saves_frozen = self._has_lazy = False
        self.release()

    def release(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.generators: list[Any] = []
        self.metric_tables: set[int] = set()
        self._modules: Sequence[nn.Module] = ()
        self._first_hook = 0
        self._cells: list[Cell] = []
        self._tables: list[Any] = []
        self._lengths: list[int] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._lists: list[tuple[Cell, Any, int, list[Any], bool]] = []
        self._arrays: list[tuple[Cell, Any, Any]] = []
        self._watched: list[Cell] = []
        self._watched_tensors: list[torch.Tensor] = []
        self._versions: list[int] = []

    def forget(self) -> None:
        """For a model whose weights have been frozen or replaced."""
        self._layout = []

    def save(
        self, modules: Sequence[nn.Module], tables: Sequence[Any], cells: Iterable[Cell]
    ) -> None:
        """`tables` are saved like a module's attributes, and `cells` whatever their size."""
        self.release()
        self._modules, self._first_hook = modules, RemovableHandle.next_id
        own = list(map(vars, modules))
        layout = [*map(id, modules), *map(len, own)]
        if layout != self._layout:
            self._survey(modules)
            self._layout = layout
        if self._has_lazy:
            # Its first forward fills in its attributes for good.
            modules = [module for module in modules if "_initialize_hook" not in vars(module)]
            own = list(map(vars, modules))
        self._buffer_tables = list(filter(len, map(_buffers_of, modules)))
        self._tables = [*own, *filter(len, map(_weights_of, modules)), *self._buffer_tables]
        for cell in self._own_cells:
            if type(value := cell[0].get(cell[1])) not in _ATOMS:
                self._note(cell, value, 0, False)
        for metric in self._metrics:
            self._note_metric(metric)
        for table in tables:
            self._note((table, MISSING), table, 0, True)
        for cell in cells:
            if isinstance(value := read(cell), torch.Tensor) and value.grad_fn is None:
                self._note_tensor(cell, value, is_saved=True)
        for cell in self._frozen:
            self._note_tensor(cell, read(cell), self._saves_frozen)
        self._lengths = list(map(len, self._tables))
        self._keys = list(chain.from_iterable(map(_keys_of, self._tables)))
        self._values = list(chain.from_iterable(map(_values_of, self._tables)))
        self._versions = list(map(_version_of, self._watched_tensors))
        buffers = chain.from_iterable(map(_values_of, self._buffer_tables))
        self.tensors += [buffer for buffer in buffers if buffer is not None]

    def _survey(self, modules: Sequence[nn.Module]) -> None:
        self._has_lazy = any("_initialize_hook" in vars(module) for module in modules)
        self._metrics = list(filter(is_metric, modules))
        others = [module for module in modules if not is_metric(module)]
        self._own_cells = [(vars(module), key) for module in others for key in _own_keys(module)]
        self._frozen = [
            (module._parameters, key)
            for module in modules
            for key, weight in module._parameters.items()
            if type(weight) is nn.Parameter and not weight.requires_grad
        ]
        self._saves_frozen = (
            sum(read(cell).numel() * 4 for cell in self._frozen) <= _MAX_FROZEN_BYTES
        )

    def _note_metric(self, metric: nn.Module) -> None:
        first, table = len(self._tables), vars(metric)
        for key in _own_keys(metric):
            if type(table[key]) not in _ATOMS:
                self._note((table, key), table[key], 1, True)
        self.metric_tables.update(map(id, [table, *self._tables[first:]]))

    def _note_tensor(self, cell: Cell, tensor: Any, is_saved: bool) -> None:
        if not isinstance(tensor, torch.Tensor):
            return
        if is_saved:
            self.tensors.append(tensor)
            self._cells.append(cell)
        elif not tensor.is_inference():
            self._watched_tensors.append(tensor)
            self._watched.append(cell)

    def _note(self, cell: Cell, value: Any, depth: int, is_whole: bool) -> None:
        if isinstance(value, torch.Tensor):
            if is_whole or not (value.requires_grad or isinstance(value, nn.Parameter)):
                is_small = value.numel() * value.element_size() <= _MAX_TENSOR_BYTES
                self._note_tensor(cell, value, is_whole or is_small)
        elif isinstance(value, (list, deque)):
            # A long one may hold a whole epoch's outputs, so only its growth is undone.
            start = 0 if is_whole or len(value) <= _MAX_ITEMS else len(value)
            self._lists.append((cell, value, start, [] if start else list(value), is_whole))
        elif isinstance(value, dict):
            if depth < _MAX_DEPTH and (is_whole or len(value) <= _MAX_ITEMS):
                self._tables.append(value)
                for key, inner in value.items():
                    if type(inner) not in _ATOMS:
                        self._note((value, key), inner, depth + 1, is_whole)
        elif is_array(value):
            if value.flags.writeable and (is_whole or value.nbytes <= _MAX_TENSOR_BYTES):
                self._arrays.append((cell, value, value.copy()))
        elif is_metric(value):
            if id(vars(value)) not in self.metric_tables:
                self._tables.append(vars(value))
                self._note_metric(value)
        elif is_generator(value):
            self.generators.append(value)

    def _find_rebound(self) -> Iterator[tuple[Any, dict[Any, Any]]]:
        """The tables that have changed, each with what it held."""
        now = list(chain.from_iterable(map(_values_of, self._tables)))
        if list(map(len, self._tables)) == self._lengths and all(map(is_, now, self._values)):
            return
        entries = zip(self._keys, self._values, strict=True)
        for table, length in zip(self._tables, self._lengths, strict=True):
            saved = dict(islice(entries, length))
            if len(table) != length or any(read((table, k)) is not v for k, v in saved.items()):
                yield table, saved

    def find_changes(self) -> list[Cell]:
        """Without looking into tensors."""
        cells = [
            (table, key)
            for table, saved in self._find_rebound()
            for key in dict.fromkeys([*saved, *table.keys()])
            if read((table, key)) is not saved.get(key, MISSING)
        ]
        for cell, items, start, saved, _ in self._lists:
            if len(items) != start + len(saved) or not all(map(is_, items, saved)):
                cells.append(cell)
        return cells + [cell for cell, now, then in self._arrays if now.tobytes() != then.tobytes()]

    def find_cells(self, tensors: Iterable[torch.Tensor]) -> list[Cell]:
        ids = set(map(id, tensors))
        buffers = [(table, key) for table in self._buffer_tables for key in table.keys()]  # noqa: SIM118
        return [cell for cell in (*buffers, *self._cells) if id(read(cell)) in ids]

    def _has_set_up(self) -> bool:
        """Whether forward has added hooks that stay. The flag that says so must then stay too, or
        they would be added again."""
        tables = [vars(module).get(name, ()) for module in self._modules for name in _HOOK_TABLES]
        return any(key >= self._first_hook for table in tables for key in table)

    def restore(self) -> list[Cell]:
        """Gives the cells that have changed and stay so."""
        rebound = list(self._find_rebound())
        has_set_up = bool(rebound) and self._has_set_up()
        for table, saved in rebound:
            for key in [*saved, *table.keys()]:
                value = saved.get(key, MISSING)
                was_unset = value is False or value is None or value is MISSING
                if not (has_set_up and was_unset and key != "training"):
                    write((table, key), value)
        lost = []
        for cell, items, start, held, is_whole in self._lists:
            if len(items) < start or (not is_whole and _was_consumed(items, held)):
                lost.append(cell)
                continue
            for _ in range(len(items) - start):
                items.pop()
            items.extend(held)
        for _, array, values in self._arrays:
            array[...] = values
        versions, self._versions = self._versions, list(map(_version_of, self._watched_tensors))
        edits = zip(self._watched, versions, self._versions, strict=True)
        copied = set(map(id, self.tensors))
        return lost + [
            cell for cell, then, now in edits if then != now and id(read(cell)) not in copied
        ]


def name_cell(cell: Cell, models: Sequence[nn.Module]) -> str:
    table, key = cell
    for model in models:
        for path, module in model.named_modules(prefix="model"):
            if any(table is own for own in (vars(module), module._buffers, module._parameters)):
                return f"{path}.{key}"
    value = read(cell)
    if isinstance(key, int) and isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)} outside the model"
    return f"the entry {key!r} of a dict"
