"""Traces a whole network for Export. It runs on the meta model, which nothing has patched, so it needs no guards."""

import contextlib
import operator
from typing import Any

import sympy
import torch
from torch.nn import functional

from ...arch.units import blocks_of
from ...runtime.dtypes import scale_name
from ...runtime.errors import ACCELERATE_INSTEAD, UnsupportedError
from ...runtime.program.graph import Source, Value, leaves, mapped
from ...runtime.program.stored import attention
from ...runtime.progress import OnProgress
from ..authors import titled
from ..meta_model import borrowing, weights_of
from ..passes.layers import packed_linear
from ..spec import GraphSpec
from .attention import plain_attention_in, plain_options
from .guards import ARGS, Guards
from .sizes import Symbols
from .tracer import Trace, Tracer

Sides = dict[sympy.Symbol, tuple[str, int]]  # the input and the axis that each symbol is the length of


def boundary(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The op after each block. No subgraph crosses it, so they are short, and equal blocks share theirs."""
    return tensors


def trace_network(spec: GraphSpec, on_progress: OnProgress) -> tuple[Trace, Sides]:
    """A source's path is the name of its input or weight."""
    tracer = _NetworkTracer(spec, on_progress)
    made = tracer.trace()
    if made.failure:
        raise UnsupportedError(
            f"This model could not be exported. {titled(str(made.failure))} Update the pack, or {ACCELERATE_INSTEAD}."
        )
    return made, tracer.sides


class _NetworkTracer(Tracer):
    def __init__(self, spec: GraphSpec, on_progress: OnProgress) -> None:
        guards = Guards([None, spec.trace_inputs])
        ranged = {f"args[{name}].shape[{axis}]" for name, axes in spec.dynamic_axes.items() for axis in axes}
        # Always for the CPU, so that every machine has the same graph.
        super().__init__(guards, Symbols(guards, ranged, static=True, guesses=False), torch.device("cpu"))
        self.sides: Sides = {}
        self._spec, self._on_progress, self._own = spec, on_progress, weights_of(spec.meta_model)
        self._lent: dict[str, torch.Tensor] = {}
        self._packed: dict[int, tuple[list[torch.Tensor], Any]] = {}  # by the id of what stands for the matrix

    def run(self) -> tuple[Any, dict[Source, Value]]:
        spec, inputs, ranged = self._spec, {}, []
        with contextlib.ExitStack() as stack:
            for block in dict.fromkeys(blocks_of(spec.meta_model)):
                stack.enter_context(block.register_forward_hook(self._after_block))
            stack.enter_context(borrowing(spec.meta_model, self._lend))
            stack.enter_context(plain_attention_in(spec.meta_model, self._attend))
            stack.enter_context(self._recording())
            for name, example in spec.trace_inputs.items():
                shape = self.symbols.shape(self.guards.read(ARGS, f"[{name}]", operator.itemgetter(name)))
                inputs[name] = self._input(name, shape, example.dtype)
                ranged += [(shape[axis], name, axis) for axis in spec.dynamic_axes[name]]
            self.sides = {side.node.expr: (name, axis) for side, name, axis in ranged}
            result = spec.architecture.traced_forward(spec.meta_model, inputs, plain_options(self._attend))
        for side, name, axis in ranged:
            if isinstance(self.symbols.expression(side), int):
                raise UnsupportedError(f"Its code fixes axis {axis} of '{name}', which must have a range.")
        return self._recorder.recorded(result), {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear:
            return super().__torch_function__(func, types, args, kwargs)
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        x, matrix, bias = given["input"], given["weight"], given.get("bias")
        result = self._empty((*x.shape[:-1], matrix.shape[0]), x.dtype)
        if id(matrix) not in self._packed:
            return self._recorder.add(func, (x, matrix, bias), {}, result)
        weights, form = self._packed[id(matrix)]
        weights, form = [*weights, *([] if bias is None else [bias])], form._replace(has_bias=bias is not None)
        return self._recorder.add(packed_linear, (x, weights, form), {}, result)

    def _input(self, name: str, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        self._recorder.add_input(fake := self._empty(shape, dtype), Source(-1, name), None)
        return fake

    def _lend(self, name: str) -> torch.Tensor:
        if name not in self._lent:
            self._on_progress(len(self._lent) / len(self._own))
            layout, form = self._spec.weights[name], self._spec.packed.get(name)
            weight = self._input(name, layout.shape, (form and form.packed) or layout.dtype)
            if form is None:
                self._lent[name] = weight.to(self._own[name].dtype)
            else:  # If anything but a linear layer reads it, the export stops at this op.
                parts = [weight, self._input(scale_name(name), (form.scales,), torch.float32)]
                self._lent[name] = self._recorder.add(_unpack, parts, {}, self._empty(layout.shape, layout.dtype))
                self._packed[id(self._lent[name])] = parts, form
        return self._lent[name]

    def _attend(self, q: Any, k: Any, v: Any, attn_mask: Any = None, scale: float | None = None) -> torch.Tensor:
        if attn_mask is not None:
            raise UnsupportedError("Its attention has a mask.")
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        result = self._empty((*q.shape[:-1], v.shape[-1]), q.dtype)
        return self._recorder.add(attention, (q, k, v, scale), {}, result).transpose(1, 2)  # type: ignore[no-any-return]

    def _after_block(self, block: Any, args: Any, result: Any) -> Any:
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
        with self._recorder.paused():
            copies = {id(each): torch.empty_like(each) for each in tensors}
        self._recorder.add(boundary, tensors, {}, [copies[id(each)] for each in tensors])
        return mapped(lambda leaf: copies.get(id(leaf), leaf), result)


def _unpack(*parts: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError
