"""What the earlier packs' loaders do. They take those packs' files, and Anvil's bundles under any name."""

import logging
import os
from pathlib import Path
from typing import Any

import comfy.model_management

from ..bridge import folders
from ..bridge.feedback import announce
from ..bridge.guards import ModuleWatch
from ..bridge.load.loading import model_from_bundle, patcher_for
from ..bridge.load.patcher import EnginePatcher
from ..export.meta_model import blueprint_of
from ..runtime.bundle.legacy import SUFFIXES, LegacyFile, open_legacy_file, starts_as_anvil_bundle
from ..runtime.bundle.model import open_bundle
from ..runtime.errors import UnsupportedError
from ..runtime.program.runner import Runner
from .architecture import DOWNSCALE, LegacyArchitecture
from .engine import LegacyEngine
from .kinds import ANY_FLUX, FLUX_DEV, FLUX_SCHNELL, REFORGE_TYPES, kind_named
from .network import LegacyNetwork
from .plan import TextAdapter, open_plan
from .plan_inputs import frames_per_clip, inputs_of
from .prediction import PredictionCheck
from .source import Source, open_source


def file_names() -> list[str]:
    """With the platform's own slash, as those packs list them and so as saved workflows have them."""
    return [name.replace("/", os.sep) for name in folders.engine_names(SUFFIXES)]


def type_by_name(path: Path, model_type: str) -> str:
    """Reforge's browser script kept model_type in step with the file's name, so its users never set it."""
    named = Path(path.stem).suffix.removeprefix(".")
    if named not in REFORGE_TYPES or named == model_type:
        return model_type
    announce(f"{path.name} is loaded as {named}, as its name says, and not as {model_type}.")
    return named


def load_file(path: Path, model_type: str) -> EnginePatcher:
    kind = kind_named(model_type)
    if not starts_as_anvil_bundle(path):
        patcher = _legacy_model(open_legacy_file(path), model_type)
        # The plan had to be loaded to be read. From here on, ComfyUI counts its memory and may unload it.
        comfy.model_management.load_models_gpu([patcher])
        return patcher
    patcher = model_from_bundle(open_bundle(path, folders.cache()), None)
    if not kind.describes(patcher.model):
        config = type(patcher.model.model_config).__name__
        announce(f"{path.name} records that its model is {config}, so model_type '{model_type}' is not used.")
    return patcher


def _legacy_model(file: LegacyFile, model_type: str) -> EnginePatcher:
    device = comfy.model_management.get_torch_device()
    comfy.model_management.free_memory(file.plan.length + comfy.model_management.minimum_inference_memory(), device)
    plan = open_plan(file, device, folders.cache())
    try:
        architecture = _architecture(plan, file, model_type)
        kind, inputs = architecture.kind, architecture.inputs
        adapter = TextAdapter(file, folders.cache()) if kind.is_anima else None
        source, model = _source_and_model(file, architecture, model_type)
        engine = LegacyEngine(file, plan, architecture, source)
        model.diffusion_model = LegacyNetwork(engine.run, engine.weight_layouts, inputs.dtype, kind.patch, adapter)
        if isinstance(source, str) and kind.is_image_unet:
            engine.prediction = PredictionCheck(model, model.model_type.name == "EPS", file.path.name)
        engine.watch = ModuleWatch(blueprint_of(model.diffusion_model))
    except BaseException:
        plan.close()
        raise
    return patcher_for(model, engine, lambda: _unloaded(_legacy_model(file, model_type)))


def _unloaded(patcher: EnginePatcher) -> EnginePatcher:
    """A copy is asked for to run it on another device."""
    patcher.engine.unload()
    return patcher


def _architecture(plan: Runner, file: LegacyFile, model_type: str) -> LegacyArchitecture:
    kind, inputs = kind_named(model_type), inputs_of(plan, file.path.name)
    if kind is ANY_FLUX:
        kind = FLUX_DEV if "guidance" in inputs.names else FLUX_SCHNELL
    inputs.require_kind(kind, file.path.name, model_type)
    frames = frames_per_clip(plan, inputs, file.path.name) if kind.is_clip else 1
    return LegacyArchitecture({}, DOWNSCALE, kind=kind, inputs=inputs, clip_frames=frames)


def _source_and_model(file: LegacyFile, architecture: LegacyArchitecture, model_type: str) -> tuple[Source | str, Any]:
    try:
        source, model = open_source(file)
    except UnsupportedError as error:
        text = f"{file.path.name} comes from an earlier pack, and is sampled as a plain {model_type} model."
        if file.weight_map:
            announce(f"{text} It cannot take a LoRA: {error}.", level=logging.WARNING)
        else:
            announce(text)
        inputs = architecture.inputs
        return str(error), architecture.kind.model_without_network(inputs.in_channels, inputs.dtype)
    announce(f"{file.path.name} comes from an earlier pack, and is sampled with the settings of {source.path.name}.")
    return source, model
