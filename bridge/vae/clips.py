"""SeedVR2's calls: from ComfyUI's tensors and tile settings to tiles on an engine, and back."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch

from ...export.vae.build import working_bytes
from ...runtime.errors import OutOfProfileError, ShortageError
from ...runtime.vae_layout import CELL, ENCODER, ONE_PASS, TILES, VaeLayout, frames_for, latents_for
from ...runtime.vae_tiles import Tiling, run_in_tiles, spans
from ..feedback import progress_bar
from .choosing import Choice, Chooser, Job

Notice = Callable[[str], None]
# ComfyUI's own tile and overlap for a tiled call that names none: pixels to encode, cells to decode.
_DEFAULTS = {True: (512, 64), False: (32, 8)}
# Each tuned size costs a longer build and some VRAM. A picture has at most three besides the whole tile.
_MOST_EDGE_TILES = 2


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
    job = Job(frames, height, width, chooser.most_tile)
    job = job._replace(edge_tiles=functools.partial(edge_tiles, job=job, tiles=tiles))
    choice = _choose(chooser, job, notice)
    result = _unless_out_of_vram(vae, chooser, choice, clips, job, tiles, notice)
    if result is None:
        first, choice = choice, chooser.choose(job._replace(most_tile=min(TILES)))
        if choice.layout.tile < first.layout.tile:
            notice(f"VRAM ran out with tiles of {first.layout.tile}, so these are {choice.layout.tile}.")
            result = _unless_out_of_vram(vae, chooser, choice, clips, job, tiles, notice)
    if result is None:
        raise ShortageError(
            f"VRAM ran out in the {choice.layout}. Close other programs that use the GPU, or use smaller tiles: "
            "an engine for 256, or a lower tile_size on the tiled VAE nodes."
        )
    result = result.movedim(2, 1).contiguous() if encodes else vae.process_output(result).movedim(2, -1)
    return result.to(vae.output_device, vae.vae_output_dtype()), choice.layout


def tiling_for(layout: VaeLayout, job: Job, tiles: dict[str, int] | None, notice: Notice) -> Tiling:
    cells, largest = (job.height // CELL, job.width // CELL), layout.tile // CELL
    asked = Tiling(*cells, 0)
    if tiles is not None:
        per_cell = CELL // layout.pixels_per_input
        tile, overlap = _DEFAULTS[layout.direction == ENCODER]
        sides = (max(tiles.get(name, tile) // per_cell, 1) for name in ("tile_y", "tile_x"))
        asked = Tiling(*sides, tiles.get("overlap", overlap) // per_cell)  # type: ignore[call-arg]
    used = tuple(map(min, asked[:2], cells))
    if used == (largest, largest) or (layout.mode != ONE_PASS and max(used) <= largest):
        return asked
    wanted = "whole" if used == cells else f"in tiles of {used[1] * CELL}x{used[0] * CELL}"
    overlap = largest // 4 if tiles is None else min(asked.overlap, largest // 4)
    notice(
        f"The picture goes through in tiles of {layout.tile} that overlap by {overlap * CELL}, not {wanted}, so it "
        "differs a little from PyTorch's. The tiled VAE nodes with these settings give the same in both."
    )
    return Tiling(largest, largest, overlap)


def edge_tiles(layout: VaeLayout, job: Job, tiles: dict[str, int] | None) -> list[tuple[int, int]]:
    """The heights and widths, other than the layout's own, of the tiles that take most of a clip's pixels."""
    tiling = tiling_for(layout, job, tiles, lambda text: None)
    pixels: Counter[tuple[int, int]] = Counter()
    for height in _tile_sides(job.height, tiling.height, tiling.overlap):
        for width in _tile_sides(job.width, tiling.width, tiling.overlap):
            pixels[height, width] += height * width
    del pixels[layout.tile, layout.tile]
    sizes = [size for size, _ in pixels.most_common() if min(size) >= 2 * CELL]
    return sizes[:_MOST_EDGE_TILES] if job.frames > 1 else []


def _tile_sides(side: int, tile: int, overlap: int) -> list[int]:
    """The last tile takes the pixels that do not fill a cell."""
    *others, last = spans(side // CELL, tile, overlap, 1)
    return [*((span.stop - span.start) * CELL for span in others), side - last.start * CELL]


def _choose(chooser: Chooser, job: Job, notice: Notice) -> Choice:
    try:
        return chooser.choose(job)
    except ShortageError:
        if not chooser.would_build_less(job):
            raise
    chooser.most_tile = min(TILES)
    notice(f"There was no room to build for tiles of {job.most_tile}, so these are {chooser.most_tile}.")
    return chooser.choose(job._replace(most_tile=chooser.most_tile))


def _unless_out_of_vram(
    vae: Any,
    chooser: Chooser,
    choice: Choice,
    clips: torch.Tensor,
    job: Job,
    tiles: dict[str, int] | None,
    notice: Notice,
) -> torch.Tensor | None:
    layout, memory = choice.layout, comfy.model_management
    tiling = tiling_for(layout, job, tiles, notice)
    _refuse_single_cells(layout, job, tiling)
    if layout.mode == ONE_PASS and job.frames > layout.frames:
        notice(
            f"The engine takes {layout.frames} frames and the clip has {job.frames}, so it restarts along the way, "
            "with a visible join each time. An export with `frames` at 0 has none."
        )
    pixels = min(tiling.height * CELL, job.height) * min(tiling.width * CELL, job.width)
    memory.load_models_gpu([choice.patcher], memory_required=working_bytes(chooser.source, layout, pixels))
    coder = choice.patcher.coder
    prepare = vae.process_input if layout.direction == ENCODER else torch.Tensor.float
    try:
        return run_in_tiles(coder, clips, tiling, prepare, progress_bar())
    except Exception as error:
        if not isinstance(error, ShortageError):
            memory.raise_non_oom(error)
    finally:
        coder.rest()
    memory.soft_empty_cache()  # only now, as the error held on to the tensors
    return None


def _refuse_single_cells(layout: VaeLayout, job: Job, tiling: Tiling) -> None:
    """TensorRT-RTX 1.4 gets such a tile wrong, and after it the tiles of other sizes too."""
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
