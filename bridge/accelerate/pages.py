"""Weights under dynamic VRAM, whose patched copies live in pages that ComfyUI may evict unless they are pinned."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import comfy_aimdo.model_vbar

Span = tuple[Any, int, int]  # as comfy_aimdo has an allocation: its address space, address and size
_PAGE_BYTES = 32 * 2**20


def joined(allocations: Iterable[Span]) -> list[Span]:
    """Few spans that touch the same pages. A gap is bridged only if no whole page fits in it."""
    spans: list[Span] = []
    for space, address, size in sorted(allocations, key=lambda each: (id(each[0]), each[1])):
        if spans and spans[-1][0] is space and address - (spans[-1][1] + spans[-1][2]) < _PAGE_BYTES:
            _, start, length = spans.pop()
            address, size = start, max(length, address + size - start)
        spans.append((space, address, size))
    return spans


def is_resident(layer: Any) -> bool:
    """Whether its pages still hold the weights that ComfyUI last put there."""
    space, *span = layer._v
    if (signature := space.fault(*span)) is None:
        return False
    space.unpin(*span)
    return bool(comfy_aimdo.model_vbar.vbar_signature_compare(signature, layer._v_signature))


class Pages:
    """Pinned only during a call: between calls, ComfyUI would log a warning for every pinned page.

    Until `close`, a watermark limit keeps it from evicting them. Without one, a shortage during a call would
    mark all of these pages, and they would go at once when unpinned.
    """

    def __init__(self, allocations: Iterable[Span]) -> None:
        self._spans = joined(allocations)
        self._signatures: dict[int, bytes] = {}
        for space, address, size in self._spans:  # each space's highest comes last
            space.set_watermark_limit(address + size - space.base_addr)
            space.free_memory = functools.partial(_give_way, space)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[bool]:
        """False if a page cannot be had, or has been evicted since the first time."""
        with contextlib.ExitStack() as pins:  # safe while the graph is still running, as an eviction waits for the GPU
            is_whole = True
            for index, (space, address, size) in enumerate(self._spans):
                if (signature := space.fault(address, size)) is not None:
                    pins.callback(space.unpin, address, size)
                is_whole &= signature is not None and self._signatures.setdefault(index, bytes(signature)) == bytes(
                    signature
                )
            yield is_whole

    def close(self) -> None:
        while self._spans:
            space = self._spans.pop()[0]
            space.set_watermark_limit(0)
            space.__dict__.pop("free_memory", None)


def _give_way(space: Any, size: int) -> int:
    """To ComfyUI's request to offload this model. If no page went, it would unpatch the small weights instead."""
    space.set_watermark_limit(0)
    return int(type(space).free_memory(space, size))
