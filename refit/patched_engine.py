"""An engine that is kept in step with whichever patches are wanted."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..runtime.program.runner import Runner
from ..runtime.progress import OnProgress

_BYTES_AT_ONCE = 256 * 2**20
# TensorRT-RTX compiles a kernel for each weight that it first refits, and Cancel works only between refits.
_WEIGHTS_AT_ONCE = 32

Compute = Callable[[str, Any], Mapping[str, torch.Tensor]]
"""From a weight's name and its patches, or None, to the engine's tensors: itself, and for an 8-bit matrix its scale."""


class PatchedEngine:
    """After any exception from a refit, close it: it is half patched."""

    def __init__(
        self, runner: Runner, in_place: Mapping[str, torch.Tensor], owner: Callable[[str], str] | None = None
    ) -> None:
        """It reads `in_place` where they lie. If its plan may have fused weights, `owner` names a tensor's weight."""
        self.runner, self._in_place, self._owner = runner, in_place, owner
        self._applied: dict[str, Any] = {}

    def changes_for(self, wanted: Mapping[str, Any]) -> list[str]:
        """`wanted` has a value for each patched weight that compares equal when its patches are the same."""
        return [name for name in {**self._applied, **wanted} if self._applied.get(name) != wanted.get(name)]

    def apply(self, wanted: Mapping[str, Any], compute: Compute, on_progress: OnProgress) -> None:
        self._send(self.changes_for(wanted), wanted, compute, on_progress)
        self._applied = dict(wanted)

    def send_again(self, names: Sequence[str], compute: Compute, on_progress: OnProgress) -> None:
        """The values that the engine should have already. With the right base weights, this changes nothing."""
        self._send(names, self._applied, compute, on_progress)

    def close(self) -> None:
        self._in_place = {}
        self.runner.close()

    def _send(
        self, names: Sequence[str], patches: Mapping[str, Any], compute: Compute, on_progress: OnProgress
    ) -> None:
        batch: dict[str, torch.Tensor] = {}
        for done, name in enumerate(names, 1):
            on_progress(done / len(names))
            for part, weight in compute(name, patches.get(name)).items():
                if part in self._in_place:
                    self._in_place[part].copy_(weight)
                else:
                    batch[part] = weight
            is_full = len(batch) >= _WEIGHTS_AT_ONCE or sum(each.nbytes for each in batch.values()) >= _BYTES_AT_ONCE
            if batch and (is_full or done == len(names)):
                while self._owner and (fused := set(self.runner.engines[0].companions(batch)) - batch.keys()):
                    for owner in map(self._owner, fused):
                        batch |= compute(owner, patches.get(owner))
                self.runner.refit(batch)
                batch = {}
