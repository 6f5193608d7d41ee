"""What the three VAE nodes do."""

import logging
from pathlib import Path
from typing import Any

import comfy.sd

from ...export.naming import FREE, by_identity, free_or_same, state_of
from ...export.vae.build import VaeBuild
from ...export.vae.source import VaeSource
from ...runtime.backends.choice import AUTO
from ...runtime.backends.trt_library import RTX
from ...runtime.bundle.vae import VAE_SUFFIX, VAE_SUFFIXES
from ...runtime.errors import AnvilError, BundleError, UnsupportedError
from ...runtime.progress import OnProgress, part_of
from ...runtime.vae.layout import (
    DECODER,
    DIRECTIONS,
    ENCODER,
    FRAMES_PER_LATENT,
    MOST_FRAMES,
    ONE_PASS,
    PLAN_SUFFIX,
    STILL,
    STREAMED,
    VaeLayout,
    frames_for,
    latents_for,
)
from .. import folders
from ..accelerate.network import Engines
from ..feedback import Status, announce, current_node, progress_bar
from ..settings import backend_for
from ..unsupported import refuse
from ..written import remember_export
from .blocks import BlockRoute
from .choosing import BestInFolders, BuiltOnUse, Named, chosen_tile, tile_for
from .engine_vae import EngineVae, Route, plain, with_routes
from .resident import one_at_a_time
from .tiling import Job
from .unsupported import in_vae, replaced_methods

BOTH, PYTORCH = "both", "pytorch"
TARGETS = (BOTH, *DIRECTIONS)
_PLAN_FOLDER = "seedvr2"


def accelerate_vae(vae: Any, target: str = BOTH, tile: str = AUTO, backend: str = AUTO) -> Any:
    directions, side = _directions(target), chosen_tile(tile)
    if not isinstance(vae, comfy.sd.VAE) or vae.first_stage_model is None or replaced_methods(vae):
        announce(
            "This VAE is empty or runs another pack's code, so it passes through unchanged.", level=logging.WARNING
        )
        return vae
    engines = Engines(backend_for(vae.patcher, backend))
    try:
        source = _source(vae)
    except UnsupportedError:
        return with_routes(vae, {each: BlockRoute(each, engines, side) for each in directions})

    def route(direction: str) -> Route:
        blocks = None if source.family.takes_clips else BlockRoute(direction, engines, side)
        return Route(BuiltOnUse(source, direction, engines.status, tile, engines.backend), blocks)

    return with_routes(vae, {each: route(each) for each in directions})


def load_vae(vae: Any, encoder: str = AUTO, decoder: str = AUTO) -> EngineVae:
    source, status = _source(vae), Status(current_node())

    def route(direction: str, name: str) -> Route | None:
        if name == PYTORCH:
            return None
        return Route(
            BestInFolders(source, direction, status) if name == AUTO else Named(source, direction, status, name)
        )

    return with_routes(vae, {ENCODER: route(ENCODER, encoder), DECODER: route(DECODER, decoder)})


def export_vae(
    vae: Any, filename_prefix: str, target: str = BOTH, tile: str = AUTO, frames: int = 0, backend: str = AUTO
) -> list[str]:
    """The names of the files, one for each direction."""
    source = _source(vae)
    refuse(in_vae(source.vae), "Export the VAE as it is loaded.")
    layouts = [_layout(source, direction, tile, frames) for direction in _directions(target)]
    folder, prefix = folders.export_target(filename_prefix)
    opened, on_progress = backend_for(vae.patcher, backend), progress_bar()
    paths = []
    with one_at_a_time:
        for index, layout in enumerate(layouts):
            progress = part_of(on_progress, index / len(layouts), (index + 1) / len(layouts))
            paths.append(_export(VaeBuild(source, layout, opened), folder, prefix, progress))
            remember_export(paths[-1])
            announce(f"The {layout.direction} is in {paths[-1].name}.")
    return [folders.engine_name(path) for path in paths]


def vae_engine_names(direction: str) -> list[str]:
    """By name, so that listing reads no file. A file whose name says neither direction is listed for both."""
    (other,) = set(DIRECTIONS) - {direction}
    names = {name: Path(name).name.lower() for name in folders.engine_names(VAE_SUFFIXES)}
    return [name for name, last in names.items() if direction in last or other not in last]


def _source(vae: Any) -> VaeSource:
    if type(plain(vae)) is not comfy.sd.VAE:
        raise UnsupportedError(
            f"This VAE is a {type(vae).__module__}.{type(vae).__qualname__}, whose own code no engine contains. "
            "Load it with ComfyUI's own Load VAE node, or put AnvilAccelerateVAE in this node's place."
        )
    source = VaeSource(plain(vae))
    # As attributes, they would hide the engine's methods.
    refuse(replaced_methods(vae), "Connect the VAE without this node.")
    return source


def _directions(target: str) -> tuple[str, ...]:
    if target not in TARGETS:
        raise AnvilError(f"There is no target '{target}'. Choose one of: {', '.join(TARGETS)}.")
    return DIRECTIONS if target == BOTH else (target,)


def _layout(source: VaeSource, direction: str, tile: str, frames: int) -> VaeLayout:
    side = tile_for(source, direction, tile)
    if not frames:
        return VaeLayout(direction, STREAMED if source.family.takes_clips else STILL, side)
    if not source.family.takes_clips:
        raise AnvilError(f"`frames` is {frames}, but a {source.family.title} VAE's engines take stills. Set it to 0.")
    if frames not in range(1, MOST_FRAMES + 1, FRAMES_PER_LATENT):
        below = frames_for(latents_for(min(max(frames, 1), MOST_FRAMES - 1)))
        raise AnvilError(
            f"`frames` is {frames}, but SeedVR2 takes 4n+1, up to {MOST_FRAMES}. "
            f"Set it to {below} or {below + FRAMES_PER_LATENT}, or to 0 for engines that take any length."
        )
    return VaeLayout(direction, ONE_PASS, side, frames)


def _export(build: VaeBuild, folder: Path, prefix: str, on_progress: OnProgress) -> Path:
    layout, cache = build.layout, folders.cache()
    # Two VAEs may want one published name.
    with cache.building(layout.stem if layout.mode == ONE_PASS else build.identity, lambda: on_progress(0)):
        if layout.mode == ONE_PASS:
            folder = folder / _PLAN_FOLDER if folder == folders.export_folder() else folder
            path = folder / (layout.stem + (PLAN_SUFFIX if build.backend.built_with.backend == RTX else VAE_SUFFIX))
            state = state_of(path, build.identity, cache)
        else:
            naming = by_identity((prefix, build.source.family.name, layout.stem), build.identity, VAE_SUFFIX)
            path, state = free_or_same(folder, naming, build.identity, cache)
        if state == FREE:
            with Status(current_node()).building(f"Building the {layout.direction} with {build.backend.built_with}."):
                return build.write(path, on_progress).path
    if layout.mode == ONE_PASS:
        _require_usable(build, path)
    announce(f"{path.name} is there already, so nothing was built.")
    return path


def _require_usable(build: VaeBuild, path: Path) -> None:
    """The published name is the only one that such a file can have, and what holds it is never overwritten."""
    layout = build.layout
    try:
        named = Named(build.source, layout.direction, Status(None), folders.engine_name(path))
        named.choose(Job(layout.frames, layout.tile, layout.tile))
    except AnvilError as error:
        raise BundleError(
            f"{path} exists, and is not overwritten. Move it, or put another folder in filename_prefix. {error}"
        ) from error
