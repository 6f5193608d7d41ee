"""Which of a network's modules are compiled, each as one unit. No network needs a declaration for this."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential)


def blocks_of(module: nn.Module, is_listed: bool = False) -> Iterator[nn.Module]:
    """The items of its lists that have several layers. Of an item with a list of such, its parts instead."""
    for child in module.children():
        is_block = (is_listed or isinstance(module, _LISTS)) and _has_layers(child) and not isinstance(child, _LISTS)
        if is_block and not _has_blocks(child):
            yield child
        else:
            yield from blocks_of(child, is_block)


def parts_of(block: nn.Module) -> Iterator[nn.Module]:
    """The units within a block that cannot be one itself."""
    for child in filter(_has_layers, block.children()):
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def work_of(module: nn.Module) -> int:
    """Its layers' multiplications for one token."""
    sides = (("in_features", "out_features"), ("in_channels", "out_channels"))
    return sum(
        own[width] * own[channels] * math.prod(own.get("kernel_size", ()))
        for own in _layers(module)
        for width, channels in sides
        if width in own
    )


def _layers(module: nn.Module) -> Iterator[dict[str, Any]]:
    for own in map(vars, module.modules()):
        if "weight" in own["_parameters"] or "weight" in own:
            yield from [own] if "out_features" in own or "out_channels" in own else []


def _has_layers(module: nn.Module) -> bool:
    return len(list(itertools.islice(_layers(module), 2))) > 1


def _has_blocks(module: nn.Module) -> bool:
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList))
    return any(_has_layers(item) for each in lists for item in each if item is not None)
