"""Refuses a size whose activations cannot fit, by a run on `meta`."""

import weakref
from collections.abc import Mapping
from typing import Any

import comfy.model_management
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..arch.base import Draw, forward_method, standing_in
from ..runtime.engine import Backend
from ..runtime.errors import ShortageError
from ..runtime.splitter import tensors_in
from ..runtime.wording import size_text
from .meta_model import META, borrowing, make_meta_model, weights_of
from .resources import ram_with_swap
from .spec import GraphSpec
from .trace.attention import plain_attention_in, plain_options


def require_room_for_check(spec: GraphSpec, backend: Backend, device: torch.device) -> None:
    """`device` is where PyTorch computes."""
    needed, size = activation_bytes(spec, backend.stores_scores and backend.device == device), spec.profile.opt
    on_gpu = device.type == "cuda"
    if needed > (free := comfy.model_management.get_free_memory(device) if on_gpu else ram_with_swap()):
        raise ShortageError(
            f"Checking an engine at {size.width}x{size.height} with a batch of {size.rows} needs at least "
            f"{size_text(needed)} of {'VRAM' if on_gpu else 'RAM'} ({size_text(free)} free), so nothing was built. "
            "Choose a smaller size, clip or batch."
        )


def activation_bytes(spec: GraphSpec, stores_scores: bool) -> int:
    """The most at once in the check's fp32 pass at the tuned size, with attention's whole matrix if `stores_scores`."""
    meta_model = make_meta_model(type(spec.meta_model), spec.architecture.config, torch.float32)
    call = spec.architecture.example(meta_model, spec.profile.opt, Draw(META, torch.float32))
    weights = {name: weight.to(META) for name, weight in weights_of(meta_model).items()}

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **settings: Any) -> torch.Tensor:
        q.new_empty(*q.shape[:-1], k.shape[-2] * stores_scores)
        return q.new_empty(*q.shape[:-1], v.shape[-1])

    forward = getattr(standing_in(meta_model), forward_method(type(meta_model)))
    with (
        torch.no_grad(),
        borrowing(meta_model, weights.__getitem__),
        plain_attention_in(meta_model, attend),
        _Peak() as peak,
    ):
        forward(call.pop("x"), call.pop("timestep"), **call, transformer_options=plain_options(attend))
    return peak.most


class _Peak(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.most = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for _, tensor in tensors_in(args, "")}
        self._alive.update({tensor.untyped_storage() for _, tensor in tensors_in(result, "")} - given)
        self.most = max(self.most, sum(storage.nbytes() for storage in self._alive))
        return result
