"""What AnvilExport does."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils

from ..arch import architecture_of
from ..arch.base import Architecture
from ..export.authors import author_of
from ..export.build import FIXED, REFIT
from ..export.bundle import export_bundle
from ..export.meta_model import blueprint_of, make_meta_model, weights_of
from ..export.naming import Naming
from ..export.spec import GraphSpec
from ..export.trace.traced_names import traced_names
from ..export.weights.packing import packed_forms
from ..export.weights.sources import model_weights, refuse_packed_weights
from ..runtime.bundle.model import Bundle
from ..runtime.bundle.summary import speed_at_export
from ..runtime.errors import ACCELERATE_INSTEAD, AnvilError, UnsupportedError
from ..runtime.profile import Profile, Size
from ..runtime.wording import size_text
from . import folders, unsupported
from .feedback import Status, announce, current_node, progress_bar
from .guards import ModuleWatch
from .load.loading import model_from_bundle
from .load.patcher import EnginePatcher
from .load.speed import measure
from .settings import PACKED_PRECISIONS, backend_for, engine_dtype
from .written import remember_export

_ADVICE = f"Take it out of the MODEL that goes to this node, or {ACCELERATE_INSTEAD}."


@dataclass(frozen=True)
class ExportSettings:
    """AnvilExport's inputs. A minimum or maximum of 0 means the tuned value."""

    filename_prefix: str
    width: int
    height: int
    batch_size: int
    frames: int = 1
    min_width: int = 0
    max_width: int = 0
    min_height: int = 0
    max_height: int = 0
    min_batch_size: int = 0
    max_batch_size: int = 0
    max_prompt_tokens: int = 1024
    lora: bool = True
    controlnet: bool = False
    precision: str = "auto"
    backend: str = "auto"

    def profile(self, architecture: Architecture) -> Profile:
        if self.frames > 1 and not architecture.is_video:
            raise AnvilError(f"`frames` is {self.frames}, but {architecture.name} makes still images. Set it to 1.")
        # ComfyUI's latent nodes round sizes and lengths down in the same way.
        step, frame_step = architecture.downscale, architecture.frames_per_latent or 1
        frames = 1 + (self.frames - 1) // frame_step * frame_step

        def size(rows: int, width: int, height: int, tokens: int, reference_tokens: int) -> Size:
            width, height = (max(pixels // step, 1) * step for pixels in (width or self.width, height or self.height))
            return Size(rows or self.batch_size, width, height, tokens, frames, reference_tokens)

        tokens = min(self.max_prompt_tokens + architecture.image_tokens, architecture.most_tokens)
        fewest, usual, most = architecture.reference_tokens
        return Profile(
            size(self.min_batch_size, self.min_width, self.min_height, 1, fewest),
            size(self.batch_size, self.width, self.height, min(architecture.usual_tokens, tokens), usual),
            size(self.max_batch_size, self.max_width, self.max_height, tokens, most),
        )


def export_model(patcher: Any, settings: ExportSettings) -> tuple[EnginePatcher, str]:
    """The engine as a MODEL, and its name for AnvilLoad."""
    bundle = export_file(patcher, settings, *folders.export_target(settings.filename_prefix))
    exported = model_from_bundle(bundle, patcher)
    exported.engine.is_exports_output = True
    _time(patcher, exported, bundle)
    _carry_sampler_settings(patcher, exported)
    return exported, folders.engine_name(bundle.path)


def export_file(
    patcher: Any, settings: ExportSettings, folder: Path, prefix: str, naming: Naming | None = None
) -> Bundle:
    refuse_engine(patcher)
    backend = backend_for(patcher, settings.backend)
    network, config = patcher.get_model_object("diffusion_model"), patcher.model.model_config.unet_config
    unsupported.refuse(unsupported.in_patcher(patcher), _ADVICE)
    architecture = architecture_of(patcher.model, network, settings.controlnet)
    refuse_packed_weights(network)
    if settings.controlnet and not architecture.takes_control:
        raise UnsupportedError(f"A {architecture.name} network takes no ControlNet residuals. Turn `controlnet` off.")
    profile = settings.profile(architecture)
    dtype = engine_dtype(patcher.get_model_object("manual_cast_dtype") or network.dtype, settings.precision, backend)
    meta_model = make_meta_model(type(network), config, dtype)
    unsupported.refuse(unsupported.in_model_options(patcher, architecture), _ADVICE)

    # Makes room, and takes other branches' object patches and injections off the shared network.
    comfy.model_management.unload_all_models()
    byte = PACKED_PRECISIONS.get(settings.precision)
    packed = packed_forms(architecture, meta_model, model_weights(patcher), byte) if byte else {}
    spec = GraphSpec(architecture, meta_model, dtype, profile, weights_of(meta_model), packed)
    watch = ModuleWatch(blueprint_of(meta_model), traced_names=functools.partial(traced_names, spec))
    unsupported.refuse(watch.changes(network), _ADVICE)
    weight_mode = REFIT if settings.lora else FIXED
    status, cache = Status(current_node()), folders.cache()
    bundle = export_bundle(
        patcher, spec, weight_mode, backend, folder, prefix, cache, progress_bar(), status.note, status.building, naming
    )
    remember_export(bundle.path)
    _report(patcher, bundle, architecture)
    return bundle


def refuse_engine(patcher: Any) -> None:
    if isinstance(patcher, EnginePatcher):
        raise UnsupportedError("This MODEL is an engine already. Connect the checkpoint's loader to the export node.")


def _time(source: Any, exported: EnginePatcher, bundle: Bundle) -> None:
    engine, status = exported.engine, exported.engine.status
    status.show("Timing the engine against PyTorch.")
    engine.status = Status(None)  # these calls are not the prompt's
    timing = functools.partial(measure, source, exported, engine.architecture, bundle.manifest)
    engine.speed, engine.status = speed_at_export(bundle.manifest, folders.cache(), timing), status
    with status.record() as record:
        record.doing, record.speed_at_export = "", str(engine.speed or "")


def _carry_sampler_settings(source: Any, exported: EnginePatcher) -> None:
    """CFG functions and the like are code: they stay on the MODEL output, but no file can hold them."""
    exported.model_options = comfy.utils.deepcopy_list_dict(source.model_options)
    for kind, owner, wrapper in _foreign_wrappers(source):
        exported.add_wrapper_with_key(kind, owner, wrapper)


def _report(source: Any, bundle: Bundle, architecture: Architecture) -> None:
    manifest = bundle.manifest
    announce(
        f"{bundle.path.name}: {manifest.built_with}, {manifest.precision}, error against PyTorch {manifest.error:.2g}."
    )
    if formats := manifest.source["quantized"]:
        text = (
            f"The model's weights are {formats}, and the engine's are {manifest.precision}, in "
            f"{size_text(bundle.path.stat().st_size)}. The error is against what ComfyUI computes from that file."
        )
        if architecture.takes_fp8 and manifest.precision == manifest.dtype:
            byte = "int8" if "int8" in formats else "fp8"
            text += f" Set `precision` to {byte} in AnvilExport for an engine with one byte a weight."
        announce(text, logging.WARNING)
    options = {**source.model_options, **source.model_options["transformer_options"]}
    del options["transformer_options"]
    code = [(key, each) for key, value in options.items() for each in (value if type(value) is list else [value])]
    code += [(owner or kind, wrapper) for kind, owner, wrapper in _foreign_wrappers(source)]
    if names := dict.fromkeys(author_of(each, key) or key for key, each in code):
        again = "that node" if len(names) == 1 else "those nodes"
        announce(f"The file does not hold {', '.join(names)}: add {again} again after the loader.", logging.WARNING)


def _foreign_wrappers(patcher: Any) -> Iterator[tuple[str, Any, Any]]:
    return (entry for entry in unsupported.registered(patcher.wrappers) if entry[1] != unsupported.OUR_KEY)
