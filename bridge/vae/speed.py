"""How long a whole network's engine and PyTorch take for a call, from a short part of one such call."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management
import torch

from ...runtime.cache import key_of
from ...runtime.errors import AnvilError
from ...runtime.vae.layout import ENCODER, ONE_PASS, VaeLayout, frames_for
from .. import folders
from ..accelerate.timings import Timings
from ..feedback import log
from ..timing import seconds_of
from .choosing import BuiltOnUse, Chooser

Run = Callable[[torch.Tensor], Any]
_LATENTS = 3


def seconds_for(
    chooser: Chooser, layout: VaeLayout, samples: torch.Tensor, tiles: Mapping[str, int] | None, own: Run, fast: Run
) -> tuple[float, float]:
    """PyTorch's and the engine's. Both are 0 if they cannot be measured."""
    if layout.mode == ONE_PASS:  # it takes as long for a part of a clip as for all of it
        return 0, 0
    source, part = chooser.source, _part_of(chooser, samples, tiles or {})
    like = source.family.name, repr(layout), source.vae.vae_dtype, tiles is None, part.numel().bit_length() // 2
    timings = Timings(key_of(chooser.built_with, torch.__version__, source.vae.model_size(), like), folders.cache())
    if not timings.seconds:
        # AnvilLoadVAE unloads nothing for this, and tries again at the next call.
        if not (isinstance(chooser, BuiltOnUse) or _pytorch_fits(source.vae, chooser.direction, part)):
            return 0, 0
        chooser.status.announce(f"Timing the {chooser.direction} against PyTorch.")
        try:
            timings.record({"pytorch": _per_value(own, part), "engine": _per_value(fast, part)})
        except (AnvilError, RuntimeError, MemoryError) as error:  # the picture is made already
            log(f"The {chooser.direction} could not be timed against PyTorch. {error!s:.300}", logging.WARNING)
            timings.record({"pytorch": [0, 0], "engine": [0, 0]})  # so that the next call does not try again
        finally:
            chooser.status.show("")
    return timings.seconds["pytorch"] * samples.numel(), timings.seconds["engine"] * samples.numel()


def _part_of(chooser: Chooser, samples: torch.Tensor, tiles: Mapping[str, int]) -> torch.Tensor:
    """The first picture, or a clip's first frames in its first tile, so that the engine meets no new size."""
    if not chooser.source.family.takes_clips:
        return samples[:1]
    rows, columns = slice(tiles.get("tile_y")), slice(tiles.get("tile_x"))
    if chooser.direction == ENCODER:
        return (samples[0] if samples.ndim == 5 else samples)[: frames_for(_LATENTS), rows, columns]
    return samples[:1, :, :_LATENTS, rows, columns] if samples.ndim == 5 else samples[:1, :, rows, columns]


def _pytorch_fits(vae: Any, direction: str, part: torch.Tensor) -> bool:
    """In the VRAM that is free, by ComfyUI's estimate."""
    memory = comfy.model_management
    if direction == ENCODER:
        working = vae.memory_used_encode((1, part.shape[-1], *part.shape[-1 - vae.latent_dim : -1]), vae.vae_dtype)
    else:
        working = vae.memory_used_decode(part.shape, vae.vae_dtype)
    return bool(vae.model_size() + working + memory.minimum_inference_memory() <= memory.get_free_memory(vae.device))


def _per_value(run: Run, part: torch.Tensor) -> list[float]:
    samples = [seconds / part.numel() for seconds in seconds_of(lambda: run(part))]
    return samples if len(samples) > 1 else samples * 2  # a long call is even by itself
