"""Plain PyTorch forms, which export to ONNX, of comfy_kitchen's fused ops and of ops that export badly."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from comfy_kitchen.backends import eager
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..runtime.errors import UnsupportedError

_KITCHEN = "comfy_kitchen::"


def _rms_norm(
    x: torch.Tensor, normalized_shape: Any, weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    wide = x.float()
    mean_square = (wide * wide).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normed = (wide * torch.rsqrt(mean_square + (torch.finfo(torch.float32).eps if eps is None else eps))).to(x.dtype)
    return normed if weight is None else normed * weight


def _layer_norm(x: torch.Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The tracing exporter needs the widths as numbers, where they were read from a shape."""
    return functional.layer_norm(x, [int(width) for width in normalized_shape], *args, **kwargs)


def _reshape(func: Any, x: torch.Tensor, *shape: Any, **kwargs: Any) -> torch.Tensor:
    """Spell out a -1 that is a constant. TensorRT would take it as dynamic, and then refuse it as a head size."""
    result: torch.Tensor = func(x, *shape, **kwargs)
    lengths = shape[0] if shape and isinstance(shape[0], list | tuple) else shape
    for axis, length in enumerate(lengths):
        if type(length) is int and length == -1 and type(result.shape[axis]) is int:
            return func(x, [*lengths[:axis], result.shape[axis], *lengths[axis + 1 :]])
    return result


def _convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    """The op that the tracer records. ShapesOnly would stop a convolution before it gets that far."""
    return torch._convolution(
        x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups, *[False] * 4
    )


def _pad(x: torch.Tensor, pad: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Networks pad latents that the architecture has padded already, in a mode that TensorRT may lack."""
    if all(
        statically_known_true(amount == 0) if isinstance(amount, torch.SymInt) else int(amount) == 0 for amount in pad
    ):
        return x
    return functional.pad(x, pad, *args, **kwargs)


def _einsum(equation: str, *operands: Any) -> torch.Tensor:
    given, _, wanted = equation.partition("->")
    if given.isalpha() and sorted(given) == sorted(wanted) == sorted(set(given)):
        return operands[0].permute([given.index(axis) for axis in wanted])
    return torch.einsum(equation, *operands)


def _repeat_interleave(x: torch.Tensor, repeats: Any, dim: int | None = None) -> torch.Tensor:
    """The exporter's own form is wrong for a count that depends on the size."""
    if not isinstance(repeats, torch.SymInt) or dim is None:
        return torch.repeat_interleave(x, repeats, dim)
    dim %= x.ndim
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]).flatten(dim, dim + 1)


def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    """Of RoPE's 2x2 matrices. The exporter's own form multiplies by a mask and sums."""
    inner, outer = sorted((dim1 % x.ndim, dim2 % x.ndim), reverse=True)
    if offset or not all(statically_known_true(x.shape[axis] == 2) for axis in (inner, outer)):
        return torch.diagonal(x, offset, dim1, dim2)
    return torch.stack([x.select(inner, index).select(outer, index) for index in range(2)], dim=-1)


def _movedim(x: torch.Tensor, source: Any, destination: Any) -> torch.Tensor:
    """The tracing exporter writes a negative axis as it is, which ONNX does not allow."""
    if isinstance(source, int):
        source, destination = source % x.ndim, destination % x.ndim
    return torch.movedim(x, source, destination)


def _kitchen(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As comfy_kitchen computes it without its kernels."""
    name = op._qualified_op_name.removeprefix(_KITCHEN)
    # Its in-place forms compare addresses, which a trace has not. They only copy the other form's results back.
    if (form := getattr(eager, name.removesuffix("_"), None)) is None:
        raise UnsupportedError(f"comfy_kitchen has no plain form of its op '{name}'. Run this model in PyTorch.")
    with PlainForms():
        result = form(*args, **kwargs)
    if not name.endswith("_"):
        return result
    for target, value in zip(args, result if isinstance(result, tuple) else (result,), strict=False):
        target.copy_(value)
    return None


# The exporters disagree with PyTorch about rms_norm's default epsilon, or lack the op altogether.
_TORCH: dict[Any, Callable[..., Any]] = {
    functional.rms_norm: _rms_norm,
    functional.layer_norm: _layer_norm,
    functional.pad: _pad,
    torch.einsum: _einsum,
    torch.Tensor.diagonal: _diagonal,
    torch.Tensor.movedim: _movedim,
    torch.repeat_interleave: _repeat_interleave,
}


class PlainForms(TorchFunctionMode):
    """Swaps the ops while a trace runs on this thread."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.view, torch.Tensor.reshape) and not torch.jit.is_tracing():
            return _reshape(func, *args, **(kwargs or {}))
        if func in (torch.conv1d, torch.conv2d, torch.conv3d) and torch.jit.is_tracing():
            func = _convolution
        elif func in _TORCH:
            func = _TORCH[func]
        elif getattr(func, "_qualified_op_name", "").startswith(_KITCHEN):
            func = functools.partial(_kitchen, func)
        return func(*args, **(kwargs or {}))


def onnx_forms() -> dict[Any, Any]:
    """For ops that arise only inside the exporter."""
    op: Any = importlib.import_module("onnxscript").opset18

    def select_scatter(self: Any, src: Any, dim: int, index: int) -> Any:
        """A write to `x[..., index, :]`, as a choice. That fuses with its neighbours, and a scatter does not."""
        axis = dim % len(self.shape)
        length = op.Squeeze(op.Shape(self, start=axis, end=axis + 1))
        is_written = op.Equal(op.Range(0, length, 1), op.Add(length, index) if index < 0 else index)
        along_axis = op.Reshape(is_written, [-1] + [1] * (len(self.shape) - axis - 1))
        return op.Where(along_axis, op.Unsqueeze(src, [axis]), self)

    return {torch.ops.aten.select_scatter.default: select_scatter}
