"""A module's forward as a list of steps without side effects, whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

Sizes = Mapping[sympy.Symbol, sympy.Integer]


@dataclass(frozen=True)
class Source:
    """Something that the guards read at each call, from the module or its arguments."""

    index: int
    path: str


@dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    node: Node
    order: tuple[int, ...] | None = None  # of its axes in PyTorch's memory, unless it is contiguous


@dataclass(eq=False)
class Node:
    """The arguments are nested lists and dicts of values, sources, sizes, constants and nodes without outputs."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in leaves(self) if isinstance(leaf, Value)]


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, Node):
        nest = (nest.args, nest.kwargs)
    if isinstance(nest, list | tuple | dict):
        for each in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(each)
    else:
        yield nest


def mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Node):
        return Node(nest.op, mapped(change, nest.args), mapped(change, nest.kwargs), nest.outputs)
    if type(nest) is dict:
        return {key: mapped(change, each) for key, each in nest.items()}
    return type(nest)(mapped(change, each) for each in nest) if type(nest) in (list, tuple) else change(nest)


def evaluated(nest: Any, sizes: Sizes) -> Any:
    return mapped(lambda leaf: int(leaf.xreplace(sizes)) if isinstance(leaf, sympy.Expr) else leaf, nest)
