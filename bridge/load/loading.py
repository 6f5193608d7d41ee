"""A bundle file to an ordinary MODEL."""

import logging
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP

from ...export.description import rebuild_model
from ...export.meta_model import weights_of
from ...runtime.bundle.container import blaming, damaged
from ...runtime.bundle.legacy import refuse_legacy_file
from ...runtime.bundle.model import Bundle, open_bundle
from ...runtime.dtypes import FP8, scale_name
from ...runtime.errors import BundleError, UnsupportedError
from ...runtime.wording import counted
from .. import folders
from ..feedback import announce
from ..unsupported import OUR_KEY
from .borrowing_controls import lend_embedders, refuse_control_loras
from .bundle_engine import BundleEngine, backend_for_bundle
from .forward_override import ForwardOverride
from .managed_engine import ManagedEngine
from .patcher import EnginePatcher
from .placeholders import stand_in_for_pytorch


def load_model(path: Path, source: Any | None = None) -> EnginePatcher:
    """`source` is the MODEL that the engine was exported from, for when its checkpoint cannot be found."""
    refuse_legacy_file(path)
    if isinstance(source, EnginePatcher):
        raise UnsupportedError("The connected `model` is an engine, not a checkpoint. Connect the checkpoint's loader.")
    patcher = model_from_bundle(open_bundle(path, folders.cache()), source)
    if source is not None:
        _check_source(patcher.model.anvil_engine, source)
    return patcher


def model_from_bundle(bundle: Bundle, source: Any | None) -> EnginePatcher:
    manifest = bundle.manifest
    # So that a missing backend or another machine's engine stops this node, not the sampler.
    backend_for_bundle(bundle, comfy.model_management.get_torch_device())
    with blaming(bundle.path):
        model = rebuild_model(manifest.model, bundle.section("model"), len(manifest.weights))
        _require_same_weights(bundle, weights_of(model.diffusion_model))
        stand_in_for_pytorch(model.diffusion_model)
        engine = BundleEngine(bundle, model, source)
    ForwardOverride(model.diffusion_model, engine.run).install()
    lend_embedders(model)
    model.memory_required = engine.working_bytes
    return patcher_for(model, engine, lambda: model_from_bundle(bundle, source))


def _require_same_weights(bundle: Bundle, weights: Mapping[str, torch.Tensor]) -> None:
    listed = {name: weight["shape"] for name, weight in bundle.manifest.weights.items()}
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    if differing := [name for name in {**listed, **shapes} if shapes.get(name) != listed.get(name)]:
        raise BundleError(
            f"This ComfyUI's network differs from the one in {bundle.path.name} at {differing[0]!r:.200} and "
            f"{counted(len(differing) - 1, 'other weight')}. Export the model again."
        )
    packed = {name: torch.int8 for name, weight in bundle.manifest.weights.items() if "int8" in weight}
    packed |= {name: FP8 for name, weight in bundle.manifest.weights.items() if "fp8" in weight}
    scales = {scale_name(name): [(1,), tuple(listed[name][:1])] for name in packed}
    sections = {section: bundle.section(section) for section in ("bound", "outside", "kept")}
    for name, weight in bundle.manifest.weights.items():
        if "section" in weight and name not in sections.get(weight["section"], ()):
            raise damaged(bundle.path, f"it lacks the weight '{name}'")
    stored = {name: tensor for members in sections.values() for name, tensor in members.items()}
    for name in scales:
        if name not in stored or stored[name].dtype != torch.float32 or stored[name].shape not in scales[name]:
            raise damaged(bundle.path, f"it lacks the number '{name}'")
    for name in stored.keys() - scales.keys():
        dtypes = (weights[name].dtype, packed.get(name)) if name in weights else ()
        if stored[name].dtype not in dtypes or list(stored[name].shape) != shapes[name]:
            raise damaged(bundle.path, f"its tensor {name!r:.200} does not fit the network")


def patcher_for(model: Any, engine: ManagedEngine, load_again: Callable[[], EnginePatcher]) -> EnginePatcher:
    offload_device = comfy.model_management.unet_offload_device()
    weakref.finalize(model, engine.unload).atexit = False
    model.anvil_engine, model.device = engine, offload_device
    patcher = EnginePatcher(model, comfy.model_management.get_torch_device(), offload_device)
    patcher.cached_patcher_init = (lambda disable_dynamic=False: load_again(), ())
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, OUR_KEY, _before_sampling)
    return patcher


def _check_source(engine: BundleEngine, source: Any) -> None:
    try:
        engine.base.prove_source()
    finally:
        engine.base.close_source()
    if source.patches:
        announce(
            f"Only the checkpoint behind `model` is used, not its patches to {counted(len(source.patches), 'weight')}. "
            "LoRAs that were not exported with the engine belong after AnvilLoad.",
            level=logging.WARNING,
        )


def _before_sampling(executor: Any, patcher: Any, noise_shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    with patcher.model.anvil_engine.status.failing():
        refuse_control_loras(conds, patcher.model.anvil_engine.use_accelerate)
    return executor(patcher, noise_shape, conds, *args, **kwargs)
