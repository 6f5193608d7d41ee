"""Plain PyTorch forms, which export to ONNX, of comfy_kitchen's fused ops and of ops that export badly."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from comfy_kitchen.backends import eager
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...runtime.errors import UnsupportedError
from .holes import has_kitchen_kernels

_KITCHEN = "comfy_kitchen::"


def _rms_norm(
    x: torch.Tensor, normalized_shape: Any, weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    wide = x.float()
    mean_square = (wide * wide).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normed = (wide * torch.rsqrt(mean_square + (torch.finfo(torch.float32).eps if eps is None else eps))).to(x.dtype)
    return normed if weight is None else normed * weight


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
    """PyTorch's own form would fix a count that depends on the size."""
    if not isinstance(repeats, torch.SymInt) or dim is None:
        return torch.repeat_interleave(x, repeats, dim)
    dim %= x.ndim
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]).flatten(dim, dim + 1)


def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    """Of RoPE's 2x2 matrices. As slices, it can run inside an engine."""
    inner, outer = sorted((dim1 % x.ndim, dim2 % x.ndim), reverse=True)
    if offset or not all(statically_known_true(x.shape[axis] == 2) for axis in (inner, outer)):
        return torch.diagonal(x, offset, dim1, dim2)
    return torch.stack([x.select(inner, index).select(outer, index) for index in range(2)], dim=-1)


def _normalize(x: torch.Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None) -> torch.Tensor:
    if p != 2:
        return functional.normalize(x, p, dim, eps)
    wide = x.float()
    return (wide / (wide * wide).sum(dim, keepdim=True).sqrt().clamp(min=eps)).to(x.dtype)


def _batch_norm(x: torch.Tensor, mean: Any, variance: Any, **given: Any) -> torch.Tensor:
    if given["training"] or given["weight"] is None:
        return functional.batch_norm(x, mean, variance, **given)
    scale = given["weight"].float() * torch.rsqrt(variance.float() + given["eps"])
    by_channel = (-1, *[1] * (x.ndim - 2))
    return (x * scale.view(by_channel) + (given["bias"] - mean * scale).view(by_channel)).to(x.dtype)


def _adaptive_average(x: torch.Tensor, output_size: Any) -> torch.Tensor:
    """For channels-last pictures, PyTorch's own form changes its result's strides in place."""
    is_whole = output_size in (1, (1, 1))
    return x.mean((-2, -1), keepdim=True) if is_whole else functional.adaptive_avg_pool2d(x, output_size)


def _roll(x: torch.Tensor, shifts: Any, dims: Any = None) -> torch.Tensor:
    if not isinstance(dims, list | tuple) or any(abs(s) >= x.shape[d] for s, d in zip(shifts, dims, strict=True)):
        return torch.roll(x, shifts, () if dims is None else dims)
    for shift, axis in zip(shifts, dims, strict=True):
        cut = x.shape[axis] - shift if shift > 0 else -shift
        x = torch.cat([x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)], axis)
    return x


def _kitchen(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As comfy_kitchen computes it without its kernels, but for RoPE in a block, which stays a hole."""
    name = op._qualified_op_name.removeprefix(_KITCHEN)
    # Its in-place forms compare addresses, which a trace has not. They only copy the other form's results back.
    if (form := getattr(eager, name.removesuffix("_"), None)) is None:
        raise UnsupportedError(f"comfy_kitchen has no plain form of its op '{name}'. Run this model in PyTorch.")
    if "rope" in name and has_kitchen_kernels(args[0].device):  # an engine's take twice as long
        result = getattr(torch.ops.comfy_kitchen, name.removesuffix("_"))(*args, **kwargs)
    else:
        with Decompositions():
            result = form(*args, **kwargs)
    if not name.endswith("_"):
        return result
    for target, value in zip(args, result if isinstance(result, tuple) else (result,), strict=False):
        target.copy_(value)
    return None


_TORCH: dict[Any, Callable[..., Any]] = {
    functional.rms_norm: _rms_norm,
    functional.normalize: _normalize,
    functional.batch_norm: _batch_norm,
    functional.adaptive_avg_pool2d: _adaptive_average,
    functional.pad: _pad,
    torch.roll: _roll,
    torch.einsum: _einsum,
    torch.Tensor.diagonal: _diagonal,
    torch.repeat_interleave: _repeat_interleave,
}


class Decompositions(TorchFunctionMode):
    """Swaps the ops while a trace runs on this thread."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _TORCH:
            func = _TORCH[func]
        elif getattr(func, "_qualified_op_name", "").startswith(_KITCHEN):
            func = functools.partial(_kitchen, func)
        return func(*args, **(kwargs or {}))
