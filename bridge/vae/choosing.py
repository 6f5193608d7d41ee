"""Finds the engine for a call: one that is built on first use, one that the user named, or the best in the folders."""

import dataclasses
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import torch

from ...export.vae.build import VaeBuild, working_bytes
from ...export.vae.source import VaeSource
from ...export.vae.validate import case_without_checksum, validate
from ...runtime.backends.choice import AUTO, open_backend
from ...runtime.bundle.summary import reason_against
from ...runtime.bundle.vae import VAE_SUFFIXES, VaeFile, open_vae_file
from ...runtime.cache import LIVE_SUFFIX
from ...runtime.dtypes import dtype_name, named_dtype
from ...runtime.engine import Backend
from ...runtime.errors import AnvilError, BackendError, BundleError, DamagedError, ShortageError, UnsupportedError
from ...runtime.files import Stamp, stamp_of
from ...runtime.vae.layout import ONE_PASS, STILL, STREAMED, TILES, VaeLayout
from ...runtime.wording import size_text
from .. import folders
from ..feedback import Status, check_cancel, current_prompt, log, progress_bar
from .resident import VaeRunnerPatcher, patcher_for
from .tiling import Job, edge_tiles, has_whole_tiles_only, takes_own_tiles

TILE_CHOICES = (AUTO, *map(str, TILES))
# Engines for whole clips come in these steps. Beyond the last, attention's scores have 2^31 elements.
_UNTILED_SIDES = range(256, 1792 + 1, 256)


class Choice(NamedTuple):
    layout: VaeLayout
    patcher: VaeRunnerPatcher


def chosen_tile(setting: str) -> int:
    """0 for auto."""
    if str(setting) not in TILE_CHOICES:
        raise AnvilError(f"There is no tile '{setting}'. Choose one of: {', '.join(TILE_CHOICES)}.")
    return 0 if setting == AUTO else int(setting)


def tile_for(source: VaeSource, direction: str, setting: str) -> int:
    """0 for pictures that are not tiled."""
    if side := chosen_tile(setting):
        return side
    return largest_tile(source, direction, _available_bytes(source.vae.device)) if source.family.takes_clips else 0


def largest_tile(source: VaeSource, direction: str, available_bytes: int) -> int:
    layouts = (VaeLayout(direction, STREAMED, tile) for tile in TILES)
    fitting = (each.tile for each in layouts if _needed_bytes(source, each, each.tile**2) <= available_bytes)
    return max(fitting, default=min(TILES))


def _needed_bytes(source: VaeSource, layout: VaeLayout, pixels: int) -> int:
    return working_bytes(source, layout, pixels) + 2 * int(source.vae.model_size())


def _reason_against_vram(source: VaeSource, layout: VaeLayout, job: Job) -> str:
    needed = _needed_bytes(source, layout, math.prod(job.first_tile(job.tiling)))
    if needed <= (available := _available_bytes(source.vae.device)):
        return ""
    return f"For {job}, an engine needs about {size_text(needed)} of VRAM, and {size_text(available)} are free."


def _available_bytes(device: torch.device) -> int:
    """With what ComfyUI can unload."""
    memory = comfy.model_management
    loaded = sum(model.loaded_size() for model in memory.loaded_models() if model and model.load_device == device)
    return int(memory.get_free_memory(device) + loaded - memory.extra_reserved_memory())


class Chooser(ABC):
    left_to_pytorch: tuple[type[AnvilError], ...] = (UnsupportedError, ShortageError, BackendError)
    built_with = ""  # the backend of the latest engine
    builds_untiled = False  # whether `choose` may spend minutes on an engine that a large picture cannot use

    def __init__(self, source: VaeSource, direction: str, status: Status) -> None:
        self.source, self.direction, self.status = source, direction, status
        self._kept: dict[str, VaeRunnerPatcher] = {}  # ComfyUI refers to them only weakly
        self._compared: set[tuple[Path, Stamp]] = set()

    @abstractmethod
    def choose(self, job: Job) -> Choice:
        """Raises UnsupportedError if the call is PyTorch's."""

    def _patcher(self, file: VaeFile, backend: Backend) -> VaeRunnerPatcher:
        patcher = patcher_for(file, backend, self.source.family.latent_scale)
        if file.container is not None:
            file.container.check()
        if not file.has_checksum and (seen := (file.path, stamp_of(file.path))) not in self._compared:
            self._compare_with_pytorch(file, patcher)
            self._compared.add(seen)
        self._kept[file.key], self.built_with = patcher, str(backend.built_with)
        return patcher

    def _compare_with_pytorch(self, file: VaeFile, patcher: VaeRunnerPatcher) -> None:
        cache, record = folders.cache(), (file.path, stamp_of(file.path), "result")
        if file.manifest is not None and cache.was_checked(*record):  # only a manifest ties it to this VAE
            return
        case = case_without_checksum(self.source, file.layout)
        working = working_bytes(self.source, file.layout, file.layout.tile**2 * (file.layout.mode == ONE_PASS))
        patcher.unpatch_model()  # what is loaded may be from before a change to the file, or from a copy of it
        comfy.model_management.load_models_gpu([patcher], memory_required=working)
        cause = "It was made from another VAE" if file.manifest is None else "It is damaged"
        try:
            advice = f"{cause}, or computes wrongly here. Move it away, and use AnvilExportVAE."
            validate(patcher.runner, [case], str(file.path), advice)
        except BackendError:
            patcher.unpatch_model()  # or a sound copy of the file would share this engine
            raise
        cache.note_checked(*record)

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
        self._failures: dict[tuple[str, str | None], str] = {}  # by identity, and for a shortage by prompt

    def choose(self, job: Job) -> Choice:
        source, direction, tile = self.source, self.direction, tile_for(self.source, self.direction, self._tile)
        if not source.family.takes_clips:
            build = VaeBuild(source, VaeLayout(direction, STILL), self._backend)
            return Choice(VaeLayout(direction, STILL, tile), self._obtain(build))
        layout, main_tile = VaeLayout(direction, STREAMED, tile), (tile, tile)
        if self._tile == AUTO and not takes_own_tiles(layout, job):
            layout, main_tile = self._large_layout(job), job.first_tile(job.tiling)
        build = VaeBuild(source, layout, self._backend, edge_tiles(layout, job, main_tile), main_tile)
        return Choice(layout, self._obtain(build))

    def _large_layout(self, job: Job) -> VaeLayout:
        layouts = (VaeLayout(self.direction, STREAMED, side) for side in _UNTILED_SIDES)
        layout = next((each for each in layouts if takes_own_tiles(each, job)), None)
        if layout is None:
            reason = f"An engine takes up to {_UNTILED_SIDES[-1]} pixels a side, not {job}."
        elif not (reason := _reason_against_vram(self.source, layout, job)):
            return layout
        raise UnsupportedError(f"{reason} Set `tile` for an engine in tiles, which changes the picture a little.")

    def _obtain(self, build: VaeBuild) -> VaeRunnerPatcher:
        """A build takes minutes, so one that failed is not tried again at every call."""
        for_good, for_now = (build.identity, ""), (build.identity, current_prompt())
        if not (reason := self._failures.get(for_good) or self._failures.get(for_now)):
            try:
                return self._find_or_build(build)
            except Exception as error:
                reason = str(error) if isinstance(error, AnvilError) else f"{type(error).__name__}: {error}"
                if not isinstance(error, ShortageError):
                    self._failures[for_good] = reason
                elif current_prompt():
                    self._failures[for_now] = reason
        raise BackendError(f"No engine could be built. {reason}")

    def _find_or_build(self, build: VaeBuild) -> VaeRunnerPatcher:
        cache = folders.cache()
        path = cache.folder / f"vae-{build.identity}{LIVE_SUFFIX}"
        cache.mark_used(path)
        if (kept := self._kept.get(build.identity)) and kept.loaded_size():
            return kept

        def wait() -> None:
            self.status.show("Waiting for another ComfyUI that is building this engine.")
            check_cancel()

        with cache.building(build.identity, wait):
            if patcher := self._cached(path):
                return patcher
            with self.status.building(f"Building an engine, once: {build.layout}, with {self._backend.built_with}."):
                build.write(path, progress_bar())
            patcher = self._patcher(open_vae_file(path, cache), self._backend)
        cache.trim(keep=path)
        return patcher

    def _cached(self, path: Path) -> VaeRunnerPatcher | None:
        try:
            patcher = self._patcher(open_vae_file(path, folders.cache()), self._backend)
            try:
                comfy.model_management.load_models_gpu([patcher])
            except BackendError:  # TensorRT reports a full GPU as it does a damaged plan
                comfy.model_management.unload_all_models()
                comfy.model_management.load_models_gpu([patcher])
        except (BundleError, BackendError) as error:
            if path.exists():
                log(f"A cached engine cannot be used, so it is built again. {error}", logging.WARNING)
            return None
        return patcher


class Named(Chooser):
    left_to_pytorch = (UnsupportedError, ShortageError)

    def __init__(self, source: VaeSource, direction: str, status: Status, names: str) -> None:
        """`names` may be AnvilExportVAE's output, which has a line for each direction."""
        super().__init__(source, direction, status)
        files = (open_vae_file(folders.engine_path(name), folders.cache()) for name in names.splitlines() if name)
        file = next((file for file in files if file.layout.direction == direction), None)
        if file is None:
            raise BundleError(f"`{direction}` is {names!r}, which holds no {direction}. Choose one from its list.")
        if reason := self._mismatch(file):
            raise BundleError(f"{file.path} cannot be used. {reason}")
        if file.container is not None:
            file.container.check()  # so that damage stops this node
        self._file = file

    def choose(self, job: Job) -> Choice:
        if reason := _reason_against_job(self._file.layout, job):
            raise UnsupportedError(reason)
        return Choice(self._file.layout, self._patcher(self._file, self._backend_of(self._file)))


class BestInFolders(Chooser):
    """Takes only a file that gives ComfyUI's result: with no join, and with no tiles but those of a tiled node."""

    def __init__(self, source: VaeSource, direction: str, status: Status) -> None:
        super().__init__(source, direction, status)
        self._failures: dict[Path, str] = {}

    def choose(self, job: Job) -> Choice:
        passed_over = []
        for file in sorted(self._files(), key=lambda file: rank(file.layout)):
            reason = self._failures.get(file.path) or _reason_against_job(file.layout, job) or self._mismatch(file)
            if not (reason := reason or self._other_dtype(file) or self._reason_against_clip(file.layout, job)):
                layout = dataclasses.replace(file.layout, tile=0) if file.layout.mode == STILL else file.layout
                try:
                    return Choice(layout, self._patcher(file, self._backend_of(file)))
                except (BackendError, DamagedError) as error:  # only loading a bare plan shows what it was built for
                    reason = self._failures[file.path] = str(error)
                    log(reason, logging.WARNING)
            passed_over.append(f"{file.path.name}: {reason}")
        nearest = f"The nearest is {passed_over[0]}" if passed_over else "Make one with AnvilExportVAE."
        raise UnsupportedError(f"No {self.direction} in the tensorrt folders suits this VAE and call. {nearest}")

    def _files(self) -> Iterator[VaeFile]:
        for name in folders.engine_names(VAE_SUFFIXES):
            try:
                file = open_vae_file(folders.engine_path(name), folders.cache())
            except BundleError as error:
                log(str(error), logging.WARNING)
                continue
            if (
                file.layout.direction == self.direction
                and (file.layout.mode != STILL) == self.source.family.takes_clips
            ):
                yield file

    def _reason_against_clip(self, layout: VaeLayout, job: Job) -> str:
        if layout.mode == STILL:
            return ""
        if layout.mode == ONE_PASS and job.frames > layout.frames:
            return f"It takes {layout.frames} frames, not {job.frames}. Choose it by name to accept joins in the clip."
        if not takes_own_tiles(layout, job):
            return f"Its tiles of {layout.tile} are not ComfyUI's, which takes {job}. Choose it by name to accept them."
        if layout.mode == ONE_PASS and not has_whole_tiles_only(job):
            return "ComfyUI's tiles are smaller at this picture's edges. Choose it by name to accept whole ones there."
        return _reason_against_vram(self.source, layout, job)

    def _other_dtype(self, file: VaeFile) -> str:
        wanted = dtype_name(self._backend_of(file).compute_dtype(self.source.vae.vae_dtype))
        found = file.manifest.dtype if file.manifest else "float16"  # as the published plans do
        if found == wanted:
            return ""
        return f"It computes in {found}, and ComfyUI chose {wanted}. Choose it by name, or export again."


def rank(layout: VaeLayout) -> tuple[int, int]:
    """Lowest is best: any length, then the least padding, then the tuned size nearest to the picture's."""
    return layout.frames, layout.tile


def _reason_against_job(layout: VaeLayout, job: Job) -> str:
    if layout.mode == ONE_PASS and min(job.height, job.width) < layout.tile:
        return (
            f"The picture is {job.width}x{job.height}, and padding it to this engine's {layout.tile}x{layout.tile} "
            "would change its colours. Export with `frames` at 0, which takes any size."
        )
    if layout.frames == 1 and job.frames > 1:
        return f"The engine takes one frame, and the clip has {job.frames}. Export with `frames` at 0."
    return ""
