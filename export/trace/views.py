"""PyTorch's many views as four ops, and what a write through each does to its base."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...runtime.errors import UnsupportedError
from ...runtime.program.graph import Node, Value

aten = torch.ops.aten
RESHAPE, PERMUTE, SLICE, EXPAND = VIEWS = (
    aten.reshape.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.expand.default,
)
JOIN = torch.cat  # of the parts of a tensor that was written to. Unlike a traced one, its parts are all alike.
_RESHAPES = ("view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach")


def _refuse_write(base: Value, value: Value) -> Value:
    raise UnsupportedError("It writes to a kind of view that cannot be traced.")


class View(NamedTuple):
    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value] = _refuse_write  # gives the base with this part replaced


def views_of(func: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor]) -> list[View]:
    name, base, shape = func.overloadpacket.__name__, args[0], tuple(results[0].shape)
    given = {each.name: each.default_value for each in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    axis = (given["dim"] if isinstance(given.get("dim"), int) else 0) % max(base.ndim, 1)
    if name in _RESHAPES and results[0].dtype == base.dtype:
        return [View(lambda value: reshape(value, shape), lambda whole, value: reshape(value, whole.shape))]
    if name in ("permute", "transpose", "t"):
        swapped = [each % base.ndim for each in (given.get("dim0", 0), given.get("dim1", -1))]
        swaps = dict(zip(swapped, reversed(swapped), strict=True))
        order = [each % base.ndim for each in given.get("dims") or [swaps.get(n, n) for n in range(base.ndim)]]
        back = [order.index(each) for each in range(base.ndim)]
        return [View(lambda value: permute(value, order), lambda whole, value: permute(value, back))]
    if name == "expand":
        return [View(lambda value: _made(EXPAND, value, shape, list(shape)))]
    if name in ("slice", "select", "split", "split_with_sizes", "unbind"):
        start = given.get("start", given.get("index"))
        start = 0 if start is None else max(start + base.shape[axis], 0) if start < 0 else start
        parts = []
        for result in results:
            length = result.shape[axis] if result.ndim == base.ndim else 1
            parts.append(_part(axis, start, length, given.get("step", 1), tuple(result.shape)))
            start = start + length
        return parts
    (result,) = results

    def other(value: Value) -> Value:
        made = _made(func, value, shape, *args[1:])
        made.dtype, made.node.kwargs = result.dtype, kwargs
        return made

    return [View(other)]


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None if it is contiguous. Axes of one item, and broadcast ones, stay where they are."""
    shape, strides = ([hint(each) for each in numbers] for numbers in (tensor.shape, tensor.stride()))
    moving = [axis for axis in range(tensor.ndim) if shape[axis] > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = tuple(next(by_stride) if axis in moving else axis for axis in range(tensor.ndim))
    return None if order == tuple(range(tensor.ndim)) else order


def hint(size: Any) -> int:
    """Its value in the traced call, without making that a condition."""
    return int(size.node.hint if hasattr(size, "node") else size)


def reshape(value: Value, shape: Sequence[Any]) -> Value:
    if value.node.op is RESHAPE:
        value = value.node.args[0]
    is_same = len(shape) == len(value.shape) and all(map(_known_equal, shape, value.shape))
    return value if is_same else _made(RESHAPE, value, shape, list(shape))


def permute(value: Value, order: Sequence[int]) -> Value:
    if value.node.op is PERMUTE:
        value, order = value.node.args[0], [value.node.args[1][axis] for axis in order]
    is_same = list(order) == sorted(order)
    return value if is_same else _made(PERMUTE, value, [value.shape[axis] for axis in order], list(order))


def _part(axis: int, start: Any, length: Any, step: int, shape: tuple[Any, ...]) -> View:
    def read(value: Value) -> Value:
        # Picking from an axis needs no move of that axis first, on which TensorRT-RTX 1.6 fails in SD3's attention.
        if value.node.op is PERMUTE and _known_equal(length, 1):
            base, order = value.node.args
            if (others := order[:axis] + order[axis + 1 :]) == sorted(others):
                return reshape(_narrow(base, order[axis], start, 1), shape)
        return reshape(_narrow(value, axis, start, length), shape)

    def write(whole: Value, value: Value) -> Value:
        value = reshape(value, _with(whole.shape, axis, length))
        end = start + length
        return _joined(
            [_narrow(whole, axis, 0, start), value, _narrow(whole, axis, end, whole.shape[axis] - end)], axis
        )

    if step == 1:
        return View(read, write)
    return View(lambda value: _made(SLICE, value, shape, axis, start, start + length * step, step))


def _narrow(value: Value, axis: int, start: Any, length: Any) -> Value:
    if _known_equal(length, value.shape[axis]):
        return value
    # Writes to one range after another then need no copies of the whole.
    if _is_join(value, axis) and length != 0:
        parts = []
        for part in value.node.args[0]:
            first, end = max(start, 0), min(start + length, part.shape[axis])
            if first < end:
                parts.append(_narrow(part, axis, first, end - first))
            start = start - part.shape[axis]
        return _joined(parts, axis)
    return _made(SLICE, value, _with(value.shape, axis, length), axis, start, start + length, 1)


def _joined(parts: list[Value], axis: int) -> Value:
    first, *others = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if not others:
        return first
    nested = (each.node.args[0] if _is_join(each, axis) else [each] for each in (first, *others))
    parts = [part for group in nested for part in group]
    joined = _made(JOIN, first, _with(first.shape, axis, sum(part.shape[axis] for part in parts)))
    joined.node.args = (parts, axis)
    return joined


def _is_join(value: Value, axis: int) -> bool:
    return value.node.op is JOIN and value.node.args[1] == axis


def _made(op: Any, value: Value, shape: Sequence[Any], *args: Any) -> Value:
    node = Node(op, (value, *args))
    node.outputs.append(Value(tuple(shape), value.dtype, value.device, node))
    return node.outputs[0]


def _with(shape: Sequence[Any], axis: int, length: Any) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _known_equal(first: Any, second: Any) -> bool:
    return statically_known_true(first == second)
