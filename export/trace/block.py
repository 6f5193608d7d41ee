"""Traces a block on shadows of itself and of its arguments, which gives its graph and its guards."""

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import comfy.ops
import torch

from ...runtime.errors import UnsupportedError
from ...runtime.program.graph import Node, Source, Value, leaves, mapped
from . import holes
from .functions import Binding, reached_by
from .guards import ARGS, HELD, KWARGS, MODULE, Guards
from .shadows import Watcher, patched, source_of
from .sizes import Symbols
from .tracer import Trace, Tracer, in_order
from .views import memory_order

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.SymInt, Value, Source, Node)


def trace(roots: list[Any], device: torch.device, variable: Collection[str], static: bool, guesses: bool) -> Trace:
    """`variable` has the paths of the numbers that are known to change. All sizes do, unless the trace is `static`.

    If it `guesses`, so does any large whole number among the arguments, which is likely to count tokens.
    """
    guards = Guards(roots)
    return _BlockTracer(guards, Symbols(guards, variable, static, guesses), device).trace()


class _BlockTracer(Watcher, Tracer):
    def __init__(self, guards: Guards, symbols: Symbols, device: torch.device) -> None:
        Watcher.__init__(self, guards)
        Tracer.__init__(self, guards, symbols, device)
        self._packed: set[Source] = set()
        self._tensors: dict[int, tuple[Source, torch.Tensor]] = {}
        self._seen: set[Any] = set()
        self._swaps = contextlib.ExitStack()

    def run(self) -> tuple[Any, dict[Source, Value]]:
        with self._swaps:
            for name in ("cast_bias_weight", "uncast_bias_weight"):
                self._meet(Binding(vars(comfy.ops), name, getattr(comfy.ops, name)))
            with self._recording():
                args, kwargs = self.watch(ARGS), dict(self.watch(KWARGS))
                result = self.watch(MODULE).forward(*args, **kwargs)
        self.refuse_changes()
        writes = self._recorder.writes()
        for source in writes:
            if source.path.startswith(MODULE.path):
                raise UnsupportedError(f"It keeps {source.path} from one call to the next.")
            # `contiguous` and `reshape` copy some tensors, and a write then stays in the copy.
            self.guards.expect(source, "is contiguous", torch.Tensor.is_contiguous)
        inputs = {id(tensor): source for source, tensor in self._tensors.values()}
        result = mapped(lambda leaf: inputs.get(id(leaf)) or self._recorded(leaf), result)
        for leaf in leaves(in_order([result, writes])):
            if isinstance(leaf, Source) and leaf in self._packed:
                raise UnsupportedError(f"It computes with {leaf.path}, which is quantized.")
        return result, writes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cudnn_convolution and args[0].ndim == 5:  # as ComfyUI convolves with some versions of cuDNN
            x, filters, padding, stride, dilation, groups = args
            return torch.conv3d(x, filters, None, stride, padding, dilation, groups)
        if func is not torch.conv3d or len(args) < 3 or args[2] is None:
            return super().__torch_function__(func, types, args, kwargs)
        # Where PyTorch convolves, an engine then lays the input out for cuDNN, and the next one adds the bias.
        x, filters, bias, *settings = args
        x = x.contiguous(memory_format=torch.channels_last_3d)
        made = func(x, filters, None, *settings, **kwargs or {})
        node, result = self._recorder.recorded(made).node, self._channels_last(made.shape, made.dtype)
        return self._recorder.add(node.op, node.args, node.kwargs, result) + bias.view(-1, 1, 1, 1)

    def tensor(self, source: Source) -> torch.Tensor:
        real, is_weight = self.guards.values[source.index], source.path.startswith(MODULE.path)
        if id(real) in self._tensors:
            first, fake = self._tensors[id(real)]
            self.guards.expect_same(source, first)
            return fake
        if type(real).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            self._packed.add(source)
        with self._recorder.paused():
            if is_weight:
                shape, dtype = self.guards.expect(source, "shape", operator.attrgetter("shape", "dtype"))
                fake = torch.empty(shape, dtype=dtype, device=self._device)
            else:
                _, dtype, device = self.guards.expect(source, "type", operator.attrgetter("ndim", "dtype", "device"))
                shape, order = self.symbols.shape(source), memory_order(real) or range(real.ndim)
                fake = torch.empty_permuted(shape, list(order), dtype=dtype, device=device)
        self._recorder.add_input(fake, source, fake.device if is_weight else None)
        self._tensors[id(real)] = source, fake
        return fake

    def number(self, source: Source) -> Any:
        if isinstance(self.guards.values[source.index], int):
            return self.symbols.integer(source)
        if (value := self.symbols.real(source)) is not None:
            return value
        with self._recorder.paused():
            fake = torch.empty((), device=self._device)
        return self._recorder.add(torch.full, ((), source), {"device": self._device}, fake)

    def reach(self, function: Any) -> None:
        for binding in list(reached_by(function, self._seen)):
            self._meet(binding)

    def layer(self, source: Source) -> Callable[..., Any] | None:
        shape = self.guards.expect(source, "layer", holes.layer_shape)
        return shape and functools.partial(self._call_layer, source, shape)

    def attention(self, source: Source) -> Callable[..., Any]:
        return functools.partial(self._attend, source)

    def _meet(self, binding: Binding) -> None:
        namespace, name, value = binding
        if isinstance(value, _Swapped):
            return
        stand_in: Callable[..., Any]
        if binding.is_attention:  # whichever it is at each call
            stand_in = self.attention(self.guards.read(HELD, f" {binding}", lambda _: _unswapped(namespace[name])))
        elif binding.is_cast:
            stand_in = self._cast if name == "cast_bias_weight" else lambda *args: None
        else:
            self.guards.expect_binding(binding)
            if binding.is_replaced:
                raise patched(value, str(binding))
            if not (hasattr(value, "cache_clear") and hasattr(value, "__wrapped__")):
                return
            self.reach(stand_in := value.__wrapped__)  # or its cache would keep fake tensors
        namespace[name] = _Swapped(stand_in, value)
        self._swaps.callback(namespace.__setitem__, name, value)

    def _call_layer(self, source: Source, shape: tuple[Any, ...], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        kind, *sizes = shape
        sides = list(x.shape)
        if kind != holes.NORM:
            axis = -1 if kind == holes.LINEAR else 1
            if sides[axis] != sizes[0]:
                raise UnsupportedError(f"A layer for {sizes[0]} channels is given {sides[axis]}.")
            sides[axis] = sizes[1]
        if kind == holes.CONVOLUTION:
            for axis, (kernel, stride, padding, dilation) in enumerate(zip(*sizes[2:6], strict=True), start=2):
                sides[axis] = (sides[axis] + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        result = self._channels_last(sides, x.dtype) if kind == holes.CONVOLUTION else None
        if result is None or not memory_order(x) or memory_order(x) != memory_order(result):
            result = self._empty(sides, x.dtype)
        return self._hole(holes.call_layer, (source, x, *args), kwargs, result)

    def _channels_last(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        with self._recorder.paused():
            return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=dtype, device=self._device)

    def _attend(self, function: Source, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        container = None if isinstance(q, torch.Tensor) else type(q)
        if container:
            q, k, v = q.take(), k.take(), v.take()
        names = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
        given = dict(zip(names, args, strict=False)) | kwargs
        heads = given["heads"] = int(given["heads"])
        if given.get("skip_reshape"):
            tokens, width = q.shape[2], int(v.shape[-1])
        else:
            tokens, width = q.shape[1], int(q.shape[-1]) // heads
        if given.get("skip_output_reshape"):
            result = self._empty((q.shape[0], heads, tokens, width), q.dtype)
        else:
            result = self._empty((q.shape[0], tokens, heads * width), q.dtype)
        # As it was called, since an override may take its arguments by position.
        return self._hole(holes.attend, (function, container, q, k, v, *args), kwargs, result)

    def _cast(self, layer: Any, input: Any = None, dtype: Any = None, device: Any = None, **settings: Any) -> Any:
        dtype, as_three = dtype or input.dtype, settings.pop("offloadable", False)
        weight = self._empty(layer.weight.shape, dtype)
        bias = None if layer.bias is None else self._empty(layer.bias.shape, settings.get("bias_dtype") or dtype)
        self._hole(holes.cast_weights, (HELD, layer, dtype, self._device), settings, [weight, bias])
        return (weight, bias, None) if as_three else (weight, bias)

    def _hole(self, op: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
        return self._recorder.add(op, mapped(source_of, args), mapped(source_of, kwargs), result)

    def _recorded(self, result: Any) -> Any:
        result = source_of(result)
        if dataclasses.is_dataclass(result) and not isinstance(result, Source | Node | type):
            return Node(type(result), (), mapped(self._recorded, vars(result)))
        if not isinstance(result := mapped(self._recorder.recorded, result), (*_CONSTANTS, tuple)):
            raise UnsupportedError(f"It returns a {type(result).__name__}.")
        return result


@dataclass
class _Swapped:
    """What a global name stands for during a trace."""

    stand_in: Callable[..., Any]
    original: Any
    thread: int = field(default_factory=threading.get_ident)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.stand_in if threading.get_ident() == self.thread else self.original)(*args, **kwargs)


def _unswapped(value: Any) -> Any:
    return value.original if isinstance(value, _Swapped) else value
