"""SeedVR2's calls: from ComfyUI's tensors and tile settings to tiles on an engine, and back."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import torch

from ...export.resources import within_memory
from ...export.vae.build import working_bytes
from ...runtime.errors import OutOfProfileError
from ...runtime.vae.layout import CELL, ENCODER, ONE_PASS, VaeLayout, frames_for, latents_for
from ...runtime.vae.tiles import Tiling, run_in_tiles, spans
from ..feedback import progress_bar
from .choosing import Chooser
from .tiling import IN_SMALLER_TILES, Job, takes_own_tiles, tiling_for

Notice = Callable[[str], None]
# ComfyUI's own tile and overlap for a tiled call that names none: pixels to encode, cells to decode.
_DEFAULTS = {True: (512, 64), False: (32, 8)}


def run_clip(
    vae: Any, chooser: Chooser, samples: torch.Tensor, tiles: dict[str, int] | None, notice: Notice
) -> tuple[torch.Tensor, VaeLayout]:
    """`tiles` holds a tiled call's settings."""
    encodes = chooser.direction == ENCODER
    clips = _pixel_clips(vae, samples) if encodes else _latent_clips(vae, samples)
    frames = frames_for(latents_for(clips.shape[1]) if encodes else clips.shape[1])
    height, width = (side * (1 if encodes else CELL) for side in clips.shape[-2:])
    if min(height, width) < CELL or not clips.numel():
        raise OutOfProfileError(f"The input, of shape {list(samples.shape)}, does not fill one latent cell.")
    job = Job(frames, height, width, None if tiles is None else _asked(tiles, encodes))
    layout, patcher = chooser.choose(job)
    tiling = tiling_for(layout, job)
    if not patcher.backend.takes_single_cells:
        _refuse_single_cells(layout, job, tiling)
    for text in _departures(layout, job, tiling):
        notice(text)
    working = working_bytes(chooser.source, layout, math.prod(job.first_tile(tiling)))
    comfy.model_management.load_models_gpu([patcher], memory_required=working)
    runner, prepare = patcher.runner, vae.process_input if encodes else torch.Tensor.float
    try:
        with within_memory(f"running the {layout}", IN_SMALLER_TILES):
            result = run_in_tiles(runner, clips, tiling, prepare, progress_bar())
    finally:
        runner.release()
    result = result.movedim(2, 1).contiguous() if encodes else vae.process_output(result).movedim(2, -1)
    return result.to(vae.output_device, vae.vae_output_dtype()), layout


def _asked(tiles: dict[str, int], encodes: bool) -> Tiling:
    per_cell, (tile, overlap) = CELL if encodes else 1, _DEFAULTS[encodes]
    height, width = (max(tiles.get(name, tile) // per_cell, 1) for name in ("tile_y", "tile_x"))
    return Tiling(height, width, tiles.get("overlap", overlap) // per_cell)


def _departures(layout: VaeLayout, job: Job, tiling: Tiling) -> Iterator[str]:
    """How the result will differ from ComfyUI's, through the tile or the file that the user chose."""
    if not takes_own_tiles(layout, job):
        yield (
            f"The picture goes through in tiles of {layout.tile} that overlap by {tiling.overlap * CELL}, not as "
            f"{job}, so it differs a little from PyTorch's. The tiled VAE nodes with these settings agree in both."
        )
    if layout.mode == ONE_PASS and job.frames > layout.frames:
        yield (
            f"The engine takes {layout.frames} frames and the clip has {job.frames}, so it restarts along the way, "
            "with a visible join each time. An export with `frames` at 0 has none."
        )


def _refuse_single_cells(layout: VaeLayout, job: Job, tiling: Tiling) -> None:
    """A file from TensorRT-RTX 1.4 gets such a tile wrong, and after it the tiles of other sizes too."""
    sides = zip((job.height // CELL, job.width // CELL), tiling, strict=False)
    last = [spans(cells, tile, tiling.overlap, 1, layout.mode == ONE_PASS)[-1] for cells, tile in sides]
    if all(span.stop - span.start == 1 for span in last):
        raise OutOfProfileError("A tile would be a single latent cell. Use a larger picture, or let the tiles overlap.")


def _pixel_clips(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    pixels = vae.vae_encode_crop_pixels(pixels).movedim(-1, -3)
    if pixels.ndim not in (4, 5) or pixels.shape[-3] != vae.output_channels:
        raise OutOfProfileError(f"The engine takes RGB frames, not a tensor of shape {list(pixels.shape)}.")
    return pixels if pixels.ndim == 5 else pixels[None]


def _latent_clips(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    channels = vae.latent_channels
    if latents.ndim == 4 and latents.shape[1] % channels == 0:  # time folded into the channels
        latents = latents.unflatten(1, (channels, -1))
    if latents.ndim != 5 or latents.shape[1] != channels:
        raise OutOfProfileError(f"The engine takes {channels} channels, not a latent of shape {list(latents.shape)}.")
    return latents.movedim(1, 2)
