"""The engine behind a MODEL from AnvilLoad, shared by all clones of that MODEL."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...arch import architecture_named
from ...arch.base import Architecture, Network
from ...arch.dispatch import require_finite, run_on_engine
from ...arch.rope import RopeTables
from ...export.attention_flags import follow_attention_flag
from ...export.build import FIXED
from ...export.meta_model import blueprint_of, borrowing, make_meta_model, weights_of
from ...export.resources import within_memory
from ...export.spec import GraphSpec
from ...export.trace.traced_names import traced_names
from ...export.weights.packing import pack
from ...export.weights.sources import WeightPatcher
from ...refit.patched_engine import PatchedEngine
from ...runtime.backends.choice import open_backend
from ...runtime.bundle.model import Bundle
from ...runtime.bundle.summary import reason_against, speed_at_export
from ...runtime.dtypes import FROM_WIDER, scale_name
from ...runtime.engine import Backend
from ...runtime.errors import BackendError, UnsupportedError
from ...runtime.placement import place
from ...runtime.profile import Profile
from ...runtime.program.cuda_graphs import free_pinned_memory
from ...runtime.program.runner import Runner, staging_bytes
from ...runtime.splitter import Call
from ...runtime.wording import counted, size_text
from .. import folders, unsupported
from ..feedback import check_cancel, log
from ..guards import ModuleWatch
from .dynamic_kernels import dynamic_kernels_notice
from .managed_engine import ManagedEngine
from .patch_identity import PatchStack
from .placeholders import Placeholder
from .source import base_weights

_WAVERING_BYTES = 2**28


def backend_for_bundle(bundle: Bundle, device: torch.device) -> Backend:
    built_with, cache = bundle.manifest.built_with, folders.cache()
    if reason := reason_against(built_with.backend, built_with, device, cache):
        raise BackendError(f"{bundle.path.name} cannot run here. {reason}")
    return open_backend(built_with.backend, device, cache)


def _traced_names(architecture: Architecture, dtype: torch.dtype, profile: Profile) -> set[str] | None:
    meta_model = make_meta_model(architecture.network_class, architecture.config, dtype)
    return traced_names(GraphSpec(architecture, meta_model, dtype, profile, weights_of(meta_model)))


class BundleEngine(ManagedEngine):
    def __init__(self, bundle: Bundle, model: Any, source: Any | None) -> None:
        self.bundle, manifest, network = bundle, bundle.manifest, model.diffusion_model
        size = sum(tensor.nbytes for name in ("plan", "bound", "outside") for tensor in bundle.section(name).values())
        super().__init__(architecture_named(manifest.architecture, model, manifest.control), size)
        weights = weights_of(network)
        self.base = base_weights(bundle, {name: weight.dtype for name, weight in weights.items()}, source)
        matrices = (tensor for tensor in bundle.section("bound").values() if tensor.ndim == 2)
        self._least_bytes = self.size_bytes - sum(matrix.nbytes for matrix in matrices)
        self._placeholders = {name: weight for name, weight in weights.items() if isinstance(weight, Placeholder)}
        names = functools.partial(_traced_names, self.architecture, network.dtype, manifest.profile)
        self.watch = ModuleWatch(blueprint_of(network), weights.items(), names)
        self.speed = speed_at_export(manifest, folders.cache())
        self._rope = RopeTables()
        self._lending = contextlib.ExitStack()
        self._noticed: set[str] = set()  # in this sampler

    def load(self, network: Network, device: torch.device, room: float) -> bool:
        if self.resident is not None and not self._is_worth_placing_again(room):
            return False
        self.unload()
        backend, name = backend_for_bundle(self.bundle, device), self.bundle.path.name
        doing = f"loading {name}, of which {size_text(self._least_bytes)} cannot be streamed from RAM"
        try:
            with within_memory(doing, f"{self.use_accelerate}, with which ComfyUI offloads as usual"):
                bound = place(
                    self.bundle.section("bound"), backend.device, self._bytes_within(room) - self._least_bytes
                )
                outside = place(self.bundle.section("outside"), device)  # for the layers that run in PyTorch
                runner = Runner.load(backend, self.bundle.section("plan"), self.bundle.manifest.graph["key"])
        except BackendError as error:
            raise BackendError(f"Could not load {self.bundle.path}. {error}") from error
        runner.bind(bound)
        self.bundle.container.require_unchanged()
        self.resident, self._backend = PatchedEngine(runner, bound | outside), backend
        self._streamed_bytes = sum(each.nbytes for each in bound.values() if each.device != backend.device)
        lent = weights_of(network) | {
            name: self._placeholders[name].with_values(each) for name, each in outside.items()
        }
        self._lending.enter_context(borrowing(network, lent.__getitem__))
        if streamed := self._streamed_bytes:
            text = f"VRAM is short, so {size_text(streamed)} of {name} are streamed from RAM, which is slower."
            log(text, logging.WARNING)
            self._notes["streaming"] = text, logging.WARNING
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
        self._rope.clear()
        self._lending.close()
        super().unload()
        if self._streamed_bytes:
            free_pinned_memory()

    def require_patchable(self, keys: Sequence[str]) -> None:
        if self.bundle.manifest.weight_mode == FIXED:
            raise UnsupportedError(
                f"{self.bundle.path.name} was exported with `lora` off, so it cannot take patches for "
                f"{counted(len(keys), 'weight')}. Turn `lora` on in AnvilExport, or put the LoRA before that node. "
                "Run it, and use its new file."
            )

    def base_weights(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        try:
            return self.base.writable(list(names))
        finally:
            self.base.close_source()

    def _refit(self, resident: PatchedEngine, wanted: Mapping[str, PatchStack], patching: WeightPatcher) -> None:
        def compute(name: str, stack: PatchStack | None) -> dict[str, torch.Tensor]:
            weight = patching.patched(name, self.base.get(name, patching.device), stack.patches if stack else ())
            if (stored := self.base.packed(name)) is None:
                return {name: weight}
            is_rounded = stack is not None and self.bundle.manifest.weights[name].get("fp8") != FROM_WIDER
            matrix = pack(name, weight, stored, is_rounded)
            return {name: matrix.values, scale_name(name): matrix.scale}

        try:
            with within_memory(f"patching {self.bundle.path.name}", "put the LoRA before AnvilExport"):
                resident.apply(wanted, compute, check_cancel)
            self.bundle.container.require_unchanged()
        finally:
            self.base.close_source()

    def run(self, network: Network, call: Call) -> torch.Tensor:
        with self.reported(call):
            return self._run(network, call)

    def _run(self, network: Network, call: Call) -> torch.Tensor:
        self.refuse(
            [
                *unsupported.in_options(call.get("transformer_options", {}), self.architecture),
                *unsupported.in_arguments(call, self.architecture),
                *self.watch.changes_before_launch(network),
            ]
        )
        runner, profile = self.runner, self.bundle.manifest.profile
        of_flag = follow_attention_flag(runner)
        with self._rope.lent_to(call) as call, self.watch.checked_after(network, self.refuse):
            output = run_on_engine(self.architecture, network, runner, profile, call)
        require_finite(output, call, f"Lower the strength, or {self.use_accelerate}.")
        of_size = dynamic_kernels_notice(self.architecture, self._backend, profile, self.architecture.size(call))
        for notice in (of_flag, of_size):
            if notice and notice not in self._noticed:
                self._noticed.add(notice)
                self.status.note(notice, logging.WARNING)
        return output

    def release(self) -> None:
        super().release()
        self._noticed.clear()
        self._rope.clear()
        if self.resident is not None and not self.bundle.container.is_unchanged():
            text = f"{self.bundle.path.name} has changed on disk. This sampler ran on the copy that was loaded."
            self.status.note(text, logging.WARNING)

    def working_bytes(self, input_shape: Sequence[int], cond_shapes: Any = None) -> float:
        """Stands in for the model's estimate of PyTorch's needs: what was measured at export, scaled by area."""
        manifest = self.bundle.manifest
        profile, tuned = manifest.profile, manifest.profile.opt
        clips = input_shape[0] // self.architecture.rows_per_clip(tuned)
        rows = min(max(clips, profile.min.rows), profile.max.rows)
        pixels = math.prod(input_shape[-2:]) * self.architecture.downscale**2
        return manifest.working_bytes * rows * pixels / max(tuned.rows * tuned.width * tuned.height, 1)
