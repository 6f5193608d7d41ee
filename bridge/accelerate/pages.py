"""Weights under dynamic VRAM, whose patched copies live in pages that ComfyUI may evict unless they are pinned."""

import functools
from collections.abc import Iterable
from typing import Any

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


class Pages:
    """Pinned only during a call: between calls, ComfyUI would log a warning for every pinned page.

    Until `close`, a watermark limit keeps it from evicting them. Without one, a shortage during a call would
    mark all of these pages, and they would go at once when unpinned.
    """

    def __init__(self, allocations: Iterable[Span]) -> None:
        self._spans = joined(allocations)
        self._signatures: dict[int, bytes] = {}
        self._pinned: list[Span] = []
        for space, address, size in self._spans:  # each space's highest comes last
            space.set_watermark_limit(address + size - space.base_addr)
            space.free_memory = functools.partial(_give_way, space)

    def pin(self) -> bool:
        """False if a page cannot be had, or has been evicted since the first time."""
        for index, span in enumerate(self._spans):
            space, address, size = span
            if (signature := space.fault(address, size)) is None:
                return False
            self._pinned.append(span)
            if self._signatures.setdefault(index, bytes(signature)) != bytes(signature):
                return False
        return True

    def unpin(self) -> None:
        """Safe while the engine is still running, as an eviction waits for the GPU."""
        while self._pinned:
            space, address, size = self._pinned.pop()
            space.unpin(address, size)

    def close(self) -> None:
        self.unpin()
        while self._spans:
            space = self._spans.pop()[0]
            space.set_watermark_limit(0)
            space.__dict__.pop("free_memory", None)


def _give_way(space: Any, size: int) -> int:
    """To ComfyUI's request to offload this model. If no page went, it would unpatch the small weights instead."""
    space.set_watermark_limit(0)
    return int(type(space).free_memory(space, size))
