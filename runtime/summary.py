"""What a bundle holds and whether this machine can run it, in words. Only the manifest is read."""

import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from .backends import open_backend
from .bundle import Manifest, open_bundle
from .cache import DiskCache
from .engine import BuiltWith
from .errors import BackendError, BundleError
from .ort_backend import ONNXRUNTIME
from .profile import Profile
from .trt_library import RTX

_LORA = {"refit": "yes", "fixed": "no (exported with `lora` off)", "live": "yes"}


@dataclass(frozen=True)
class Summary:
    rows: dict[str, str]  # by label, in reading order
    runs_here: bool
    reason: str  # why not; empty if it runs


def summarize(path: Path, device: torch.device, cache: DiskCache) -> Summary:
    manifest = open_bundle(path).manifest
    try:
        rows = {**_model_rows(manifest), **_build_rows(manifest), "File size": f"{path.stat().st_size / 1e9:.2f} GB"}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{path} cannot be described ({error!r}). Copy it again, or export again.") from error
    reason = _obstacle(manifest, device, cache)
    return Summary(rows, not reason, reason)


def _model_rows(manifest: Manifest) -> dict[str, str]:
    profile = manifest.profile
    tuned = f", tuned for {profile.opt.width}x{profile.opt.height}"
    patched = sum(bool(weight.get("patched")) for weight in manifest.weights.values())
    rows = {
        "Model": str(manifest.model.get("config", manifest.architecture)),
        "Checkpoint": str(manifest.source.get("name") or ""),
        "Merged in": f"LoRAs or merges, in {patched} weights" if patched else "",
        "Sizes": profile.label() + (tuned if {"width", "height"} & set(profile.ranged_axes) else ""),
        "Frames": _span(profile, "frames") if profile.max.frames > 1 else "",
        "Batch": f"any, {_span(profile, 'rows')} in one call",
        "Prompt": f"up to {profile.max.tokens} tokens",
        "LoRA": _LORA[manifest.weight_mode],
        "ControlNet": "yes" if manifest.control else "no",
    }
    return {label: value for label, value in rows.items() if value}


def _build_rows(manifest: Manifest) -> dict[str, str]:
    return {
        "Precision": str(manifest.dtype),
        "Built with": str(manifest.built_with),
        "Error against PyTorch": f"{manifest.error:.2g}",
    }


def _span(profile: Profile, axis: str) -> str:
    low, high = getattr(profile.min, axis), getattr(profile.max, axis)
    return str(low) if low == high else f"{low} to {high}"


def _obstacle(manifest: Manifest, device: torch.device, cache: DiskCache) -> str:
    built_with = manifest.built_with
    if manifest.weight_mode == "live":
        return "It comes from AnvilAccelerate's cache and has no weights. Use AnvilExport."
    try:
        here = open_backend(built_with.backend, device, cache).built_with
    except BackendError as error:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
        return f"It was built with {built_with}, but this machine runs on {gpu} ({platform.system()}). {error}"
    if _plan_suits(built_with, here):
        return ""
    return f"It was built with {built_with}, but this machine has {here}. Export it again on this machine."


def _plan_suits(built_with: BuiltWith, here: BuiltWith) -> bool:
    if built_with.backend == ONNXRUNTIME:
        return True  # its plan is the graph itself
    # TensorRT-RTX's plans move between Windows and Linux.
    same_platform = built_with.platform == here.platform or built_with.backend == RTX
    return same_platform and (built_with.version, built_with.gpu) == (here.version, here.gpu)
