"""AnvilAccelerate with FP8. ComfyUI's own weights are not packed as the engine needs, so each checkpoint gets one.

That engine takes the model's place for a whole sampler, which keeps PyTorch's copy of the weights out of VRAM.
"""

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.model_management
import comfy.model_patcher

from ..arch import architecture_of
from ..arch.base import Architecture
from ..export.build import REFIT
from ..export.bundle_export import export_bundle
from ..export.fp8 import fp8_matrices
from ..export.graph import GraphSpec
from ..export.twin import blueprint_of, make_twin, weights_of
from ..export.weights import PREFIX, refuse_packed_weights
from ..runtime.bundle import Bundle
from ..runtime.cache import key_of
from ..runtime.engine import Backend
from ..runtime.errors import AnvilError, BackendError, BundleError, ShortageError, UnsupportedError
from ..runtime.profile import Profile, Size
from . import folders, obstacles
from .borrowing_controls import refuse_control_loras
from .engine_patcher import EnginePatcher
from .feedback import Status, log, progress_bar
from .live_engines import ANY, EXACT, profile_for
from .loading import model_from_bundle
from .settings import FP8_PRECISION, engine_dtype
from .tampering import ModuleWatch, replaced_methods

# What an engine for any size is tuned for. It is the same for all calls, so that they all find one file.
_TUNED_PIXELS, _TUNED_VIDEO_PIXELS, _TUNED_FRAMES = 1024, 512, 21
_HEADROOM = 1.1

# By the loader's MODEL, so that another LoRA before the node finds the engine loaded.
_engines: weakref.WeakKeyDictionary[Any, dict[str, EnginePatcher]] = weakref.WeakKeyDictionary()


class Fp8Accelerator:
    def __init__(self, backend: Backend, stops: bool, shapes: str, node: str | None) -> None:
        self._backend, self._stops, self._shapes, self._status = backend, stops, shapes, Status(node)
        self.engine_runs = self.pytorch_runs = 0
        self._notice = ""  # of the latest run
        self._failures: dict[str, str] = {}

    def __deepcopy__(self, memo: Any) -> "Fp8Accelerator":
        """Some packs copy a sampler's options, which hold this one's methods."""
        return self

    def sample(self, executor: Any, noise: Any, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        own = guider.model_patcher, guider.conds, guider.model_options
        patcher, conds, options = own
        self._notice = ""
        self._status.show("Getting ready.")
        try:
            guider.model_patcher = self._stand_in(patcher, noise.shape, conds, options)
            # Sampling changes both, and PyTorch may have to start again from them.
            guider.conds = {name: [cond.copy() for cond in group] for name, group in conds.items()}
            guider.model_options = comfy.model_patcher.create_model_options_clone(options)
            self._status.show(f"Running on the FP8 engine, with {self._backend.built_with}.")
            result = executor(noise, *args, **kwargs)
        except (UnsupportedError, ShortageError, BackendError, BundleError) as error:
            reason = str(error)
        else:
            self.engine_runs += 1
            self._status.announce(
                f"The sampler ran on the FP8 engine, with {self._backend.built_with}. {self._notice}".strip()
            )
            return result
        finally:
            guider.model_patcher, guider.conds, guider.model_options = own
        self._hand_to_pytorch("The whole sampler runs", reason)
        self.pytorch_runs += 1
        return executor(noise, *args, **kwargs)

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._notice and not hasattr(executor.class_obj, "anvil_engine"):
            self._hand_to_pytorch("Some calls run", "An FP8 engine stands in only for a sampler's main model.")
        return executor(*args, **kwargs)

    def _hand_to_pytorch(self, what: str, reason: str) -> None:
        if self._stops:
            self._status.show(f"Stopped. {reason}")
            raise UnsupportedError(f"{reason} Set `on_unsupported` to pytorch to allow PyTorch.")
        self._notice = f"{what} in PyTorch. {reason}"
        log(self._notice, logging.WARNING)
        self._status.show(self._notice)

    def _stand_in(self, patcher: Any, shape: Sequence[int], conds: Any, options: Mapping[str, Any]) -> EnginePatcher:
        obstacles.refuse(obstacles.in_patcher(patcher))
        # The engine brings a model object of its own.
        obstacles.refuse(f"the model's replaced method '{name}'" for name in replaced_methods(patcher.model))
        if patcher.load_device != self._backend.device or patcher.get_additional_models_with_key("multigpu"):
            raise UnsupportedError(f"An FP8 engine runs on one GPU, {self._backend.device}. Choose no other.")
        refuse_control_loras(conds, "A full ControlNet runs beside the engine.")
        spec = self._spec(patcher, shape, [cond for group in conds.values() for cond in group])
        obstacles.refuse(obstacles.in_options(options["transformer_options"], spec.architecture))
        obstacles.refuse(obstacles.in_hooks(patcher, options.get("registered_hooks")))
        obstacles.refuse(
            f"a patch to '{key}'" for key in patcher.patches if key.removeprefix(PREFIX) not in spec.weights
        )
        network, watch = patcher.get_model_object("diffusion_model"), ModuleWatch(blueprint_of(spec.twin))
        if watch.changes(network):
            # They may be another branch's, which this takes off the shared network.
            comfy.model_management.unload_all_models()
            obstacles.refuse(watch.changes(network))
        stand_in: EnginePatcher = self._engine(patcher, spec).clone()
        for name in ("patches", "patches_uuid", "object_patches", "additional_models", "attachments"):
            setattr(stand_in, name, getattr(patcher, name))
        return stand_in

    def _spec(self, patcher: Any, shape: Sequence[int], conds: list[dict[str, Any]]) -> GraphSpec:
        network = patcher.get_model_object("diffusion_model")
        architecture = architecture_of(patcher.model, network)
        if architecture.takes_control and any(cond.get("control") is not None for cond in conds):
            architecture = architecture_of(patcher.model, network, control=True)
        model_dtype = patcher.get_model_object("manual_cast_dtype") or network.dtype
        dtype = engine_dtype(model_dtype, FP8_PRECISION, self._backend)
        refuse_packed_weights(network)
        twin = make_twin(type(network), patcher.model.model_config.unet_config, dtype)
        tokens = max((cond["cross_attn"].shape[1] for cond in conds if "cross_attn" in cond), default=1)
        profile = _profile(architecture, shape, tokens, self._shapes)
        return GraphSpec(architecture, twin, dtype, profile, weights_of(twin), fp8_matrices(twin))

    def _engine(self, patcher: Any, spec: GraphSpec) -> EnginePatcher:
        loaded = patcher
        while loaded.parent is not None and loaded.parent.model is patcher.model:
            loaded = loaded.parent
        known = _engines.setdefault(loaded, {})
        key = key_of(spec.profile.to_json(), spec.architecture.control, spec.dtype, self._backend.built_with)
        if key not in known or not known[key].model.anvil_engine.bundle.container.is_unchanged():
            if key in self._failures:  # a build takes minutes, so it is not tried again at every prompt
                raise UnsupportedError(self._failures[key])
            try:
                bundle = self._export(loaded, spec)
            except ShortageError:
                raise
            except Exception as error:
                reason = str(error) if isinstance(error, AnvilError) else f"{type(error).__name__}: {error}"
                self._failures[key] = f"No engine could be built. {reason}"
                raise UnsupportedError(self._failures[key]) from error
            # Weakly, or this table would keep the checkpoint in RAM for good.
            known[key] = model_from_bundle(bundle, weakref.proxy(loaded))
            known[key].model.anvil_engine.advice = ""
        folders.cache().mark_used(known[key].model.anvil_engine.bundle.path)
        return known[key]

    def _export(self, loaded: Any, spec: GraphSpec) -> Bundle:
        cache = folders.cache()
        if _HEADROOM * spec.total_bytes > cache.max_bytes:
            raise ShortageError(
                f"The FP8 engine needs over {spec.total_bytes / 1e9:.1f} GB, and the cache holds "
                f"{cache.max_bytes / 1e9:.1f} GB. Raise ANVIL_CACHE_GB, or use AnvilExport."
            )
        self._status.announce(f"Finding or building this checkpoint's FP8 engine for {spec.profile.label()}.")
        comfy.model_management.unload_all_models()
        base = loaded.clone()
        base.patches, base.object_patches = {}, {}
        bundle = export_bundle(
            base, spec, REFIT, self._backend, cache.folder, "", cache, progress_bar(), log, is_cached=True
        )
        cache.trim(keep=bundle.path)
        return bundle


def _profile(architecture: Architecture, shape: Sequence[int], tokens: int, shapes: str) -> Profile:
    frames = 1 + (shape[2] - 1) * architecture.frames_per_latent if len(shape) == 5 else 1
    height, width = (cells * architecture.downscale for cells in shape[-2:])
    size = Size(1, width, height, min(tokens, architecture.most_tokens), frames, architecture.reference_tokens[1])
    side, length = (_TUNED_VIDEO_PIXELS, _TUNED_FRAMES) if architecture.usual_frames else (_TUNED_PIXELS, frames)
    usual = size._replace(width=side, height=side, tokens=architecture.usual_tokens, frames=length)
    profile = profile_for(architecture, usual, ANY)
    if not profile.covers(size):
        profile = profile_for(architecture, size, ANY)
    if shapes == EXACT:
        ends = (profile.min, profile.opt, profile.max)
        return Profile(*(end._replace(width=width, height=height, frames=frames) for end in ends))
    return profile
