"""Any VAE's calls. ComfyUI's own methods crop, batch, chunk and tile, and its blocks are compiled modules."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...arch.units import is_wan, vae_units
from ...runtime.errors import AnvilError
from ...runtime.vae.layout import DECODER, ENCODER
from ..accelerate.compiler import explained
from ..accelerate.network import NOT_FINITE, Engines
from ..accelerate.report import WORK

_METHODS = {ENCODER: "encode", DECODER: "decode"}


class BlockRoute:
    """One direction's. `tile` is in pixels, or 0."""

    def __init__(self, direction: str, engines: Engines, tile: int) -> None:
        self.direction, self.engines, self._tile = direction, engines, tile
        self.engine_calls = self.pytorch_calls = 0
        self.report = engines.report  # of the latest call

    def run(self, vae: Any, samples: torch.Tensor, tiled: bool, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not (tiled or any(args) or any(options.values())) and (tiles := self._tiles(vae, samples)):
            tiled, args, options = True, (), tiles
        call = functools.partial(in_pytorch, vae, self.direction, samples, tiled, args, options)
        with self.engines.reporting() as self.report:
            result, reason = self._attempt(vae, call, samples)
            if reason:
                self.engines.give_up(f"the {self.direction}", reason)
            self.engine_calls += bool(self.report.share)
            self.pytorch_calls += not self.report.share
            return call() if result is None else result

    def _attempt(self, vae: Any, call: Callable[[], Any], samples: torch.Tensor) -> tuple[Any, str]:
        """The result if there is one, and the reason if it is not from engines."""
        engines, report = self.engines, self.engines.report
        if vae.device != engines.backend.device:
            return None, f"It is on '{vae.device}', and {engines.backend.built_with} is not. Choose its device first."
        frames = (
            samples.shape[-4 if self.direction == ENCODER else -3] if vae.latent_dim == 3 and samples.ndim > 3 else 1
        )
        # Wan's blocks gain only as one engine, and most with static shapes. A clip repays those, and a still does not.
        engines.whole = is_wan(vae.first_stage_model)
        engines.static = engines.whole and frames > 1
        try:
            with engines.running(vae_units(vae.first_stage_model, frames > 1)):
                result = call()
        except Exception as error:  # a VAE that we have never seen can fail in any way
            if isinstance(error, AnvilError) or not report.counts[WORK]:
                raise
            return None, explained(error)
        # A sum, as a clip can be gigabytes.
        if report.share and not result.sum(dtype=torch.float32).isfinite() and samples.isfinite().all():
            return None, NOT_FINITE
        return result, "" if report.counts[WORK] else "It has no repeated blocks for this call."

    def _tiles(self, vae: Any, samples: torch.Tensor) -> dict[str, int]:
        """For the tiled method, if the picture is larger than the node's `tile`."""
        if not self._tile or vae.latent_dim < 2 or vae.output_channels < 3:  # audio has none
            return {}
        encodes = self.direction == ENCODER
        side = self._tile if encodes else max(self._tile // vae.spacial_compression_decode(), 1)
        is_larger = max(samples.shape[-3:-1] if encodes else samples.shape[-2:]) > side
        return {"tile_x": side, "tile_y": side, "overlap": side // 8} if is_larger else {}


def in_pytorch(
    vae: Any, direction: str, samples: torch.Tensor, tiled: bool, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    return getattr(vae, _METHODS[direction] + ("_tiled" if tiled else ""))(samples, *args, **options)
