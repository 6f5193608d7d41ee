"""A Reforge bundle's engine, refitted through its weight map."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..runtime.compiled.runner import Runner
from ..runtime.errors import UnsupportedError
from ..runtime.legacy_file import MappedWeight
from ..runtime.progress import OnProgress
from .patched_engine import PIECE_BYTES

Compute = Callable[[str, Any], torch.Tensor]
"""A weight as the checkpoint lays it out, from its key and its patches. Those are None for a base weight."""


class MappedEngine:
    """After any exception from a refit, close the engine: it is half patched."""

    def __init__(self, engine: Runner, weight_map: Mapping[str, MappedWeight], dtype: torch.dtype) -> None:
        self.engine = engine
        self._map, self._dtype = weight_map, dtype
        self._keys = {weight.plan_name: key for key, weight in weight_map.items()}
        self._applied: dict[str, Any] = {}

    def changes_for(self, wanted: Mapping[str, Any]) -> list[str]:
        return [key for key in {**self._applied, **wanted} if self._applied.get(key) != wanted.get(key)]

    def apply(self, wanted: Mapping[str, Any], compute: Compute, on_progress: OnProgress) -> None:
        self._send(self.changes_for(wanted), wanted, compute, on_progress)
        self._applied = dict(wanted)

    def send_again(self, keys: Sequence[str], compute: Compute, on_progress: OnProgress) -> None:
        """The values that the engine should have already. With the right base weights, this changes nothing."""
        self._send(keys, self._applied, compute, on_progress)

    def _send(self, keys: Sequence[str], patches: Mapping[str, Any], compute: Compute, on_progress: OnProgress) -> None:
        def for_plan(key: str) -> torch.Tensor:
            weight = compute(key, patches.get(key))
            if self._map[key].transposed:
                weight = weight.permute(*reversed(range(weight.ndim)))
            return weight.to(self._dtype).reshape(self._map[key].shape).contiguous()

        piece: dict[str, torch.Tensor] = {}
        for done, key in enumerate(keys, 1):
            on_progress(done / len(keys))
            piece[self._map[key].plan_name] = for_plan(key)
            if done == len(keys) or sum(weight.nbytes for weight in piece.values()) >= PIECE_BYTES:
                while companions := [name for name in self.engine.engines[0].companions(piece) if name not in piece]:
                    piece.update({name: for_plan(self._key_of(name)) for name in companions})
                self.engine.refit(piece)
                piece = {}

    def _key_of(self, plan_name: str) -> str:
        if plan_name not in self._keys:
            raise UnsupportedError(
                f"The engine can take this patch only along with its weight '{plan_name}', which its weight map "
                "lacks. Export the checkpoint again: the new file takes patches to any weight."
            )
        return self._keys[plan_name]
