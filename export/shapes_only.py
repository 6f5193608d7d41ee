"""Lets the tracing exporter run a full-size network on the CPU without computing it.

On `meta`, that exporter folds constant tables into tensors that have no values.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..runtime.splitter import map_tensors, tensors_in
from .twin import META

_LARGEST_COMPUTED = 1024  # elements: enough for any arithmetic on shapes


def placeholder(like: torch.Tensor) -> torch.Tensor:
    """A CPU tensor of that shape and dtype, in one element's memory."""
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


class ShapesOnly(TorchDispatchMode):
    """Sits below the tracer, which still records every op."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or all(tensor.numel() <= _LARGEST_COMPUTED for _, tensor in tensors_in([args, kwargs], "")):
            return func(*args, **kwargs)
        if func._schema.name.endswith("_"):
            return args[0]
        if func is torch.ops.aten._convolution.default:
            func, args = torch.ops.aten.convolution.default, args[:9]
        on_meta = map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=META), args)
        return map_tensors(placeholder, func(*on_meta, **{name: kwargs[name] for name in kwargs if name != "device"}))
