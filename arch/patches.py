"""Padding a latent to whole patches outside the engine, because circular padding does not export."""

import torch
from comfy.ldm.common_dit import pad_to_patch_size


def in_patches(x: torch.Tensor, patch: int) -> torch.Tensor:
    """[..., rows, patch, columns, patch]. From this shape, the trace can tell that no more padding is due."""
    x = pad_to_patch_size(x, (1,) * (x.ndim - 4) + (patch, patch))
    return x.unflatten(-1, (-1, patch)).unflatten(-3, (-1, patch))


def from_patches(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(-4, -3).flatten(-2)


def cropped(output: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return output[..., : x.shape[-2], : x.shape[-1]]


def patch_count(height: int, width: int, patch: int) -> int:
    return -(-height // patch) * -(-width // patch)
