"""Cuts a clip into overlapping tiles, and blends their results outside VRAM, so that VRAM does not grow with it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ..errors import NotFiniteError
from ..progress import OnProgress
from .layout import CELL, ENCODER, ONE_PASS, frames_for, latents_for
from .runner import Prepare, VaeRunner


class Tiling(NamedTuple):
    """In latent cells."""

    height: int
    width: int
    overlap: int


class Span(NamedTuple):
    start: int  # in latent cells
    stop: int
    weights: torch.Tensor  # along the output; at every place, those of all spans add up to 1


def spans(cells: int, tile: int, overlap: int, scale: int, whole_tiles: bool = False) -> list[Span]:
    """ComfyUI's own grid and cosine ramps for SeedVR2. With `whole_tiles`, the last one moves back to fit."""
    overlap = min(overlap, tile - 1)
    starts = list(range(0, max(cells - overlap, 1), tile - overlap))
    if whole_tiles:
        starts[-1] = max(cells - tile, 0)
    total, found = torch.zeros(cells * scale), []
    for start in starts:
        stop = min(start + tile, cells)
        weights = torch.ones((stop - start) * scale)
        if length := min(overlap * scale, len(weights) // 2):
            ramp = (1 - torch.linspace(0, math.pi, length).cos()) / 2
            if start > 0:
                weights[:length] = ramp
            if stop < cells:
                weights[-length:] = 1 - ramp
        total[start * scale : stop * scale] += weights
        found.append(Span(start, stop, weights))
    return [span._replace(weights=span.weights / total[span.start * scale : span.stop * scale]) for span in found]


def run_in_tiles(
    runner: VaeRunner,
    clips: torch.Tensor,
    tiling: Tiling,
    prepare: Prepare,
    on_progress: OnProgress,
) -> torch.Tensor:
    """Clips x frames x channels x height x width. The result is on the CPU, in fp32."""
    layout = runner.layout
    encodes, whole_tiles = layout.direction == ENCODER, layout.mode == ONE_PASS
    per_cell, scale = (CELL, 1) if encodes else (1, CELL)
    height, width = (side // per_cell for side in clips.shape[-2:])
    rows = spans(height, tiling.height, tiling.overlap, scale, whole_tiles)
    columns = spans(width, tiling.width, tiling.overlap, scale, whole_tiles)
    length = (latents_for if encodes else frames_for)(clips.shape[1])

    def source(span: Span, cells: int) -> slice:
        takes_the_rest = span.stop == cells and not whole_tiles
        return slice(span.start * per_cell, None if takes_the_rest else span.stop * per_cell)

    tiles = list(itertools.product(range(len(clips)), rows, columns))
    result = None
    for index, (clip, row, column) in enumerate(tiles):
        on_progress(index / len(tiles))
        frames = clips[clip, :, :, source(row, height), source(column, width)]
        place = (slice(row.start * scale, row.stop * scale), slice(column.start * scale, column.stop * scale))
        done = 0
        for piece in _downloaded(_weighted(runner(frames, prepare), row, column)):
            require_finite(piece, frames, f"at x = {column.start * CELL}, y = {row.start * CELL}")
            if result is None:
                result = torch.zeros(len(clips), length, piece.shape[1], height * scale, width * scale)
            result[clip, done : done + len(piece), :, place[0], place[1]].add_(piece)
            done += len(piece)
            on_progress((index + done / length) / len(tiles))
    assert result is not None
    return result


def require_finite(output: torch.Tensor, source: torch.Tensor, where: str) -> None:
    if output.sum(dtype=torch.float32).isfinite():
        return
    if not source.isfinite().all():
        raise NotFiniteError(
            f"The VAE was given NaN or infinite values {where}. Look for the cause in the nodes before it."
        )
    raise NotFiniteError(
        f"The VAE overflowed {where}, which would come out black. Start ComfyUI with --bf16-vae or --fp32-vae, "
        "and export its engine again."
    )


def _weighted(pieces: Iterable[torch.Tensor], row: Span, column: Span) -> Iterator[torch.Tensor]:
    weights = None
    for piece in pieces:
        if weights is None:
            weights = row.weights.to(piece.device)[:, None] * column.weights.to(piece.device)
        yield piece * weights


def _downloaded(pieces: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """One piece behind, so that the GPU computes the next while the CPU blends this one."""
    pending: tuple[torch.Tensor, torch.cuda.Event] | None = None
    for piece in pieces:
        if not piece.is_cuda:
            yield piece
            continue
        earlier = pending
        pending = piece.to("cpu", non_blocking=True), torch.cuda.current_stream(piece.device).record_event()
        if earlier is not None:
            earlier[1].synchronize()
            yield earlier[0]
    if pending is not None:
        pending[1].synchronize()
        yield pending[0]
