"""Records the ops of a forward that runs on fake tensors. A write in place becomes a new value."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...runtime.errors import UnsupportedError
from ...runtime.program.graph import Node, Source, Value, leaves, mapped
from . import views

aten = torch.ops.aten
# Only their shapes matter, so they need not wait for the tensor that they are like.
_BLANKS = (aten.new_empty, aten.empty_like, aten.new_zeros, aten.zeros_like)


def given(tensor: torch.Tensor) -> torch.Tensor:
    """The op that brings an argument into a graph."""
    return tensor


@dataclass
class _Tracked:
    tensor: torch.Tensor  # held, so that its id stays its own
    value: Value | None = None
    parent: "_Tracked | None" = None
    view: views.View | None = None
    parents_value: Value | None = None  # that `value` is a view of


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._tracked: dict[int, _Tracked] = {}
        self._inputs: list[tuple[Source, _Tracked, Value]] = []
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def add_input(self, tensor: torch.Tensor, source: Source, moved_to: torch.device | None) -> None:
        """ComfyUI may keep a weight in RAM, so that is moved."""
        self.add(torch.Tensor.to if moved_to else given, (source, moved_to) if moved_to else (source,), {}, tensor)
        self._inputs.append((source, self._tracking(tensor), self.recorded(tensor)))

    def writes(self) -> dict[Source, Value]:
        """The last values of the inputs that were written to."""
        return {source: self._current(each) for source, each, first in self._inputs if each.value is not first}

    def add(self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Records that `op` gives `result`, and returns that."""
        node = Node(op, mapped(self.recorded, tuple(args)), mapped(self.recorded, dict(kwargs)))
        node.outputs = [self._track(each, node) for each in leaves(result) if isinstance(each, torch.Tensor)]
        return result

    def recorded(self, argument: Any) -> Any:
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            return float(argument) if isinstance(argument, torch.SymFloat) else bool(argument)
        if not isinstance(argument, torch.Tensor):
            return mapped(self.recorded, tuple(argument)) if isinstance(argument, torch.Size) else argument
        return self._current(self._tracking(argument))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or func.namespace == "prim":
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if func._schema.is_mutable:
            return self._write_in_place(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags or func.overloadpacket is aten.as_strided:
            raise UnsupportedError(f"It calls {func}, which cannot be traced.")
        result = func(*args, **kwargs)
        tensors = [each for each in leaves(result) if isinstance(each, torch.Tensor)]
        if func is aten.lift_fresh.default:  # a constant, written as torch.tensor(...)
            return self.add(functools.partial(torch.clone, args[0]), (), {}, result)
        if func.is_view:
            parent = self._tracking(args[0])
            for tensor, view in zip(tensors, views.views_of(func, args, kwargs, tensors), strict=True):
                self._tracked[id(tensor)] = _Tracked(tensor, None, parent, view)
        elif func.overloadpacket in _BLANKS:
            self.add(torch.zeros, (result.shape,), {"dtype": result.dtype, "device": result.device}, result)
        elif tensors:
            self.add(func, args, kwargs, result)
        return result

    def _write_in_place(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        target: torch.Tensor = args[0]
        name = func.overloadpacket.__name__
        if func.namespace != "aten" or not name.endswith("_") or torch.Tag.inplace_view in func.tags:
            raise UnsupportedError(f"It calls {func}, which writes in a way that cannot be traced.")
        with self:
            if name == "copy_":
                result = args[1].expand_as(target).to(target, copy=True)
            else:
                result = getattr(aten, name[:-1])(*args, **kwargs).to(target.dtype)
        tracked, value = self._tracking(target), self.recorded(result)
        while (parent := tracked.parent) is not None and (view := tracked.view) is not None:
            tracked, value = parent, view.write(self._current(parent), value)
        tracked.value = value
        return target

    def _track(self, tensor: torch.Tensor, node: Node) -> Value:
        # Only a first block gets its tokens transposed, and the others should not pay for that.
        order = views.memory_order(tensor) if tensor.ndim > 3 else None
        value = Value(tuple(tensor.shape), tensor.dtype, tensor.device, node, order)
        self._tracked[id(tensor)] = _Tracked(tensor, value)
        return value

    def _tracking(self, tensor: torch.Tensor) -> _Tracked:
        if id(tensor) not in self._tracked:
            raise UnsupportedError("It reads a tensor that is neither an argument nor one of its weights.")
        return self._tracked[id(tensor)]

    def _current(self, tracked: _Tracked) -> Value:
        if tracked.parent and tracked.view and (base := self._current(tracked.parent)) is not tracked.parents_value:
            tracked.value, tracked.parents_value = tracked.view.read(base), base
        assert tracked.value is not None
        return tracked.value
