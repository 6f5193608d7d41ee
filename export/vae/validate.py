"""Compares a VAE's engines with PyTorch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...runtime.errors import BackendError
from ...runtime.progress import OnProgress
from ...runtime.vae.layout import CELL, ENCODER, ONE_PASS, STILL, VaeLayout, latents_for
from ...runtime.vae.runner import VaeRunner
from ..validate import error_limit, relative_error
from .source import VaeSource, in_pytorch

_SMALL = (40, 56)  # odd numbers of cells
_FRAMES = 9  # the head and two steps, the second of which reads the first one's caches
# A plan from elsewhere may round more coarsely than ours. One with other weights is off by about 1.
_FOREIGN_LIMIT = 0.1


class Case(NamedTuple):
    frames: torch.Tensor
    output: torch.Tensor
    limit: float


def cases_for(
    source: VaeSource,
    layout: VaeLayout,
    dtype: torch.dtype,
    large_sizes: Sequence[tuple[int, int]],
    on_progress: OnProgress,
) -> list[Case]:
    """A small size against fp32, and large ones, at which kernels differ, against the VAE's own dtype."""
    vae, direction, tuned = source.vae, layout.direction, layout.sides[1]
    count = 1 if layout.mode == STILL else _FRAMES
    small = _example(source, layout, count, *(min(side, tuned) for side in _SMALL))
    exact = own = in_pytorch(vae, direction, small)
    on_progress(0.2)
    if vae.vae_dtype != torch.float32:
        exact = source.in_fp32(direction, small)
    rounding = relative_error(own, exact)
    on_progress(0.5)
    cases = [] if layout.mode == ONE_PASS else [Case(small, exact, error_limit(dtype, rounding))]
    for size in large_sizes:
        frames = _example(source, layout, layout.frames or count, *size)
        # Here both sides round.
        cases.append(Case(frames, in_pytorch(vae, direction, frames), error_limit(dtype, math.sqrt(2) * rounding)))
    if not (math.isfinite(rounding) and all(case.output.isfinite().all() for case in cases)):
        raise BackendError(
            f"PyTorch itself gives non-finite values for this {direction} in {vae.vae_dtype}, so no engine can be "
            "checked. Start ComfyUI with --bf16-vae or --fp32-vae."
        )
    return cases


def case_without_checksum(source: VaeSource, layout: VaeLayout) -> Case:
    """A bare plan does not say whose weights it holds, nor an old bundle if they are intact. A few frames do."""
    size = (layout.tile, layout.tile) if layout.mode == ONE_PASS else _SMALL
    frames = _example(source, layout, 1 if layout.mode == STILL else min(layout.frames or _FRAMES, 5), *size)
    return Case(frames, in_pytorch(source.vae, layout.direction, frames), _FOREIGN_LIMIT)


def validate(runner: VaeRunner, cases: list[Case], subject: str, advice: str) -> float:
    """The worst error."""
    worst = 0.0
    for case in cases:
        output = torch.cat([piece.cpu() for piece in runner(case.frames)])
        error = relative_error(output, case.output) if output.shape == case.output.shape else math.inf
        if not error <= case.limit:
            height, width = (side * runner.layout.pixels_per_input for side in case.frames.shape[-2:])
            raise BackendError(
                f"{subject} does not match this VAE in PyTorch at {width}x{height}: its relative error is "
                f"{error:.4f}, and the limit is {case.limit:.4f}. {advice}"
            )
        worst = max(worst, error)
    return worst


def _example(source: VaeSource, layout: VaeLayout, frames: int, height: int, width: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(height)
    if layout.direction == ENCODER:
        return torch.rand(frames, source.vae.output_channels, height, width, generator=generator) * 2 - 1
    shape = (latents_for(frames), source.vae.latent_channels, height // CELL, width // CELL)
    return torch.randn(shape, generator=generator)
