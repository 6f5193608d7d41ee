"""Which of a network's modules are compiled, each as one unit. No network needs a declaration for this."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from .adapters import Adapter, FilmFlow, LtxResidualBlock, WanResidualBlock

_LISTS = (nn.ModuleList, nn.Sequential)
_MOST_OF_THE_WORK = 0.5
_LTX_BLOCK = "comfy.ldm.lightricks.vae.causal_video_autoencoder.ResnetBlock3D"


def blocks_of(module: nn.Module, is_listed: bool = False, divides: Any = None) -> Iterator[nn.Module]:
    """The items of its lists that have several layers. Of an item with a list of such, its parts instead."""
    for child in module.children():
        is_block = (is_listed or isinstance(module, _LISTS)) and _has_layers(child) and not isinstance(child, _LISTS)
        if is_block and not (divides or _has_blocks)(child):
            yield child
        else:
            yield from blocks_of(child, is_block, divides)


def vae_units(network: nn.Module, is_clip: bool) -> list[nn.Module]:
    """Its blocks, also those in its middle that are in no list."""
    modules: list[Any] = list(network.modules())
    if is_wan(network):
        blocks = [WanResidualBlock(each, is_clip) for each in modules if type(each).__name__ == "ResidualBlock"]
        # The smaller upsamplers measure slower on engines.
        return [*blocks, *(each.resample for each in modules if is_clip and vars(each).get("mode") == "upsample2d")]
    if ltx := [each for each in modules if _name(each) == _LTX_BLOCK]:
        return list(map(LtxResidualBlock, ltx))
    classes = set(map(type, blocks_of(network)))
    return [each for each in modules if type(each) in classes and not _has_blocks(each)]


def is_wan(network: nn.Module) -> bool:
    return _name(network) in ("comfy.ldm.wan.vae.WanVAE", "comfy.ldm.wan.vae2_2.WanVAE")


def upscaler_units(network: nn.Module) -> list[nn.Module]:
    """Blocks share their engines, which are then built in seconds. A network without any is one unit."""
    blocks = list(dict.fromkeys(blocks_of(network, divides=_has_three_blocks)))
    return blocks if sum(map(work_of, blocks)) > _MOST_OF_THE_WORK * work_of(network) else [network]


def interpolator_units(network: Any) -> list[nn.Module]:
    """None for a network that is not ComfyUI's."""
    if _name(network) == "comfy_extras.frame_interpolation_models.film_net.FILMNet":
        return [network.extract, FilmFlow(network), network.fuse]
    return [network.encode, network] if _name(network) == "comfy_extras.frame_interpolation_models.ifnet.IFNet" else []


def parts_of(block: nn.Module) -> Iterator[nn.Module]:
    """The units within a block that cannot be one itself."""
    for child in filter(_has_layers, () if isinstance(block, Adapter) else block.children()):
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def work_of(module: nn.Module) -> int:
    """Its layers' multiplications for one token."""
    sides = (("in_features", "out_features"), ("in_channels", "out_channels"))
    return sum(
        own[width] * own[channels] * _taps(own.get("kernel_size", ()))
        for own in _layers(module)
        for width, channels in sides
        if width in own
    )


def _taps(kernel: Any) -> int:
    return kernel**2 if isinstance(kernel, int) else math.prod(kernel)  # a Control-LoRA's layers keep one number


def _name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _layers(module: nn.Module) -> Iterator[dict[str, Any]]:
    for own in map(vars, module.modules()):
        if "weight" in own["_parameters"] or "weight" in own:
            yield from [own] if "out_features" in own or "out_channels" in own else []


def _has_layers(module: nn.Module) -> bool:
    return len(list(itertools.islice(_layers(module), 2))) > 1


def _has_blocks(module: nn.Module) -> bool:
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList))
    return any(_has_layers(item) for each in lists for item in each if item is not None)


def _has_three_blocks(module: nn.Module) -> bool:
    """ESRGAN's are in a Sequential. A list of two is one of DAT's blocks' two ways of attending."""
    lists = (each for each in module.modules() if isinstance(each, _LISTS))
    return any(sum(map(_has_layers, each.children())) >= 3 for each in lists)
