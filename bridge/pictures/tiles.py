"""ComfyUI blends an upscaler's tiles on the CPU, which takes longer than the engines do. This does it on the GPU."""

import contextlib
import functools
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.utils
import torch

Tile = Callable[[torch.Tensor], torch.Tensor]
_SETTINGS = (
    "samples",
    "function",
    "tile_x",
    "tile_y",
    "overlap",
    "upscale_amount",
    "out_channels",
    "output_device",
    "pbar",
)
_MOST_PINNED_BYTES = 2**28  # PyTorch keeps such memory for the next picture


def blend_on_the_gpu_for(cls: type[Any]) -> None:
    """From now on, wherever `tiled_scale` is given a model of this class. Other calls stay as they are."""
    own = comfy.utils.tiled_scale
    signature = inspect.signature(own)
    if hasattr(own, "blends_on_the_gpu") or tuple(signature.parameters) != _SETTINGS:
        return

    @functools.wraps(own)
    def tiled_scale(samples: torch.Tensor, function: Tile, *args: Any, **kwargs: Any) -> Any:
        if (model := _held_by(function, cls)) is None or not len(samples):
            return own(samples, function, *args, **kwargs)
        call = signature.bind(samples, function, *args, **kwargs)
        call.apply_defaults()
        return _each_picture(model, own, call.arguments)

    tiled_scale.blends_on_the_gpu = True  # type: ignore[attr-defined]
    comfy.utils.tiled_scale = tiled_scale


def _held_by(function: Any, cls: type[Any]) -> Any:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty cell
            if isinstance(cell.cell_contents, cls):
                return cell.cell_contents
    return function if isinstance(function, cls) else None


def _each_picture(model: Any, own: Callable[..., torch.Tensor], given: dict[str, Any]) -> torch.Tensor:
    samples, device, home = given["samples"], model.patcher.load_device, torch.device(given["output_device"])
    shape = torch.Size([given["out_channels"], *(round(side * given["upscale_amount"]) for side in samples.shape[2:])])
    picture_bytes = shape.numel() * torch.float32.itemsize
    pins = device.type == "cuda" and home.type == "cpu" and len(samples) * picture_bytes <= _MOST_PINNED_BYTES
    output = torch.empty(len(samples), *shape, device=home, pin_memory=pins)
    # The picture and its weights, and for a check two more, in under half of what is free.
    where = device if 8 * picture_bytes < comfy.model_management.get_free_memory(device) else home
    with model.engines.reporting():
        for image, target in zip(samples.split(1), output.split(1), strict=True):
            settings = {**given, "samples": image, "output_device": where}
            target.copy_(
                model.picture(image, functools.partial(_blended, **settings), functools.partial(own, **settings))
            )
    return output


def _blended(
    samples: torch.Tensor,
    function: Tile,
    tile_x: int,
    tile_y: int,
    overlap: int,
    upscale_amount: float,
    out_channels: int,
    output_device: torch.device,
    pbar: Any,
) -> torch.Tensor:
    """One picture, with ComfyUI's tiles and weights. Its own loop takes 500 steps to make each tile's weights."""
    sides, tiles, feather = samples.shape[2:], (tile_y, tile_x), round(overlap * upscale_amount)
    starts = [
        range(0, side - overlap, tile - overlap) if side > tile else [0]
        for side, tile in zip(sides, tiles, strict=True)
    ]
    total = torch.zeros(1, out_channels, *(round(side * upscale_amount) for side in sides), device=output_device)
    weights = torch.zeros_like(total[0, 0])

    @functools.cache
    def ramp(length: int) -> torch.Tensor:
        rising = (torch.arange(1, length + 1, device=output_device) / max(feather, 1)).clamp_(max=1)
        return rising * rising.flip(0) if feather < length else torch.ones_like(rising)

    corners = defaultdict(list)  # by the tiles' size, the whole ones first
    for top, left in itertools.product(*starts):
        corners[min(tile_y, sides[0] - top), min(tile_x, sides[1] - left)].append((top, left))
    for (rows, columns), alike in corners.items():
        # Narrow tiles go together, as PyTorch takes longer to launch their kernels than the GPU to run them.
        count = math.prod(next(iter(corners))) // (rows * columns)
        for some in (alike[start : start + count] for start in range(0, len(alike), count)):
            batch = function(torch.cat([samples[..., y : y + rows, x : x + columns] for y, x in some]))
            for made, corner in zip(batch.to(output_device), some, strict=True):
                (height, width), (y, x) = made.shape[1:], (round(each * upscale_amount) for each in corner)
                weight = torch.outer(ramp(height), ramp(width))
                total[0, :, y : y + height, x : x + width].addcmul_(made, weight)
                weights[y : y + height, x : x + width] += weight
            if pbar is not None:
                pbar.update(len(some))
    return total.div_(weights)
