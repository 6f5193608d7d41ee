"""One byte a weight: which matrices take it, how they are rounded, and what that does to PyTorch's result."""

from collections.abc import Mapping
from typing import Any

import comfy.float
import comfy.utils
import torch
from torch.overrides import TorchFunctionMode

from ...arch.base import Architecture, Network
from ...runtime.dtypes import FP8
from ...runtime.errors import UnsupportedError
from ...runtime.packed import LARGEST, Packed, rotated
from ..meta_model import block_matrices
from ..trace.holes import Form
from .sources import ModelWeight

_ROUNDS_TO_LARGEST = {FP8: 464.0, torch.int8: 128.5}
_ALIGNMENT = 16  # of both sides, for the tensor cores


def packed_forms(
    architecture: Architecture, meta_model: Network, sources: Mapping[str, ModelWeight], dtype: torch.dtype
) -> dict[str, Form]:
    """The embeddings before the blocks and the layers after them stay in 16 bits."""
    if not architecture.takes_fp8:
        raise UnsupportedError(
            f"FP8 and int8 are for the transformer models that this pack knows, and this network is "
            f"'{architecture.name}'. Set `precision` to auto."
        )
    matrices = block_matrices(meta_model).items()
    names = [name for name, matrix in matrices if not any(side % _ALIGNMENT for side in matrix.shape)]
    if dtype == FP8:
        return dict.fromkeys(names, Form(False, FP8, scales_rows=True))
    own = {name: each for name in names if (each := sources[name].packed) and each.values.dtype == dtype}
    if not own:
        raise UnsupportedError(
            "`precision` int8 keeps an int8 file's own weights, and this model has none. Set it to auto or fp8."
        )
    return {name: Form(False, dtype, len(each.scale), rotation=each.rotation) for name, each in own.items()}


def pack(name: str, weight: torch.Tensor, like: Packed | None, is_rounded: bool) -> Packed:
    """In the form of `like`, or else in FP8. Its scales are kept where they reach, so its own matrix stays exact.

    `is_rounded` says that this is such a matrix with a patch added. To the nearest value, a small one would vanish.
    """
    dtype = torch.int8 if like and like.values.dtype == torch.int8 else FP8
    wide, seed = rotated(weight.float(), rotation := like.rotation if like else 0), comfy.utils.string_to_seed(name)
    scale = like.scale.to(wide) if like else torch.ones(1, device=wide.device)
    excess = wide.abs().view(len(scale), -1).amax(1) / (scale * _ROUNDS_TO_LARGEST[dtype])
    if dtype == FP8:
        scale = torch.ldexp(scale, torch.frexp(excess).exponent)
        values = (wide / scale).clamp_(-LARGEST[FP8], LARGEST[FP8])
        return Packed(comfy.float.stochastic_rounding(values, FP8, seed=seed) if is_rounded else values.to(FP8), scale)
    scale = torch.where(excess > 1, scale * excess * _ROUNDS_TO_LARGEST[dtype] / LARGEST[dtype], scale)
    generator = torch.Generator(wide.device).manual_seed(seed)
    offset = torch.rand(wide.shape, generator=generator, device=wide.device) if is_rounded else 0.5
    return Packed((wide / scale[:, None] + offset).floor_().clamp_(-128, 127).to(dtype), scale, rotation)


class PackedMatmuls(TorchFunctionMode):
    """Rounds as an 8-bit engine does, which shows how much error is that form's own. Lend it weights through `lend`."""

    def __init__(self, packed: Mapping[str, Packed]) -> None:
        super().__init__()
        self._packed = packed
        self._lent: tuple[torch.Tensor, Packed] | None = None

    def lend(self, name: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        self._lent = self._packed[name].to(device).unpacked().to(dtype), self._packed[name]
        return self._lent[0]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and self._lent and args[1] is self._lent[0]:
            dtype, rotation = self._lent[1].values.dtype, self._lent[1].rotation
            rows, largest = rotated(args[0].float(), rotation), LARGEST[dtype]
            step = rows.abs().amax(-1, keepdim=True).clamp(min=1e-20) / largest
            rows = (rows / step).clamp(-largest, largest)
            rounded = rows.to(FP8).float() if dtype == FP8 else rows.round()
            args = (rotated(rounded * step, rotation).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))
