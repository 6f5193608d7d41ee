"""Attention as one exportable op, whichever implementation the user's launch flags chose."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from comfy.ldm.modules.attention import wrap_attn
from torch.nn import functional

Kernel = Callable[..., torch.Tensor]  # as scaled_dot_product_attention
_SCORES_AT_ONCE = 2**32  # a few seconds' work on a CPU, and a few hundredths on a GPU


def _sdpa(*args: Any, **kwargs: Any) -> torch.Tensor:
    return functional.scaled_dot_product_attention(*args, **kwargs)


def plain_options(kernel: Kernel = _sdpa) -> dict[str, Any]:
    """transformer_options under which the user's attention flag has no effect."""
    return {"optimized_attention_override": functools.partial(_attention, kernel)}


def in_parts(between: Callable[[], None]) -> Kernel:
    """Some queries at a time, as Cancel cannot stop an op, and a large picture's attention takes minutes."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attn_mask: Any, scale: float | None) -> torch.Tensor:
        step = max(_SCORES_AT_ONCE // (q.shape[:2].numel() * k.shape[2]), 1)
        if step >= q.shape[2] or attn_mask is not None:
            return _sdpa(q, k, v, attn_mask=attn_mask, scale=scale)
        parts = []
        for some in q.split(step, dim=2):
            between()
            parts.append(_sdpa(some, k, v, scale=scale))
            if q.is_cuda:
                torch.cuda.synchronize(q.device)
        return torch.cat(parts, dim=2)

    return attend


@contextlib.contextmanager
def plain_attention_in(meta_model: torch.nn.Module, kernel: Kernel = _sdpa) -> Iterator[None]:
    """For networks that do not pass their options on. ComfyUI's wrapper unpacks whatever they call attention with."""
    namespaces = [
        vars(sys.modules[name])
        for name in {type(module).__module__ for module in meta_model.modules()} & sys.modules.keys()
    ]
    originals = [
        (namespace, name, namespace[name])
        for namespace in namespaces
        for name in ("optimized_attention", "optimized_attention_masked")
        if name in namespace
    ]
    try:
        for namespace, name, original in originals:
            namespace[name] = wrap_attn(functools.partial(_attention, kernel, original))
        yield
    finally:
        for namespace, name, original in originals:
            namespace[name] = original


def _attention(
    kernel: Kernel,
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
    enable_gqa: bool = False,
    **hints: Any,
) -> torch.Tensor:
    if not skip_reshape:
        width = int(q.shape[-1]) // heads
        q, k, v = (t.reshape(t.shape[0], t.shape[1], -1, width).transpose(1, 2) for t in (q, k, v))
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    if mask is not None and mask.ndim == 3:
        mask = mask[:, None]
    output = kernel(q, k, v, attn_mask=mask, scale=scale)
    return output if skip_output_reshape else output.transpose(1, 2).flatten(2)
