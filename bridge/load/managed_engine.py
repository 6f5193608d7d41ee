"""The engine behind a MODEL, whichever kind of file it comes from. All clones of that MODEL share it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...arch.base import Architecture, Network
from ...export.weights.sources import PREFIX, WeightPatcher
from ...refit.patched_engine import PatchedEngine
from ...runtime.errors import AnvilError
from ...runtime.program.runner import Runner
from .. import unsupported
from ..feedback import announce, current_node
from ..guards import ModuleWatch
from .patch_identity import PatchStack


class ManagedEngine(ABC):
    watch: ModuleWatch

    def __init__(self, architecture: Architecture, size_bytes: int, advice: str) -> None:
        """`advice` is the next step for a patch that the engine does not contain."""
        self.architecture, self.size_bytes, self.node = architecture, size_bytes, current_node()
        self.resident: PatchedEngine | None = None
        self._advice, self._streamed_bytes = advice, 0

    @property
    def loaded_bytes(self) -> int:
        return 0 if self.resident is None else self.size_bytes - self._streamed_bytes

    @property
    def runner(self) -> Runner:
        if self.resident is None:
            raise AnvilError("The engine was called while unloaded. Pass its MODEL to load_models_gpu() first.")
        return self.resident.runner

    @abstractmethod
    def load(self, network: Network, device: torch.device, room: float) -> bool:
        """True if it is loaded anew, and so has no patches. `room` is the VRAM that it may take."""

    def unload(self) -> None:
        resident, self.resident = self.resident, None
        if resident is not None:
            resident.close()

    def release(self) -> None:
        """At the end of a sampler."""
        self.watch.reset()
        if self.resident is not None:
            self.runner.release()

    def refuse(self, found: Iterable[str]) -> None:
        unsupported.refuse(found, self._advice)

    @abstractmethod
    def require_patchable(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def base_weights(self, names: Iterable[str]) -> dict[str, torch.Tensor]: ...

    def apply(self, patches: Mapping[str, Sequence[Any]], device: torch.device) -> None:
        resident, patching, started = self.resident, WeightPatcher(device), time.perf_counter()
        assert resident is not None
        wanted = {key.removeprefix(PREFIX): PatchStack(each) for key, each in patches.items() if key.startswith(PREFIX)}
        if not (changes := resident.changes_for(wanted)):
            return
        try:
            self._refit(resident, wanted, patching)
        except BaseException:
            self.unload()
            raise
        outcome = patching.report(len(wanted)) if wanted else "The engine is back to its exported weights."
        level = logging.WARNING if patching.misfits else logging.INFO
        announce(f"{outcome} Sent {len(changes)} in {time.perf_counter() - started:.2f} s.", self.node, level)

    @abstractmethod
    def _refit(self, resident: PatchedEngine, wanted: Mapping[str, PatchStack], patching: WeightPatcher) -> None: ...
