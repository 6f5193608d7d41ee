"""Attention as one exportable op, whichever implementation the user's launch flags chose."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional


def plain_options() -> dict[str, Any]:
    """transformer_options under which the user's attention flag has no effect."""
    return {"optimized_attention_override": _attention}


@contextlib.contextmanager
def plain_attention_in(twin: torch.nn.Module) -> Iterator[None]:
    """For networks that do not pass their options on to attention."""
    namespaces = [
        vars(sys.modules[name]) for name in {type(module).__module__ for module in twin.modules()} & sys.modules.keys()
    ]
    originals = [
        (namespace, name, namespace[name])
        for namespace in namespaces
        for name in ("optimized_attention", "optimized_attention_masked")
        if name in namespace
    ]
    try:
        for namespace, name, original in originals:
            namespace[name] = functools.partial(_overridden, original)
        yield
    finally:
        for namespace, name, original in originals:
            namespace[name] = original


def _overridden(original: Any, *args: Any, transformer_options: dict[str, Any] | None = None, **kwargs: Any) -> Any:
    override = (transformer_options or {}).get("optimized_attention_override", _attention)
    return override(original, *args, **kwargs)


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
