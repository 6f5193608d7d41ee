"""An image VAE's calls. ComfyUI's own methods crop, batch and tile, with an engine in the network's place."""

import copy
from typing import Any

import torch

from ...export.resources import within_memory
from ...runtime.errors import OutOfProfileError
from ...runtime.vae.layout import CELL, ENCODER, STILL, VaeLayout
from ...runtime.vae.tiles import require_finite
from ..feedback import check_cancel
from .choosing import Chooser
from .resident import VaeRunnerPatcher
from .tiling import IN_SMALLER_TILES, Job


class _Network:
    """What ComfyUI asks of a VAE's `first_stage_model`."""

    def __init__(self, patcher: VaeRunnerPatcher, channels: int) -> None:
        self._patcher, self._channels = patcher, channels

    def encode(self, batch: torch.Tensor) -> torch.Tensor:
        runner = self._patcher.runner
        _require_size(runner.layout, *batch.shape[-2:])
        if batch.shape[1] != self._channels:
            raise OutOfProfileError(f"The engine takes {self._channels} channels, not {batch.shape[1]}.")
        outputs = []
        for picture in (batch[:, :, 0] if batch.ndim == 5 else batch).split(1):
            check_cancel()
            # As an error of the pack's own, since ComfyUI would answer PyTorch's by starting again in tiles.
            with within_memory(f"running the {runner.layout}", IN_SMALLER_TILES):
                (output,) = runner(picture)
            require_finite(output, picture, f"in the {runner.layout.direction}")
            outputs.append(output)
        return torch.cat(outputs)[:, :, None] if batch.ndim == 5 else torch.cat(outputs)

    decode = encode


def run_stills(
    vae: Any, chooser: Chooser, samples: torch.Tensor, tiles: dict[str, int] | None
) -> tuple[torch.Tensor, VaeLayout]:
    """`tiles` holds a tiled call's settings."""
    encodes = chooser.direction == ENCODER
    if vae.latent_dim == 3 and (count := samples.shape[-4 if encodes else -3]) > 1:
        unit = "frames" if encodes else "latents"
        raise OutOfProfileError(f"This VAE's engine takes still pictures, and this is a clip of {count} {unit}.")
    sides = [side // CELL * CELL for side in samples.shape[-3:-1]] if encodes else list(samples.shape[-2:])
    plain = VaeLayout(chooser.direction, STILL)
    if tiles is None and chooser.builds_untiled:
        _require_size(plain, *sides)
    height, width = (side * plain.pixels_per_input for side in sides)
    layout, patcher = chooser.choose(Job(1, height, width))
    if tiles is None and layout.tile and max(height, width) > layout.tile:
        side = layout.tile // layout.pixels_per_input
        tiles = {"tile_x": side, "tile_y": side, "overlap": side // 8}
    view = copy.copy(vae)
    view.patcher = patcher
    view.first_stage_model = _Network(patcher, vae.output_channels if encodes else vae.latent_channels)
    method = "encode" if encodes else "decode"
    try:
        result = getattr(view, method)(samples) if tiles is None else getattr(view, f"{method}_tiled")(samples, **tiles)
    finally:
        if patcher.loaded_size():
            patcher.runner.release()
    return result, layout


def _require_size(layout: VaeLayout, height: int, width: int) -> None:
    least, _, most = layout.sides
    height, width = height * layout.pixels_per_input, width * layout.pixels_per_input
    if min(height, width) < least or max(height, width) > most:
        raise OutOfProfileError(
            f"The picture or tile is {width}x{height}, and the engine takes {least} to {most} pixels a side. "
            "For a large picture, use the tiled VAE nodes with a tile_size of 256 to 1024 and an overlap of 64. "
            "AnvilAccelerateVAE takes any size."
        )
