"""One subgraph's engines: found in memory, found on disk, or built."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch

from ..cache import DiskCache, key_of
from ..engine import Backend, Engine, ShapeRange, input_name, output_name
from ..progress import OnProgress
from .graph import Sizes, Value, evaluated

Ranges = dict[str, ShapeRange]
Launch = Callable[..., Sequence[torch.Tensor]]


def stored_shape(value: Value) -> tuple[Any, ...]:
    """An engine reads and writes a value with its axes as they lie in memory."""
    return value.shape if value.order is None else tuple(value.shape[axis] for axis in value.order)


class Subgraph:
    def __init__(self, graph: bytes, inputs: Sequence[Value], outputs: Sequence[Value], multiplies: bool) -> None:
        self.graph, self.multiplies, self._inputs, self._outputs = graph, multiplies, inputs, outputs
        self.key = hashlib.sha256(graph).hexdigest()
        self._engines: list[tuple[Ranges, Engine]] = []
        self._launchers: weakref.WeakValueDictionary[Any, Launch] = weakref.WeakValueDictionary()  # by shapes

    def launcher(
        self,
        backend: Backend,
        cache: DiskCache,
        ends: Callable[[], Sequence[Sizes]],
        sizes: Sizes,
        progress: OnProgress,
    ) -> Launch:
        """`ends` gives the least and the largest sizes that a new engine should take."""
        shapes = self._shapes(sizes)
        if (launcher := self._launchers.get(key := tuple(shapes.values()))) is not None:
            return launcher
        covering = (each for ranges, each in self._engines if all(ranges[n].covers(shapes[n]) for n in ranges))
        if (engine := next(covering, None)) is None:
            low, high = map(self._shapes, ends())
            ranges = {name: ShapeRange(low[name], shape, high[name]) for name, shape in shapes.items()}
            if not all(each.covers(each.opt) for each in ranges.values()):  # one shrinks as another size grows
                ranges = {name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}
            engine = self._obtain(backend, cache, ranges, progress)
            self._engines.append((ranges, engine))
        outputs = list(map(output_name, range(len(self._outputs))))
        return self._launchers.setdefault(key, self._in_memory_order(engine.launcher(shapes, outputs)))

    def save_kernels(self) -> None:
        for _, engine in self._engines:
            engine.save_kernels()

    def _shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {input_name(index): evaluated(stored_shape(value), sizes) for index, value in enumerate(self._inputs)}

    def _obtain(self, backend: Backend, cache: DiskCache, ranges: Ranges, progress: OnProgress) -> Engine:
        # Without the size of the moment, so that the next prompt's length finds it.
        name = f"{key_of(self.key, backend.built_with, [(each.min, each.max) for each in ranges.values()])}.plan"
        if (stored := cache.read(name)) is None:
            progress(0.0)
            symbolic = [any(not isinstance(side, int) for side in value.shape) for value in self._inputs]
            dynamic = {name: each for (name, each), is_so in zip(ranges.items(), symbolic, strict=True) if is_so}
            cache.write(name, stored := safetensors.torch.save(backend.build(self.graph, dynamic, {}, (), progress)))
        return backend.load(safetensors.torch.load(stored), self.key)

    def _in_memory_order(self, launch: Launch) -> Launch:
        before = [value.order for value in self._inputs]
        after = [each.order and sorted(range(len(each.order)), key=each.order.__getitem__) for each in self._outputs]
        if not any((*before, *after)):
            return launch
        return lambda *tensors: _permuted(launch(*_permuted(tensors, before)), after)


def _permuted(tensors: Sequence[torch.Tensor], orders: Sequence[Any]) -> list[torch.Tensor]:
    return [tensor.permute(order) if order else tensor for tensor, order in zip(tensors, orders, strict=True)]
