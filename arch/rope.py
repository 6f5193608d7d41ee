"""RoPE tables depend on a call's sizes and not on its values, so a sampler needs to compute them only once."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..runtime.splitter import Call, map_tensors

_OPTION = "anvil_rope_tables"
_KEPT_SIZES = 4  # a step's calls may differ in their prompts' lengths, or in their areas


class RopeTables:
    def __init__(self) -> None:
        self._kept: deque[tuple[Any, dict[int, torch.Tensor]]] = deque(maxlen=_KEPT_SIZES)

    @contextlib.contextmanager
    def lent_to(self, call: Call) -> Iterator[Call]:
        try:
            yield {**call, "transformer_options": {**call.get("transformer_options", {}), _OPTION: self}}
        except BaseException:
            self.clear()  # a module that has been changed may have computed them
            raise

    def clear(self) -> None:
        self._kept.clear()

    def for_key(self, key: Any) -> dict[int, torch.Tensor]:
        tables = next((tables for kept, tables in self._kept if kept == key), None)
        if tables is None:
            self._kept.append((key, tables := {}))
        return tables


def once_per_size(call: Call, compute: Callable[..., torch.Tensor], *settings: Any) -> Callable[..., torch.Tensor]:
    """Stands in for `compute` during `call`. A network that needs several tables asks for them in a fixed order.

    `settings` are the lists and dataclasses that `compute` reads. A change to a plain setting stops the engine anyway.
    """
    options = call.get("transformer_options", {})
    kept, scaling = options.get(_OPTION), dict(options.get("rope_options") or {})
    # Comparing a tensor's values would wait for the GPU.
    if kept is None or not all(isinstance(value, int | float) for value in scaling.values()):
        return compute
    arguments = {name: value for name, value in call.items() if name not in ("transformer_options", "control")}
    sizes = map_tensors(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), arguments)
    tables: dict[int, torch.Tensor] = kept.for_key((sizes, scaling, repr(settings)))
    order = itertools.count()

    def table(*args: Any, **kwargs: Any) -> torch.Tensor:
        if (index := next(order)) not in tables:
            tables[index] = compute(*args, **kwargs)
        return tables[index]

    return table
