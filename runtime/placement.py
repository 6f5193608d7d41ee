"""Where an engine's matrices live: in VRAM as far as it reaches, and otherwise in pinned RAM, which the GPU reads."""

import math
from collections.abc import Mapping

import psutil
import torch

from .errors import ShortageError
from .program.cuda_graphs import free_pinned_memory
from .wording import size_text

_ALIGNMENT = 256
# PyTorch rounds pinned blocks up to a power of two, so matrices share blocks of such a size.
_BLOCK_BYTES = 2**30


def place(weights: Mapping[str, torch.Tensor], device: torch.device, room: float = math.inf) -> dict[str, torch.Tensor]:
    """Copies. Of the matrices, at most `room` bytes go to a GPU."""
    matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2 and device.type == "cuda"}
    excess = sum(weight.nbytes for weight in matrices.values()) - room
    streamed = {}
    for name, weight in reversed(matrices.items()):
        if excess > 0:
            streamed[name] = weight
            excess -= weight.nbytes
    with torch.inference_mode(False):
        pinned = _pinned(streamed) if streamed else {}
        return {
            name: pinned[name] if name in pinned else weight.to(device, copy=True).contiguous()
            for name, weight in weights.items()
        }


def _pinned(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    sizes = {name: -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT for name, weight in weights.items()}
    free_pinned_memory()  # a load that failed may have left some
    total = left = sum(sizes.values())
    if total > (free := psutil.virtual_memory().available):
        raise _shortage(total, f"only {size_text(free)} of RAM are free to hold them")
    block, copies = torch.empty(0, dtype=torch.uint8), {}
    for name, weight in weights.items():
        if len(block) < sizes[name]:
            try:
                block = torch.empty(max(min(left, _BLOCK_BYTES), sizes[name]), dtype=torch.uint8, pin_memory=True)
            except RuntimeError as error:  # Windows pins only a part of its RAM
                raise _shortage(total, f"only {size_text(total - left)} of RAM could be pinned for them") from error
        copies[name] = block[: weight.nbytes].view(weight.dtype).view(weight.shape).copy_(weight)
        block, left = block[sizes[name] :], left - sizes[name]
    return copies


def _shortage(size: int, cause: str) -> ShortageError:
    return ShortageError(
        f"{size_text(size)} of the engine's weights do not fit in VRAM, and {cause}. "
        "Close other programs, or export a smaller model or one with 8-bit weights."
    )
