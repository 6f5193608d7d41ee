"""Plain PyTorch forms, which export to ONNX, of comfy_kitchen's fused ops and of ops that export badly."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..runtime.errors import UnsupportedError


def _rope1(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Each adjacent pair of channels, times its 2x2 matrix."""
    pairs = x.to(table.dtype).reshape(*x.shape[:-1], -1, 1, 2)
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2).to(x.dtype)


def _rope(q: torch.Tensor, k: torch.Tensor, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _rope1(q, table), _rope1(k, table)


def _rms_norm(
    x: torch.Tensor, normalized_shape: Any, weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    wide = x.float()
    mean_square = (wide * wide).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normed = (wide * torch.rsqrt(mean_square + (torch.finfo(torch.float32).eps if eps is None else eps))).to(x.dtype)
    return normed if weight is None else normed * weight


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


def _rope1_split_half(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Pairs channel i with channel i + half. Split or joined in fp32, the whole tensor would be kept in scratch."""
    first, second = (half.to(table.dtype) for half in x.chunk(2, dim=-1))
    halves = [(table[..., row, 0] * first + table[..., row, 1] * second).to(x.dtype) for row in (0, 1)]
    return torch.cat(halves, dim=-1)


def _normed(
    rotate: Callable[..., torch.Tensor], x: torch.Tensor, table: torch.Tensor, scale: Any, eps: float = 1e-6
) -> Any:
    return rotate(_rms_norm(x, x.shape[-1:], scale, eps), table)


def _normed_pair(
    rotate: Callable[..., torch.Tensor],
    q: Any,
    k: Any,
    table: Any,
    q_scale: Any,
    k_scale: Any,
    eps: float,
    rotated: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    if rotated not in (0, q.shape[-1]):
        raise UnsupportedError("RoPE on only a part of each head has no ONNX form. Run this model in PyTorch.")
    return _normed(rotate, q, table, q_scale, eps), _normed(
        rotate, k, table, q_scale if k_scale is None else k_scale, eps
    )


_KITCHEN: dict[str, Callable[..., Any]] = {
    "apply_rope": _rope,
    "apply_rope1": _rope1,
    "rms_rope": functools.partial(_normed_pair, _rope1),
    "rms_rope1": functools.partial(_normed, _rope1),
    "rms_rope_split_half": functools.partial(_normed_pair, _rope1_split_half),
}
# The exporters disagree with PyTorch about rms_norm's default epsilon, or lack the op altogether.
_TORCH: dict[Any, Callable[..., Any]] = {
    functional.rms_norm: _rms_norm,
    functional.pad: _pad,
    torch.einsum: _einsum,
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
        elif (name := getattr(func, "_qualified_op_name", "")).startswith("comfy_kitchen::"):
            func = _KITCHEN.get(name.removeprefix("comfy_kitchen::"))
            if func is None:
                raise UnsupportedError(
                    f"The op {name} has no ONNX form. Update the pack, or run this model in PyTorch."
                )
        return func(*args, **(kwargs or {}))
