"""The ONNX operators around a transformer's products, in PyTorch. Lengths, axes and indices are tensors on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dtypes import DTYPES_OF_ONNX


def _cast(x: Tensor, *, to: int) -> Tensor:
    return x.to(DTYPES_OF_ONNX[to])


def _concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def _conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] = (),
) -> Tensor:
    before, after = pads[: x.ndim - 2], pads[x.ndim - 2 :]
    if before != after or auto_pad != "NOTSET":
        raise ValueError(f"PyTorch cannot pad a convolution by {pads} or {auto_pad}")
    return torch.convolution(x, filters, bias, strides, before, dilations, False, [0] * len(before), group)


def _div(x: Tensor, divisor: Tensor) -> Tensor:
    return torch.div(x, divisor, rounding_mode=None if x.is_floating_point() else "trunc")


def _expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape.tolist()))


def _gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    if index.ndim:
        raise ValueError("several indices would need a copy on the device")
    return x.select(axis, int(index))


def _gemm(
    rows: Tensor,
    matrix: Tensor,
    bias: Tensor | None = None,
    *,
    transA: int = 0,
    transB: int = 0,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    factors = (rows.T if transA else rows, matrix.T if transB else matrix)
    return torch.mm(*factors) * alpha if bias is None else torch.addmm(bias, *factors, alpha=alpha, beta=beta)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axes: Tensor, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        return x if noop_with_empty_axes and not len(axes) else reduce(x, axes.tolist(), bool(keepdims))

    return operator


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([length if length or allowzero else x.shape[axis] for axis, length in enumerate(shape.tolist())])


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    spans = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        spans[at if axes is None else int(axes[at])] = slice(start, end, 1 if steps is None else int(steps[at]))
    return x[tuple(spans)]


def _split(x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    return torch.chunk(x, num_outputs, axis) if lengths is None else torch.split(x, lengths.tolist(), axis)


def _squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes.flatten().tolist())


def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(repeats.tolist())


def _transpose(x: Tensor, *, perm: list[int]) -> Tensor:
    return x.permute(perm)


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axis % (x.ndim + axes.numel()) for axis in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Cast": _cast,
    "Concat": _concat,
    "Conv": _conv,
    "Cos": torch.cos,
    "Div": _div,
    "Expand": _expand,
    "Gather": _gather,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Reciprocal": torch.reciprocal,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": _reshape,
    "Shape": _shape,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Slice": _slice,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": _squeeze,
    "Sub": torch.sub,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
