"""The engine behind a MODEL from AnvilLoad, shared by all clones of that MODEL."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..arch import architecture_named
from ..arch.base import Architecture, Network
from ..arch.dispatch import require_finite, run_on_engine
from ..arch.rope import RopeTables
from ..export.attention_flags import follow_attention_flag
from ..export.build import FIXED
from ..export.graph import GraphSpec
from ..export.packing import pack
from ..export.resources import within_memory
from ..export.traced_names import traced_names
from ..export.twin import blueprint_of, borrowing, make_twin, weights_of
from ..export.weights import PREFIX, WeightPatcher
from ..refit.patched_engine import PatchedEngine
from ..runtime.backends import open_backend
from ..runtime.bundle import Bundle
from ..runtime.compiled.runner import staging_bytes
from ..runtime.dtypes import FROM_WIDER, scale_name
from ..runtime.engine import Backend
from ..runtime.errors import AnvilError, BackendError, UnsupportedError
from ..runtime.profile import Profile
from ..runtime.splitter import Call
from ..runtime.summary import reason_against
from . import folders, obstacles
from .feedback import announce, check_cancel
from .patch_identity import PatchStack
from .placeholders import Placeholder
from .source import base_weights
from .tampering import ModuleWatch
from .untuned import untuned_notice

_WAVERING_BYTES = 2**28
_ADVICE = "Remove it, or use AnvilAccelerate, which takes any patch."
_OVERFLOW_ADVICE = "Lower the strength, or use AnvilAccelerate in AnvilLoad's place, which runs such calls in PyTorch."


def backend_for_bundle(bundle: Bundle, device: torch.device) -> Backend:
    built_with, cache = bundle.manifest.built_with, folders.cache()
    if reason := reason_against(built_with.backend, built_with, device, cache):
        raise BackendError(f"{bundle.path.name} cannot run here. {reason}")
    return open_backend(built_with.backend, device, cache)


def _traced_names(architecture: Architecture, dtype: torch.dtype, profile: Profile) -> set[str] | None:
    twin = make_twin(architecture.network_class, architecture.config, dtype)
    return traced_names(GraphSpec(architecture, twin, dtype, profile, weights_of(twin)))


class LoadedEngine:
    def __init__(self, bundle: Bundle, model: Any, source: Any | None, node: str | None) -> None:
        manifest, network = bundle.manifest, model.diffusion_model
        self.bundle, self.node = bundle, node
        self.architecture = architecture_named(manifest.architecture, model, manifest.control)
        weights = weights_of(network)
        self.base = base_weights(bundle, {name: weight.dtype for name, weight in weights.items()}, source)
        self.size_bytes = sum(
            tensor.nbytes for name in ("plan", "bound", "outside") for tensor in bundle.section(name).values()
        )
        matrices = (tensor for tensor in bundle.section("bound").values() if tensor.ndim == 2)
        self._least_bytes = self.size_bytes - sum(matrix.nbytes for matrix in matrices)
        self._placeholders = {name: weight for name, weight in weights.items() if isinstance(weight, Placeholder)}
        names = functools.partial(_traced_names, self.architecture, network.dtype, manifest.profile)
        self.watch = ModuleWatch(blueprint_of(network), weights.items(), names)
        self.resident: PatchedEngine | None = None
        self._rope = RopeTables()
        self._lending = contextlib.ExitStack()
        self._patching: WeightPatcher | None = None
        self._noticed: set[str] = set()  # in this sampler

    @property
    def loaded_bytes(self) -> int:
        return 0 if self.resident is None else self.size_bytes - self.resident.streamed_bytes

    def load(self, network: Network, device: torch.device, room: float) -> bool:
        if self.resident is not None and not self._is_worth_placing_again(room):
            return False
        self.unload()
        backend, name = backend_for_bundle(self.bundle, device), self.bundle.path.name
        doing = f"loading {name}, of which {self._least_bytes / 1e9:.1f} GB cannot be streamed from RAM"
        try:
            with within_memory(doing, "use AnvilAccelerate, with which ComfyUI offloads as usual"):
                self.resident = PatchedEngine(
                    self.bundle, backend, device, self._bytes_within(room) - self._least_bytes
                )
        except BackendError as error:
            raise BackendError(f"Could not load {self.bundle.path}. {error}") from error
        outside = {name: self._placeholders[name].with_values(weight) for name, weight in self.resident.outside.items()}
        lent = {**weights_of(network), **outside}
        self._lending.enter_context(borrowing(network, lent.__getitem__))
        self._patching = WeightPatcher(device)
        if streamed := self.resident.streamed_bytes:
            text = f"VRAM is short, so {streamed / 1e9:.1f} GB of {name} are streamed from RAM, which is slower."
            announce(text, self.node, logging.WARNING)
        return True

    @functools.cached_property
    def _staging_bytes(self) -> int:
        return staging_bytes(self.bundle.section("plan"), self.bundle.section("bound"))

    def _bytes_within(self, room: float) -> float:
        return self.size_bytes if self.size_bytes <= room else max(room - self._staging_bytes, self._least_bytes)

    def _is_worth_placing_again(self, room: float) -> bool:
        """Free VRAM wavers between prompts, and loading takes seconds."""
        loaded = self.loaded_bytes
        can_grow = loaded < self.size_bytes <= room or self._bytes_within(room) > loaded + _WAVERING_BYTES
        return can_grow or max(room, self._least_bytes) < loaded - _WAVERING_BYTES

    def unload(self) -> None:
        resident, self.resident = self.resident, None
        self._rope.clear()
        self._lending.close()
        if resident is not None:
            resident.close()

    def require_patchable(self, keys: Sequence[str]) -> None:
        if self.bundle.manifest.weight_mode == FIXED:
            raise UnsupportedError(
                f"{self.bundle.path.name} was exported with `lora` off, so it cannot take patches for "
                f"{len(keys)} weights. Export again with `lora` on (`enable_lora` on TensorRTExporterNode), "
                "or put the LoRA before AnvilExport."
            )

    def base_weights(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        try:
            return self.base.writable(list(names))
        finally:
            self.base.close_source()

    def apply(self, patches: Mapping[str, Sequence[Any]]) -> None:
        resident, patching = self.resident, self._patching
        assert resident is not None and patching is not None
        wanted = {
            key.removeprefix(PREFIX): PatchStack(stack) for key, stack in patches.items() if key.startswith(PREFIX)
        }
        changes = resident.changes_for(wanted)
        if not changes:
            return
        started = time.perf_counter()

        def compute(name: str) -> dict[str, torch.Tensor]:
            weight = patching.patched(name, self.base.get(name), wanted[name].patches if name in wanted else ())
            if (stored := self.base.packed(name)) is None:
                return {name: weight}
            is_rounded = self.bundle.manifest.weights[name].get("fp8") != FROM_WIDER and name in wanted
            matrix = pack(name, weight, stored, is_rounded)
            return {name: matrix.values, scale_name(name): matrix.scale}

        try:
            with within_memory(f"patching {self.bundle.path.name}", "put the LoRA before AnvilExport"):
                resident.apply(wanted, compute, check_cancel)
            self.bundle.container.require_unchanged()
        except BaseException:
            self.unload()
            raise
        finally:
            self.base.close_source()
        outcome = patching.report(len(wanted)) if wanted else "The engine is back to its exported weights."
        level = logging.WARNING if patching.misfits else logging.INFO
        announce(f"{outcome} Sent {len(changes)} in {time.perf_counter() - started:.2f} s.", self.node, level)

    def refuse(self, found: Iterable[str]) -> None:
        obstacles.refuse(found, _ADVICE)

    def run(self, network: Network, call: Call) -> torch.Tensor:
        self.refuse(
            [
                *obstacles.in_options(call.get("transformer_options", {}), self.architecture),
                *obstacles.in_arguments(call, self.architecture),
                *self.watch.changes_before_launch(network),
            ]
        )
        if self.resident is None:
            raise AnvilError("The engine was called while unloaded. Pass its MODEL to load_models_gpu() first.")
        engine, profile = self.resident.engine, self.bundle.manifest.profile
        of_flag = follow_attention_flag(engine)
        with self._rope.lent_to(call) as call, self.watch.checked_after(network, self.refuse):
            output = run_on_engine(self.architecture, network, engine, profile, call)
        require_finite(output, call, _OVERFLOW_ADVICE)
        of_size = untuned_notice(self.architecture, self.resident.backend, profile, self.architecture.size(call))
        for notice in (of_flag, of_size):
            if notice and notice not in self._noticed:
                self._noticed.add(notice)
                announce(notice, self.node, logging.WARNING)
        return output

    def rest(self) -> None:
        self._noticed.clear()
        self.watch.reset()
        self._rope.clear()
        if self.resident is not None:
            self.resident.engine.release()
            if not self.bundle.container.is_unchanged():
                text = f"{self.bundle.path.name} has changed on disk. This sampler ran on the copy that was loaded."
                announce(text, self.node, logging.WARNING)

    def working_bytes(self, input_shape: Sequence[int], cond_shapes: Any = None) -> float:
        """Stands in for the model's estimate of PyTorch's needs: what was measured at export, scaled by area."""
        manifest = self.bundle.manifest
        profile, tuned = manifest.profile, manifest.profile.opt
        clips = input_shape[0] // self.architecture.rows_per_clip(tuned)
        rows = min(max(clips, profile.min.rows), profile.max.rows)
        pixels = math.prod(input_shape[-2:]) * self.architecture.downscale**2
        return manifest.working_bytes * rows * pixels / max(tuned.rows * tuned.width * tuned.height, 1)
