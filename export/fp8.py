"""FP8: which matrices take it, how they are packed, and what it does to PyTorch's result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import comfy.float
import comfy.utils
import torch
from torch.overrides import TorchFunctionMode

from ..arch.base import Architecture, Network
from ..runtime.dtypes import FP8
from ..runtime.errors import UnsupportedError
from .twin import block_matrices

LARGEST = 448.0
_ROUNDS_TO_LARGEST = 464.0
_ALIGNMENT = 16  # of both sides, for the tensor cores


class Packed(NamedTuple):
    """The matrix is `values` times `scale`."""

    values: torch.Tensor
    scale: torch.Tensor  # fp32, of shape [1]

    def unpacked(self) -> torch.Tensor:
        return self.values.float() * self.scale


def require_transformer(architecture: Architecture) -> None:
    if not architecture.takes_fp8:
        raise UnsupportedError(
            f"FP8 is for the transformer models that this pack knows, and this network is '{architecture.name}'. "
            "Set `precision` to auto."
        )


def fp8_matrices(twin: Network) -> list[str]:
    """The embeddings before the blocks and the layers after them stay in 16 bits."""
    matrices = block_matrices(twin)
    return [name for name, matrix in matrices.items() if not any(side % _ALIGNMENT for side in matrix.shape)]


def pack(name: str, weight: torch.Tensor, known_scale: torch.Tensor | None, patches_fp8: bool) -> Packed:
    """The scale is `known_scale` times a power of two, so a matrix that came from FP8 keeps its exact values.

    `patches_fp8` says that this is such a matrix with a patch added.
    """
    wide = weight.float()
    scale = torch.ones(1, device=wide.device) if known_scale is None else known_scale.to(wide).reshape(1)
    scale = torch.ldexp(scale, torch.frexp(wide.abs().amax() / (scale * _ROUNDS_TO_LARGEST)).exponent)
    values = (wide / scale).clamp_(-LARGEST, LARGEST)
    if patches_fp8:
        # To the nearest value, a patch smaller than FP8's steps would vanish.
        return Packed(comfy.float.stochastic_rounding(values, FP8, seed=comfy.utils.string_to_seed(name)), scale)
    return Packed(values.to(FP8), scale)


class Fp8Products(TorchFunctionMode):
    """Rounds as an FP8 engine does, which shows how much error is FP8's own. Lend it weights through `lend`."""

    def __init__(self, packed: Mapping[str, Packed]) -> None:
        super().__init__()
        self._packed = packed
        self._lent: torch.Tensor | None = None

    def lend(self, name: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        self._lent = Packed(*(part.to(device) for part in self._packed[name])).unpacked().to(dtype)
        return self._lent

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and args[1] is self._lent:
            rows = args[0].float()
            step = rows.abs().amax(-1, keepdim=True).clamp(min=1e-20) / LARGEST
            args = (((rows / step).clamp(-LARGEST, LARGEST).to(FP8).float() * step).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))
