"""What a bundle holds and whether this machine can run it, in words. Only the manifest or header is read."""

import json
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends.choice import install_command, open_backend
from ..backends.ort import ONNXRUNTIME
from ..backends.trt_library import RTX, RTX_MAGIC, other_rtx_version
from ..cache import DiskCache, key_of
from ..engine import TITLES, BuiltWith
from ..errors import BackendError
from ..profile import Size
from ..vae.layout import PLAN_SUFFIX
from ..wording import counted, duration, plain, size_text
from .container import VAE, Container, unreadable
from .legacy import refuse_legacy_file
from .model import Manifest, open_bundle
from .vae import HEADER_BYTES, VaeFile, VaeManifest, open_vae_file

_LORA = {"refit": "yes", "fixed": "no (exported with lora off)"}


@dataclass(frozen=True)
class Summary:
    rows: dict[str, str]  # by label, in reading order
    runs_here: bool
    reason: str  # why not; empty if it runs


class Speed(NamedTuple):
    """The seconds for one call of that size."""

    size: Size
    in_pytorch: float
    on_engine: float

    def __str__(self) -> str:
        size, slow, fast = self
        sides = f"{size.width}x{size.height}" + f"x{size.frames}" * (size.frames > 1)
        call = f"{sides}, a batch of {size.rows} and a prompt of {counted(size.tokens, 'token')}"
        times = f"{duration(fast)} a call, against {duration(slow)} in PyTorch"
        return f"{slow / fast:.2f}x, measured at export for {call}: {times}"


def summarize(path: Path, device: torch.device, cache: DiskCache) -> Summary:
    is_bare_vae_plan = path.suffix.lower() == PLAN_SUFFIX
    if not is_bare_vae_plan:
        refuse_legacy_file(path)
    if is_bare_vae_plan or Container(path).kind == VAE:
        file = open_vae_file(path)
        if file.manifest is None:
            reason = _reason_against_bare_plan(file.header(), device, cache)
        else:
            reason = reason_against(file.backend_name, file.manifest.built_with, device, cache)
        return Summary({**_vae_rows(file), **_size_row(file.size_bytes)}, not reason, reason)
    manifest = open_bundle(path).manifest
    try:
        rows = {**_model_rows(manifest), **_build_rows(manifest), **_size_row(path.stat().st_size)}
    except OSError as error:
        raise unreadable(path, error) from error
    if speed := speed_at_export(manifest, cache):
        rows["Speed-up"] = str(speed)
    reason = reason_against(manifest.built_with.backend, manifest.built_with, device, cache)
    return Summary(rows, not reason, reason)


def speed_at_export(
    manifest: Manifest, cache: DiskCache, measure: Callable[[], tuple[float, ...]] = tuple
) -> Speed | None:
    """It is in the cache and not in the file, as it holds only for this machine."""
    name = f"{key_of('seconds at export', manifest.identity)}.timings"
    if not (seconds := json.loads(cache.read(name) or "[]")) and (seconds := measure()):
        cache.write(name, json.dumps(seconds).encode())
    return Speed(manifest.profile.opt, *seconds) if seconds else None


def _reason_against_bare_plan(header: bytes, device: torch.device, cache: DiskCache) -> str:
    if not header.startswith(RTX_MAGIC) or len(header) < HEADER_BYTES:
        return plain("It is not a TensorRT-RTX plan. Copy it again, or make it with AnvilExportVAE.")
    if reason := reason_against(RTX, None, device, cache):
        return reason
    return other_rtx_version(header, open_backend(RTX, device, cache).built_with.version)


def _vae_rows(file: VaeFile) -> dict[str, str]:
    if file.manifest is None:
        unknown = "TensorRT-RTX; whether it is whole and suits this GPU shows when it is loaded"
        return {"VAE": "seedvr2", "Holds": str(file.layout), "Built with": unknown}
    return {"VAE": file.manifest.family, "Holds": str(file.layout), **_build_rows(file.manifest)}


def _size_row(size_bytes: int) -> dict[str, str]:
    return {"File size": size_text(size_bytes)}


def _model_rows(manifest: Manifest) -> dict[str, str]:
    profile = manifest.profile
    tuned = f", tuned for {profile.opt.width}x{profile.opt.height}"
    patched = sum(bool(weight.get("patched")) for weight in manifest.weights.values())
    rows = {
        "Model": str(manifest.model.get("config", manifest.architecture)),
        "Checkpoint": str(manifest.source.get("name") or ""),
        "Quantized as": str(manifest.source.get("quantized") or ""),
        "Merged in": f"LoRAs or merges, in {counted(patched, 'weight')}" if patched else "",
        "Sizes": profile.label() + (tuned if profile.has_ranged_sides else ""),
        "Frames": profile.span("frames") if profile.max.frames > 1 else "",
        "Batch": f"any, {profile.span('rows')} in one call",
        "Prompt": f"up to {profile.max.tokens} tokens",
        "LoRA": _LORA[manifest.weight_mode],
        "ControlNet": "yes" if manifest.control else "no",
    }
    return {label: value for label, value in rows.items() if value}


def _build_rows(manifest: Manifest | VaeManifest) -> dict[str, str]:
    return {
        "Precision": manifest.precision if isinstance(manifest, Manifest) else manifest.dtype,
        "Built with": str(manifest.built_with),
        "Error against PyTorch": f"{manifest.error:.2g}",
    }


def reason_against(backend: str, built_with: BuiltWith | None, device: torch.device, cache: DiskCache) -> str:
    """Why this machine cannot run a plan, or nothing. Of a bare plan, only the backend is known."""
    if backend not in TITLES:
        return f"It was built with {built_with}, a backend that this release lacks. Update the pack, or export again."
    try:
        here = open_backend(backend, device, cache).built_with
    except BackendError as error:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
        origin = built_with or TITLES[backend]
        return f"It was built with {origin}, but this machine runs on {gpu} ({platform.system()}). {error}"
    return "" if built_with is None else mismatch(built_with, here)


def mismatch(built_with: BuiltWith, here: BuiltWith) -> str:
    """Why a plan does not suit this installation of its own backend, or nothing."""
    if _plan_suits(built_with, here):
        return ""
    text = f"It was built with {built_with}, but this machine has {here}. Export it again on this machine"
    # The version comes from the file, and ends up in a command that the user will run.
    if re.fullmatch(r"[\d.]+", built_with.version) and _plan_suits(
        built_with, here._replace(version=built_with.version)
    ):
        return f"{text}, or install that version:\n{install_command(built_with.backend, version=built_with.version)}"
    return f"{text}."


def _plan_suits(built_with: BuiltWith, here: BuiltWith) -> bool:
    if built_with.backend == ONNXRUNTIME:
        return True  # its plan is the graph itself
    # TensorRT-RTX's plans move between Windows and Linux.
    same_platform = built_with.platform == here.platform or built_with.backend == RTX
    return same_platform and (built_with.version, built_with.gpu) == (here.version, here.gpu)
