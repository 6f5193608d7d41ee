"""ComfyUI's --use-sage-attention, for the attention that runs between the pieces of a cut engine."""

import comfy.ldm.modules.attention
import comfy.model_management
import torch

from ..arch.base import Architecture
from ..arch.undeclared import Undeclared
from ..runtime.engine import Engine

_NOTICE = (
    "ComfyUI uses SageAttention, but this engine has its own, exact attention. "
    "So the picture differs slightly from PyTorch's, and a large one can be faster in PyTorch."
)


def sage_asks_for_a_cut(architecture: Architecture) -> bool:
    """Only of a transformer. VRAM does not allow a UNet's pieces."""
    return _uses_sage(architecture) and architecture.takes_fp8


def follow_sage_flag(architecture: Architecture, engine: Engine) -> str:
    """Returns a notice if the engine cannot."""
    follows = _uses_sage(architecture) and engine.attend_with(_attend)
    return _NOTICE if comfy.model_management.sage_attention_enabled() and not follows else ""


def _uses_sage(architecture: Architecture) -> bool:
    """An undeclared network may have attention that it keeps from SageAttention."""
    return comfy.model_management.sage_attention_enabled() and not isinstance(architecture, Undeclared)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
    joined = (each.flatten(2) for each in (query, key, value))
    result: torch.Tensor = comfy.ldm.modules.attention.attention_sage(*joined, query.shape[2], scale=scale)
    return result.contiguous().view(query.shape)
