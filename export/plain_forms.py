"""Plain PyTorch forms, which export to ONNX, of ComfyUI's attention and comfy_kitchen's fused ops."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..runtime.errors import UnsupportedError


def plain_options() -> dict[str, Any]:
    """transformer_options under which the user's attention flag has no effect."""
    return {"optimized_attention_override": _attention}


def _attention(
    chosen_by_flags: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    heads: int,
    mask: torch.Tensor | None = None,
    attn_precision: Any = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    scale: float | None = None,
    **hints: Any,
) -> torch.Tensor:
    if not skip_reshape:
        width = int(q.shape[-1]) // heads
        q, k, v = (t.reshape(t.shape[0], t.shape[1], -1, width).transpose(1, 2) for t in (q, k, v))
    if mask is not None and mask.ndim == 3:
        mask = mask[:, None]
    output = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    return output if skip_output_reshape else output.transpose(1, 2).flatten(2)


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


_KITCHEN: dict[str, Callable[..., Any]] = {"apply_rope": _rope, "apply_rope1": _rope1}


class PlainForms(TorchFunctionMode):
    """Swaps the ops while a trace runs on this thread."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.view, torch.Tensor.reshape) and not torch.jit.is_tracing():
            return _reshape(func, *args, **(kwargs or {}))
        if func in (torch.conv1d, torch.conv2d, torch.conv3d) and torch.jit.is_tracing():
            func = _convolution
        elif func is functional.rms_norm:
            # The exporters disagree with PyTorch about its default epsilon, or lack it altogether.
            func = _rms_norm
        elif (name := getattr(func, "_qualified_op_name", "")).startswith("comfy_kitchen::"):
            func = _KITCHEN.get(name.removeprefix("comfy_kitchen::"))
            if func is None:
                raise UnsupportedError(
                    f"The op {name} has no ONNX form. Update the pack, or run this model in PyTorch."
                )
        return func(*args, **(kwargs or {}))
