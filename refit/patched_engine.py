"""A bundle's engine, kept in step with whichever patches are wanted."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..runtime.bundle import Bundle
from ..runtime.compiled.runner import Runner
from ..runtime.cuda_graphs import free_pinned_memory
from ..runtime.engine import Backend
from ..runtime.placement import place
from ..runtime.progress import OnProgress

PIECE_BYTES = 256 * 2**20
# TensorRT-RTX compiles a kernel for each weight that it first refits, and Cancel works only between pieces.
_PIECE_WEIGHTS = 32

Compute = Callable[[str], Mapping[str, torch.Tensor]]
"""A patched weight, as the engine's tensors: itself, and for an FP8 matrix its scale."""


class PatchedEngine:
    def __init__(self, bundle: Bundle, backend: Backend, model_device: torch.device, room: float) -> None:
        """`room` is the VRAM for the matrices. Those beyond it are streamed from RAM."""
        self.backend = backend
        self._bound = place(bundle.section("bound"), backend.device, room)
        self.streamed_bytes = sum(each.nbytes for each in self._bound.values() if each.device != backend.device)
        self.outside = place(bundle.section("outside"), model_device)  # for the layers that run in PyTorch
        self.engine = Runner.load(backend, bundle.section("plan"), bundle.manifest.graph["key"])
        self.engine.bind(self._bound)
        bundle.container.require_unchanged()
        self._applied: dict[str, Any] = {}

    def changes_for(self, wanted: Mapping[str, Any]) -> list[str]:
        """`wanted` has a value for each patched weight that compares equal when its patches are the same."""
        return [name for name in {**self._applied, **wanted} if self._applied.get(name) != wanted.get(name)]

    def apply(self, wanted: Mapping[str, Any], compute: Compute, on_progress: OnProgress) -> None:
        """Send the weights whose patches changed. After any exception, close this engine: it is half patched."""
        changes = self.changes_for(wanted)
        piece: dict[str, torch.Tensor] = {}
        piece_bytes = 0
        for done, name in enumerate(changes):
            on_progress(done / len(changes))
            for part, weight in compute(name).items():
                if (in_place := self._bound.get(part, self.outside.get(part))) is not None:
                    in_place.copy_(weight)
                else:
                    piece[part] = weight
                    piece_bytes += weight.nbytes
            if piece_bytes >= PIECE_BYTES or len(piece) == _PIECE_WEIGHTS:
                self.engine.refit(piece)
                piece, piece_bytes = {}, 0
        if piece:
            self.engine.refit(piece)
        self._applied = dict(wanted)

    def close(self) -> None:
        self._bound, self.outside = {}, {}
        self.engine.close()
        if self.streamed_bytes:
            free_pinned_memory()
