"""The engine behind a MODEL from an earlier pack's file, shared by all clones of that MODEL."""

import functools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...arch.base import Architecture, Network
from ...arch.dispatch import has_control, require_finite, run_on_engine
from ...export.verify import relative_error
from ...export.weights import PREFIX, WeightPatcher
from ...refit.mapped_engine import Compute, MappedEngine
from ...runtime.compiled.runner import Runner
from ...runtime.errors import AnvilError, UnsupportedError
from ...runtime.legacy_file import LegacyFile
from ...runtime.legacy_plan import open_plan
from ...runtime.splitter import Call
from .. import folders, obstacles
from ..feedback import announce, check_cancel, current_node
from ..patch_identity import PatchStack
from ..tampering import ModuleWatch
from .architecture import Foreign
from .prediction import PredictionCheck
from .source import Source

# The same weights give the same result but for the rounding of fused layers: what export allows a 16-bit engine.
_SAME_RESULT = 0.015


class ForeignEngine:
    watch: ModuleWatch
    prediction: PredictionCheck | None = None

    def __init__(self, file: LegacyFile, plan: Runner, architecture: Foreign, source: Source | str) -> None:
        """`plan` is the file's, loaded. Where there is no `source`, that argument says why."""
        self.architecture: Architecture = architecture
        self.size_bytes = file.plan.length
        self._file, self._source, self._node = file, source, current_node()
        self._inputs, self._profile = architecture.inputs, architecture.profile()
        self._proven: set[str] = set()
        self.resident: MappedEngine | None = MappedEngine(plan, file.weight_map, self._inputs.dtype)

    @property
    def loaded_bytes(self) -> int:
        return 0 if self.resident is None else self.size_bytes

    def load(self, network: Network, device: torch.device, room: float) -> bool:
        """These plans hold all of their weights, so none can be streamed."""
        if self.resident is not None:
            return False
        plan = open_plan(self._file, device, folders.cache())
        self.resident = MappedEngine(plan, self._file.weight_map, self._inputs.dtype)
        return True

    def unload(self) -> None:
        resident, self.resident = self.resident, None
        if resident is not None:
            resident.engine.close()

    def rest(self) -> None:
        self.watch.reset()
        if self.resident is not None:
            self.resident.engine.release()

    def refuse(self, found: Iterable[str]) -> None:
        obstacles.refuse(
            found, f"{self._file.path.name} comes from an earlier pack. Remove that, or use AnvilAccelerate instead."
        )

    def run(self, call: Call) -> torch.Tensor:
        found = [
            *obstacles.in_options(call.get("transformer_options", {}), self.architecture),
            *obstacles.in_arguments({name: call[name] for name in call if name != "control"}, self.architecture),
        ]
        self.refuse(found + ["the input 'control' (a ControlNet or T2I-Adapter)"] * has_control(call))
        if self.resident is None:
            raise AnvilError("The engine was called while unloaded. Pass its MODEL to load_models_gpu() first.")
        run = functools.partial(run_on_engine, self.architecture, None, self.resident.engine, self._profile)
        output = run(call)
        require_finite(output, call, "Export the checkpoint again, or use AnvilAccelerate in this loader's place.")
        if self.prediction is not None:
            self.prediction.require_match(run, call)
        return output

    def weight_layouts(self) -> Mapping[str, torch.Tensor]:
        return self._checkpoint().layouts

    def base_weights(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        weights = self._checkpoint().weights()
        return {name: weights[name].to(self._inputs.dtype) for name in names}

    def require_patchable(self, keys: Sequence[str]) -> None:
        layouts = self.weight_layouts()
        if unmapped := [
            key for key in keys if key.removeprefix(PREFIX) in layouts and key not in self._file.weight_map
        ]:
            raise UnsupportedError(
                f"The weight map of {self._file.path.name} lacks {len(unmapped)} of the {len(keys)} weights to be "
                f"patched, such as '{unmapped[0]}'. Export the checkpoint again: the new file takes patches to any."
            )

    def apply(self, patches: Mapping[str, Sequence[Any]]) -> None:
        resident = self.resident
        assert resident is not None
        wanted = {key: PatchStack(stack) for key, stack in patches.items() if key.startswith(PREFIX)}
        changes = resident.changes_for(wanted)
        if not changes:
            return
        self.require_patchable(changes)
        started, patching = time.perf_counter(), WeightPatcher(resident.engine.device)
        source = self._checkpoint()
        base = source.weights()

        def compute(key: str, stack: PatchStack | None) -> torch.Tensor:
            name = key.removeprefix(PREFIX)
            if name not in base:
                raise UnsupportedError(f"The refit needs '{name}', which {source.path} lacks. Export it again.")
            return patching.patched(name, base[name].to(self._inputs.dtype), stack.patches if stack else ())

        try:
            self._prove_source(resident, [key for key in changes if key not in self._proven], compute)
            resident.apply(wanted, compute, check_cancel)
        except BaseException:
            self.unload()
            raise
        outcome = patching.report(len(wanted)) if wanted else "The engine is back to its exported weights."
        level = logging.WARNING if patching.misfits else logging.INFO
        announce(f"{outcome} Sent {len(changes)} in {time.perf_counter() - started:.2f} s.", self._node, level)

    def _prove_source(self, resident: MappedEngine, keys: Sequence[str], compute: Compute) -> None:
        """The file has only its checkpoint's name. The right one's weights leave the engine's result as it is."""
        if not keys:
            return
        probe = self._inputs.probe()
        before = resident.engine.run(dict(probe))
        resident.send_again(keys, compute, check_cancel)
        change = relative_error(resident.engine.run(dict(probe)), before)
        if not change <= _SAME_RESULT:
            raise UnsupportedError(
                f"{self._checkpoint().path} is not the checkpoint that {self._file.path.name} was exported from: its "
                f"weights change the engine's result by {change:.3f}, and the limit is {_SAME_RESULT}. "
                "Put the right file under that name, or export again."
            )
        self._proven.update(keys)

    def _checkpoint(self) -> Source:
        if isinstance(self._source, str):
            raise UnsupportedError(
                f"{self._file.path.name} cannot take a LoRA or a merge: {self._source}. Export the checkpoint again "
                "with LoRA support. If a LoRA is only for the text encoder, give its node the checkpoint's MODEL, and "
                "the sampler the engine."
            )
        return self._source
