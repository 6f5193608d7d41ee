"""What the earlier packs' export nodes do: an Anvil bundle, under the name and in the folder that they would use."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import comfy.sd
import folder_paths

from ..arch import architecture_of
from ..arch.base import Architecture
from ..bridge import folders
from ..bridge.exporting import ExportSettings, export_file, refuse_engine
from ..runtime.errors import AnvilError
from ..runtime.profile import Profile
from .kinds import REFORGE_TYPES

_MODEL_FOLDERS = ("checkpoints", "diffusion_models")
# The tokens in one unit of a context input, by architecture.
_ORIGINAL_TOKENS = {"unet": 77, "sd3": 154, "auraflow": 256, "flux": 256}
_REFORGE_TOKENS = {"SD15": 77, "SDXL": 231, "SD3": 154, "AuraFlow": 512, "Flux": 512, "Anima": 512}
# AnvilExport's limit. SwarmUI's context_max would be twice that for Flux, and take its tensors past 2**31 elements.
_MOST_TOKENS = 16384


class Range(NamedTuple):
    min: int
    opt: int
    max: int

    @classmethod
    def around(cls, low: int, tuned: int, high: int) -> "Range":
        """An end of 0 means the tuned value, and a range that leaves that out is widened."""
        return cls(min(low or tuned, tuned), tuned, max(high, tuned))


class Request(NamedTuple):
    filename_prefix: str
    batch: Range
    width: Range
    height: Range
    context: Range
    frames: int


@contextlib.contextmanager
def _without_anvils_settings() -> Iterator[None]:
    try:
        yield
    except AnvilError as error:
        if not re.search(r"\b(precision|backend|lora off)\b", str(error)):
            raise
        raise type(error)(f"{error} This node lacks that setting, so use AnvilExport in its place.") from error


@_without_anvils_settings()
def export_as_original(patcher: Any, request: Request, static: bool) -> None:
    architecture = _architecture(patcher)
    folder, prefix = _target(request.filename_prefix)
    if "%" in request.filename_prefix:  # such as %year%, which that pack had ComfyUI fill in
        output = folder_paths.get_output_directory()
        folder, prefix = _target(folder_paths.get_save_image_path(request.filename_prefix + "_", output)[-1][:-1])
    # Its nodes have num_video_frames for every model, and read it only for video.
    frames = _clip_frames(request.frames) if architecture.is_video else 1
    rows = Range(*(clips * (frames if architecture.name == "svd" else 1) for clips in request.batch))
    sizes = "-".join(
        f"{letter}-{ends.opt}" if static else f"{letter}-{ends.min}-{ends.max}-{ends.opt}"
        for letter, ends in (("b", rows), ("h", request.height), ("w", request.width))
    )
    stem = f"{prefix}_${'stat' if static else 'dyn'}-{sizes}"
    settings = _settings(request, _ORIGINAL_TOKENS.get(architecture.name, architecture.usual_tokens), frames, True)
    export_file(patcher, settings, folder, prefix, lambda attempt: f"{stem}_{attempt:05}_.engine")


@_without_anvils_settings()
def export_as_reforge(model_name: str, request: Request, lora: bool) -> None:
    folder, prefix = _target(request.filename_prefix)
    patcher = _load_model(model_name)
    architecture = _architecture(patcher)
    model_type = next(
        (name for name, kind in REFORGE_TYPES.items() if kind.describes(patcher.model)),
        "SD15" if architecture.name == "unet" else type(patcher.model.model_config).__name__,
    )
    frames = request.frames if architecture.is_video else 1
    if model_type == "Anima":  # for which it counts latent frames
        frames = 1 + (request.frames - 1) * architecture.frames_per_latent
    ranges = {"BS": request.batch, "W": request.width, "H": request.height, "CM": request.context}
    parts = [f"{key}{ends.opt if ends.min == ends.max else '-'.join(map(str, ends))}" for key, ends in ranges.items()]
    stem = prefix + "_".join([*parts, *[f"VF{request.frames}"] * (request.frames > 1), *["LoRA"] * lora])
    ending = f".{model_type}.{'bundle' if lora or model_type == 'Anima' else 'engine'}"
    settings = _settings(request, _REFORGE_TOKENS.get(model_type, architecture.usual_tokens), frames, lora)
    # Reforge would overwrite another checkpoint's engine of the same sizes.
    export_file(patcher, settings, folder, prefix, lambda attempt: stem + f"_{attempt}" * (attempt > 1) + ending)


def model_names() -> list[str]:
    names = (name for key in _MODEL_FOLDERS for name in folder_paths.get_filename_list(key))
    return [name for name in dict.fromkeys(names) if name.endswith((".safetensors", ".ckpt"))]


@dataclass(frozen=True)
class _Settings(ExportSettings):
    tuned_tokens: int = 1
    clip_frames: int = 1

    def profile(self, architecture: Architecture) -> Profile:
        base, step = super().profile(architecture), architecture.frames_per_latent or 1
        frames = 1 + (self.clip_frames - 1) // step * step
        tuned = base.opt._replace(tokens=min(self.tuned_tokens, base.max.tokens))
        return Profile(*(end._replace(frames=frames) for end in (base.min, tuned, base.max)))


def _settings(request: Request, unit_tokens: int, frames: int, lora: bool) -> ExportSettings:
    return _Settings(
        request.filename_prefix,
        request.width.opt,
        request.height.opt,
        request.batch.opt,
        min_width=request.width.min,
        max_width=request.width.max,
        min_height=request.height.min,
        max_height=request.height.max,
        min_batch_size=request.batch.min,
        max_batch_size=request.batch.max,
        # Those packs said nothing about a longer prompt, so their users' settings are often too low.
        max_prompt_tokens=min(max(request.context.max * unit_tokens, ExportSettings.max_prompt_tokens), _MOST_TOKENS),
        lora=lora,
        tuned_tokens=request.context.opt * unit_tokens,
        clip_frames=frames,
    )


def _architecture(patcher: Any) -> Architecture:
    refuse_engine(patcher)
    return architecture_of(patcher.model, patcher.get_model_object("diffusion_model"))


def _target(filename_prefix: str) -> tuple[Path, str]:
    return folders.export_target(filename_prefix, Path(folder_paths.get_output_directory()))


def _clip_frames(frames: int) -> int:
    if frames < 1:
        raise AnvilError(f"num_video_frames is {frames}, but this is a video model. Set it to the length of a clip.")
    return frames


def _load_model(name: str) -> Any:
    checkpoint, network = (folder_paths.get_full_path(key, name) for key in _MODEL_FOLDERS)
    if checkpoint and network and not Path(checkpoint).samefile(network):
        raise AnvilError(f"'{name}' is in both checkpoints and diffusion_models. Rename one of the two.")
    if checkpoint:
        return comfy.sd.load_checkpoint_guess_config(checkpoint, output_vae=False, output_clip=False)[0]
    if network:
        return comfy.sd.load_diffusion_model(network)
    raise AnvilError(f"There is no '{name}' in checkpoints or diffusion_models. Choose a model from the list.")
