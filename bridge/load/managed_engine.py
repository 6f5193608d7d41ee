"""The engine behind a MODEL, whichever kind of file it comes from. All clones of that MODEL share it."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...arch.base import Architecture, Network
from ...export.weights.sources import PREFIX, WeightPatcher
from ...refit.patched_engine import PatchedEngine
from ...runtime.bundle.summary import Speed
from ...runtime.errors import AnvilError, OutOfProfileError
from ...runtime.program.runner import Runner
from ...runtime.splitter import Call
from .. import unsupported
from ..feedback import Status, current_node, log
from ..guards import ModuleWatch
from ..record import IN_PYTORCH_NS, ON_ENGINES, ON_ENGINES_NS, UNTIMED, WORK
from .patch_identity import PatchStack


class ManagedEngine(ABC):
    watch: ModuleWatch
    is_exports_output = False
    speed: Speed | None = None

    def __init__(self, architecture: Architecture, size_bytes: int) -> None:
        self.architecture, self.size_bytes = architecture, size_bytes
        self.status = Status(current_node())
        self.resident: PatchedEngine | None = None
        self._streamed_bytes = 0
        self._notes: dict[str, tuple[str, int]] = {}  # by subject, for as long as the engine stays as it is

    @property
    def title(self) -> str:
        return self.status.title("AnvilLoad")

    @property
    def use_accelerate(self) -> str:
        return f"replace {self.title} with the checkpoint's loader followed by AnvilAccelerate"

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
        resident, self.resident, self._notes = self.resident, None, {}
        if resident is not None:
            resident.close()

    def release(self) -> None:
        """At the end of a sampler."""
        self.watch.reset()
        if self.resident is not None:
            self.runner.release()

    def refuse(self, found: Iterable[str]) -> None:
        with self.status.failing():
            unsupported.refuse(found, f"Remove it, or {self.use_accelerate}, which takes any patch.")

    @contextlib.contextmanager
    def reported(self, call: Call) -> Iterator[None]:
        """Around a call of the network."""
        with self.status.failing():
            try:
                yield
            except OutOfProfileError as error:
                if not error.settings:
                    raise OutOfProfileError(f"{error} To run it, {self.use_accelerate}.") from error
                choose = "" if self.is_exports_output else f", run it, and choose its new file in {self.title}"
                raise OutOfProfileError(
                    f"{error} Give AnvilExport {error.settings}{choose}. Or {self.use_accelerate}."
                ) from error
        with self.status.record() as record:
            record.counts.update((WORK, ON_ENGINES))
            record.speed_at_export = str((speed := self.speed) or "")
            # The timing says nothing of another size, or of weights that come from RAM.
            if speed and speed.size == self.architecture.size(call) and not self._streamed_bytes:
                record.counts[IN_PYTORCH_NS] += round(speed.in_pytorch * 1e9)
                record.counts[ON_ENGINES_NS] += round(speed.on_engine * 1e9)
            else:
                record.counts[UNTIMED] += 1
            record.notes.update((text, level >= logging.WARNING) for text, level in self._notes.values())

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
        log(f"{outcome} Sent {len(changes)} in {time.perf_counter() - started:.2f} s.", level)
        self._notes.pop("patches", None)
        if wanted:
            self._notes["patches"] = outcome, level

    @abstractmethod
    def _refit(self, resident: PatchedEngine, wanted: Mapping[str, PatchStack], patching: WeightPatcher) -> None: ...
