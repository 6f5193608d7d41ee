"""How long a whole network's engine and PyTorch take for a call, from a short part of one such call."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management
import torch

from ...runtime.cache import key_of
from ...runtime.errors import AnvilError
from ...runtime.vae.layout import ENCODER, VaeLayout, frames_for
from .. import folders
from ..accelerate.timings import Timings
from .choosing import Chooser

Run = Callable[[torch.Tensor], Any]
_LATENTS, _LONG_SECONDS = 3, 2.0


def seconds_for(
    chooser: Chooser, layout: VaeLayout, samples: torch.Tensor, tiles: Mapping[str, int] | None, own: Run, fast: Run
) -> tuple[float, float]:
    """PyTorch's and the engine's. Both are 0 if they cannot be measured."""
    source, part = chooser.source, _part_of(chooser, samples, tiles or {})
    like = source.family.name, repr(layout), source.vae.vae_dtype, tiles is None, part.numel().bit_length() // 2
    timings = Timings(key_of(chooser.built_with, torch.__version__, source.vae.model_size(), like), folders.cache())
    if not timings.seconds:
        try:
            with chooser.status.building(f"Timing the {chooser.direction} against PyTorch."):
                timings.record({"pytorch": _per_value(own, part), "engine": _per_value(fast, part)})
        except (AnvilError, comfy.model_management.OOM_EXCEPTION):
            timings.record({"pytorch": [0, 0], "engine": [0, 0]})  # so that the next call does not try again
    return timings.seconds["pytorch"] * samples.numel(), timings.seconds["engine"] * samples.numel()


def _part_of(chooser: Chooser, samples: torch.Tensor, tiles: Mapping[str, int]) -> torch.Tensor:
    """The first picture, or a clip's first frames in its first tile, so that the engine meets no new size."""
    if not chooser.source.family.takes_clips:
        return samples[:1]
    rows, columns = slice(tiles.get("tile_y")), slice(tiles.get("tile_x"))
    if chooser.direction == ENCODER:
        return (samples[0] if samples.ndim == 5 else samples)[: frames_for(_LATENTS), rows, columns]
    return samples[:1, :, :_LATENTS, rows, columns] if samples.ndim == 5 else samples[:1, :, rows, columns]


def _per_value(run: Run, part: torch.Tensor) -> list[float]:
    def sample() -> float:
        start = time.perf_counter()
        float(run(part).sum())  # which waits for the GPU
        return time.perf_counter() - start

    sample()  # which may load the weights
    first = sample()
    return [each / part.numel() for each in (first, first if first > _LONG_SECONDS else sample())]
