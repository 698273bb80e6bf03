"""What a metric's forward would have returned for the whole batch.

An F1 score is no mean over slices, so an empty twin of the metric is shown every slice.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torchmetrics import Metric

# A metric's id, and which of its calls in a slice this is.
Call = tuple[int, int]
# With the key of the value, if the call returned a dict.
Source = tuple[Call, Any]


def _make_twin(metric: Metric) -> Metric:
    shared = (*metric.children(), metric._forward_hooks)
    memo: dict[int, Any] = {id(part): part for part in shared}
    memo[id(metric._forward_cache)] = None
    for name, default in metric._defaults.items():
        memo[id(getattr(metric, name))] = copy.deepcopy(default)
    twin = copy.deepcopy(metric, memo)
    twin.reset()
    twin._to_sync = False
    return twin.to(metric.device)


def _is_plain(metric: Metric) -> bool:
    """Wrappers have a forward of their own, or state in other metrics."""
    wraps = any(isinstance(part, Metric) and part is not metric for part in metric.modules())
    return type(metric).forward is Metric.forward and not wraps


def find_metrics(module: torch.nn.Module) -> list[Metric]:
    """Also those that it keeps in a plain dict."""
    tables = [value for value in vars(module).values() if type(value) is dict]
    parts = [*module.modules(), *(each for table in tables for each in islice(table.values(), 256))]
    return list({id(part): part for part in parts if isinstance(part, Metric)}.values())


class BatchMetrics:
    def __init__(self) -> None:
        self.twins: dict[Call, Metric] = {}
        self._calls: Counter[int] = Counter()
        self._returned: list[tuple[Any, Source]] = []

    @contextmanager
    def watching_slice(self, metrics: Iterable[Metric]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._calls.clear)
            stack.callback(self._returned.clear)
            for metric in filter(_is_plain, metrics):
                stack.enter_context(metric.register_forward_hook(self._see, with_kwargs=True))
            yield

    def _see(self, metric: Any, arguments: Any, keywords: Any, returned: Any) -> None:
        call = (id(metric), self._calls[id(metric)])
        self._calls[id(metric)] += 1
        if call not in self.twins:
            self.twins[call] = _make_twin(metric)
        detached = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
        self.twins[call].update(*detached, **keywords)
        values = returned.items() if isinstance(returned, dict) else [(None, returned)]
        self._returned += [(value, (call, key)) for key, value in values]

    def source_of(self, value: Any) -> Source | None:
        return next((source for seen, source in self._returned if seen is value), None)

    def value_of(self, source: Source) -> Any:
        call, key = source
        value = self.twins[call].compute()
        return value if key is None else value[key]
