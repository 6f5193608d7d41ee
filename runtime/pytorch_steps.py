"""The steps of a cut graph that PyTorch computes."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .arena import Arena

# In a fixed order, so that every run picks the same kernel.
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    """All are rows x tokens x heads x width."""
    with sdpa_kernel(_KERNELS, set_priority=True):
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).contiguous()


def multiply(
    factors: list[torch.Tensor], matrix: torch.Tensor, bias: torch.Tensor | None, gelu: str | None, arena: Arena
) -> torch.Tensor:
    """A linear layer on the factors side by side. Each meets its own columns, so they need not be joined."""
    result = arena.take((*factors[0].shape[:-1], len(matrix)), matrix.dtype)
    flat, blocks = result.flatten(0, -2), matrix.split([factor.shape[-1] for factor in factors], dim=1)
    first, *others = ((factor.flatten(0, -2), block.T) for factor, block in zip(factors, blocks, strict=True))
    if bias is None:
        torch.mm(*first, out=flat)
    else:
        torch.addmm(bias, *first, out=flat)
    for pair in others:
        flat.addmm_(*pair)
    if gelu is not None:
        torch.ops.aten.gelu_(result, approximate=gelu)
    return result
