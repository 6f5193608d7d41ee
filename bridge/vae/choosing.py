"""Finds the engine for a call: one that is built on first use, one that the user named, or the best in the folders."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import torch

from ...export.vae.build import VaeBuild, working_bytes
from ...export.vae.source import VaeSource
from ...export.vae.verify import case_for_foreign_plan, verify
from ...runtime.backends import AUTO, open_backend
from ...runtime.cache import LIVE_SUFFIX
from ...runtime.dtypes import dtype_name, named_dtype
from ...runtime.engine import Backend
from ...runtime.errors import AnvilError, BackendError, BundleError, UnsupportedError
from ...runtime.summary import reason_against
from ...runtime.vae_file import VAE_SUFFIXES, VaeFile, open_vae_file
from ...runtime.vae_layout import ONE_PASS, STILL, STREAMED, TILES, VaeLayout
from .. import folders
from ..feedback import Status, check_cancel, log, progress_bar
from .resident import CoderPatcher, patcher_for

TILE_CHOICES = (AUTO, *map(str, TILES))


class Job(NamedTuple):
    frames: int  # of the clip, in pixels' time
    height: int
    width: int
    most_tile: int  # lowered after VRAM has run out
    edge_tiles: Callable[[VaeLayout], Sequence[tuple[int, int]]] = lambda layout: ()


class Choice(NamedTuple):
    layout: VaeLayout
    patcher: CoderPatcher


def tile_for(source: VaeSource, direction: str, setting: str) -> int:
    """0 for pictures that are not tiled."""
    if str(setting) not in TILE_CHOICES:
        raise AnvilError(f"There is no tile '{setting}'. Choose one of: {', '.join(TILE_CHOICES)}.")
    if setting != AUTO:
        return int(setting)
    return largest_tile(source, direction, _available_bytes(source.vae.device)) if source.family.takes_clips else 0


def largest_tile(source: VaeSource, direction: str, available_bytes: int) -> int:
    fitting = (tile for tile in TILES if _needed_bytes(source, VaeLayout(direction, STREAMED, tile)) <= available_bytes)
    return max(fitting, default=min(TILES))


def _needed_bytes(source: VaeSource, layout: VaeLayout) -> int:
    return working_bytes(source, layout, layout.tile**2) + 2 * int(source.vae.model_size())


def _available_bytes(device: torch.device) -> int:
    """With what ComfyUI can unload."""
    memory = comfy.model_management
    loaded = sum(model.loaded_size() for model in memory.loaded_models() if model and model.load_device == device)
    return int(memory.get_free_memory(device) + loaded - memory.extra_reserved_memory())


class Chooser(ABC):
    most_tile = max(TILES)  # lowered for good once a build has run out of memory
    builds_untiled = False  # whether `choose` may spend minutes on an engine that a large picture cannot use

    def __init__(self, source: VaeSource, direction: str, status: Status) -> None:
        self.source, self.direction, self.status = source, direction, status
        self._kept: dict[str, CoderPatcher] = {}  # ComfyUI refers to them only weakly

    @abstractmethod
    def choose(self, job: Job) -> Choice:
        """Raises UnsupportedError if the call is PyTorch's."""

    def would_build_less(self, job: Job) -> bool:
        """Whether a lower `most_tile` is worth another build."""
        return False

    def _patcher(self, file: VaeFile, backend: Backend) -> CoderPatcher:
        patcher = patcher_for(file, backend, self.source.family.latent_scale)
        if file.manifest is None and file.key not in self._kept:
            case = case_for_foreign_plan(self.source, file.layout)
            working = working_bytes(self.source, file.layout, file.layout.tile**2)
            comfy.model_management.load_models_gpu([patcher], memory_required=working)
            advice = "It was made from another VAE, or computes wrongly here. Move it away, and use AnvilExportVAE."
            verify(patcher.coder, [case], str(file.path), advice)
        self._kept[file.key] = patcher
        return patcher

    def _backend_of(self, file: VaeFile) -> Backend:
        return open_backend(file.backend_name, self.source.vae.device, folders.cache())

    def _mismatch(self, file: VaeFile) -> str:
        """Why the file is not for this VAE on this machine, or nothing."""
        manifest, family = file.manifest, self.source.family
        if (file.layout.mode != STILL) != family.takes_clips or (manifest and manifest.family != family.name):
            return f"It is not for a {family.title} VAE. Choose another, or make one with AnvilExportVAE."
        if manifest and manifest.weights != self.source.digest(self.direction, named_dtype(manifest.dtype)):
            return (
                f"It was made from other weights than this VAE's ({manifest.dtype} there, "
                f"{dtype_name(self.source.vae.vae_dtype)} here). Connect its own VAE, or export this one."
            )
        built_with = manifest.built_with if manifest else None
        return reason_against(file.backend_name, built_with, self.source.vae.device, folders.cache())


class BuiltOnUse(Chooser):
    def __init__(self, source: VaeSource, direction: str, status: Status, tile: str, backend: Backend) -> None:
        super().__init__(source, direction, status)
        self._tile, self._backend = tile, backend
        self.builds_untiled = not tile_for(source, direction, tile)

    def choose(self, job: Job) -> Choice:
        tile = tile_for(self.source, self.direction, self._tile)
        if not self.source.family.takes_clips:
            return Choice(VaeLayout(self.direction, STILL, tile), self._obtain(VaeLayout(self.direction, STILL)))
        layout = VaeLayout(self.direction, STREAMED, min(tile, job.most_tile) if self._tile == AUTO else tile)
        return Choice(layout, self._obtain(layout, job.edge_tiles(layout)))

    def would_build_less(self, job: Job) -> bool:
        return self._tile == AUTO and min(tile_for(self.source, self.direction, AUTO), job.most_tile) > min(TILES)

    def _obtain(self, layout: VaeLayout, edge_tiles: Sequence[tuple[int, int]] = ()) -> CoderPatcher:
        build, cache = VaeBuild(self.source, layout, self._backend, edge_tiles), folders.cache()
        path = cache.folder / f"vae-{build.identity}{LIVE_SUFFIX}"
        cache.mark_used(path)
        if (kept := self._kept.get(build.identity)) and (kept.loaded_size() or path.exists()):
            return kept

        def wait() -> None:
            self.status.show("Waiting for another ComfyUI that is building this engine.")
            check_cancel()

        with cache.building(build.identity, wait):
            if patcher := self._cached(path):
                return patcher
            self.status.announce(f"Building an engine, once: {layout}, with {self._backend.built_with}.")
            patcher = self._patcher(build.write(path, progress_bar()), self._backend)
        cache.trim(keep=path)
        return patcher

    def _cached(self, path: Path) -> CoderPatcher | None:
        try:
            patcher = self._patcher(open_vae_file(path), self._backend)
            try:
                comfy.model_management.load_models_gpu([patcher])
            except BackendError:  # TensorRT reports a full GPU as it does a damaged plan
                comfy.model_management.unload_all_models()
                comfy.model_management.load_models_gpu([patcher])
        except (BundleError, BackendError):  # new, evicted or damaged
            return None
        return patcher


class Named(Chooser):
    def __init__(self, source: VaeSource, direction: str, status: Status, names: str) -> None:
        """`names` may be AnvilExportVAE's output, which has a line for each direction."""
        super().__init__(source, direction, status)
        files = (open_vae_file(folders.engine_path(name)) for name in names.splitlines() if name)
        file = next((file for file in files if file.layout.direction == direction), None)
        if file is None:
            raise BundleError(f"`{direction}` is {names!r}, which holds no {direction}. Choose one from its list.")
        if reason := self._mismatch(file):
            raise BundleError(f"{file.path} cannot be used. {reason}")
        self._file = file

    def choose(self, job: Job) -> Choice:
        if reason := _reason_against_job(self._file.layout, job):
            raise UnsupportedError(reason)
        return Choice(self._file.layout, self._patcher(self._file, self._backend_of(self._file)))


class BestInFolders(Chooser):
    def __init__(self, source: VaeSource, direction: str, status: Status) -> None:
        super().__init__(source, direction, status)
        self._failures: dict[str, str] = {}

    def choose(self, job: Job) -> Choice:
        available = _available_bytes(self.source.vae.device)

        def order(file: VaeFile) -> tuple[int, ...]:
            return rank(file.layout, job, _needed_bytes(self.source, file.layout) - available)

        passed_over = []
        for file in sorted(self._files(), key=order):
            reason = self._failures.get(file.key) or _reason_against_job(file.layout, job)
            if not (reason := reason or self._mismatch(file) or self._other_dtype(file)):
                try:
                    return Choice(file.layout, self._patcher(file, self._backend_of(file)))
                except BackendError as error:  # only loading a bare plan shows what it was built for
                    reason = self._failures[file.key] = str(error)
                    log(reason, logging.WARNING)
            passed_over.append(f"{file.path.name}: {reason}")
        nearest = f"The nearest is {passed_over[0]}" if passed_over else "Make one with AnvilExportVAE."
        raise UnsupportedError(f"No {self.direction} in the tensorrt folders suits this VAE and call. {nearest}")

    def _files(self) -> Iterator[VaeFile]:
        for name in folders.engine_names(VAE_SUFFIXES):
            try:
                file = open_vae_file(folders.engine_path(name))
            except BundleError as error:
                log(str(error), logging.WARNING)
                continue
            if (
                file.layout.direction == self.direction
                and (file.layout.mode != STILL) == self.source.family.takes_clips
            ):
                yield file

    def _other_dtype(self, file: VaeFile) -> str:
        wanted = dtype_name(self._backend_of(file).compute_dtype(self.source.vae.vae_dtype))
        found = file.manifest.dtype if file.manifest else "float16"  # as the published plans do
        if found == wanted:
            return ""
        return f"It computes in {found}, and ComfyUI chose {wanted}. Choose it by name, or export again."


def rank(layout: VaeLayout, job: Job, missing_bytes: int) -> tuple[int, ...]:
    """Lowest is best: what VRAM allows, then no joins, then the least padding or the fewest joins, then large tiles."""
    has_joins = layout.mode == ONE_PASS and layout.frames < job.frames
    distance = abs(layout.frames - job.frames) if layout.mode == ONE_PASS else -1
    return layout.tile > job.most_tile, max(missing_bytes, 0), has_joins, distance, -layout.tile


def _reason_against_job(layout: VaeLayout, job: Job) -> str:
    if layout.mode == ONE_PASS and min(job.height, job.width) < layout.tile:
        return (
            f"The picture is {job.width}x{job.height}, and padding it to this engine's {layout.tile}x{layout.tile} "
            "would change its colours. Export with `frames` at 0, which takes any size."
        )
    if layout.frames == 1 and job.frames > 1:
        return f"The engine takes one frame, and the clip has {job.frames}. Export with `frames` at 0."
    return ""
