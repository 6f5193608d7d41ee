"""ComfyUI's flags for a rounded attention, which runs between an exported network's engines."""

from typing import NamedTuple

import comfy.ldm.modules.attention
import torch
from comfy.cli_args import args

from ..runtime.program.runner import Runner


class _Flag(NamedTuple):
    name: str
    title: str
    function: str  # in ComfyUI's attention module


# The first that is set wins, as in ComfyUI.
_FLAGS = (
    _Flag("use_ck_attention", "comfy-kitchen's INT8 attention", "attention_comfy_kitchen_int8"),
    _Flag("use_sage_attention", "SageAttention", "attention_sage"),
)


def has_attention_flag() -> bool:
    return _flag() is not None


def follow_attention_flag(runner: Runner) -> str:
    """Returns a notice if the engine cannot."""
    if (flag := _flag()) is None or runner.attend_with(_attend):
        return ""
    return (
        f"ComfyUI uses {flag.title}, but this engine has its own, exact attention. "
        "So the picture differs slightly from PyTorch's, and a large one can be faster in PyTorch."
    )


def _flag() -> _Flag | None:
    return next((flag for flag in _FLAGS if getattr(args, flag.name, False)), None)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
    flag, joined = _flag(), (each.flatten(2) for each in (query, key, value))
    assert flag is not None
    result: torch.Tensor = getattr(comfy.ldm.modules.attention, flag.function)(*joined, query.shape[2], scale=scale)
    return result.contiguous().view(query.shape)
