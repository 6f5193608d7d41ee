"""Memory that the steps of one call pass on to each other."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .errors import BackendError

_ALIGNMENT = 512


def wait_for_freed_memory(device: torch.device) -> None:
    """ComfyUI's allocator joins freed blocks into a larger one only once the GPU is past them. Until then it grows."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Seating(NamedTuple):
    """Where each of a round's requests lies in one buffer."""

    seats: list[tuple[int, int]]  # offset and size
    total_bytes: int


@dataclass
class _Request:
    size: int
    first_step: int
    last_step: int
    is_scratch: bool = False


class Arena:
    """Every round must make the same requests. The first notes how long each is kept, unless `seating` is known.

    Later ones get fixed places in one buffer, so a CUDA graph can record them. With `waits`, that buffer
    waits for the GPU before it grows.
    """

    def __init__(self, device: torch.device, seating: Seating | None = None, waits: bool = False) -> None:
        self._device, self.seating, self._waits = device, seating, waits
        self._buffer = self._allocate(seating.total_bytes if seating else 0)  # until then, only scratch
        self._requests: list[_Request] = []
        self._kept: list[tuple[torch.Tensor, _Request]] = []
        self._step = self._taken = 0

    @property
    def nbytes(self) -> int:
        return self.seating.total_bytes if self.seating else self._buffer.nbytes

    def start_round(self) -> None:
        self._requests, self._kept, self._step, self._taken = [], [], 0, 0
        self._grow(self.nbytes)

    def start_step(self, kept: Iterable[torch.Tensor]) -> None:
        """Everything but `kept` is free again."""
        self._step += 1
        addresses = {tensor.data_ptr() for tensor in kept}
        self._kept = [(tensor, request) for tensor, request in self._kept if tensor.data_ptr() in addresses]
        for _, request in self._kept:
            request.last_step = self._step

    def end_round(self) -> None:
        if self.seating is None:
            self.seating, self._kept, self._buffer = _seating_for(self._requests), [], self._allocate(0)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.seating is None:
            self._requests.append(request := _Request(size, self._step, self._step))
            self._kept.append((memory := self._allocate(size), request))
        else:
            memory = self._next_seat(self.seating, size)
        return memory.view(dtype).view(shape)

    def scratch(self, size: int) -> torch.Tensor:
        """Valid until the next step."""
        if self.seating is not None:
            return self._next_seat(self.seating, size)
        self._requests.append(_Request(size, self._step, self._step, is_scratch=True))
        self._grow(size)
        return self._buffer

    def _next_seat(self, seating: Seating, size: int) -> torch.Tensor:
        offset, noted = seating.seats[self._taken]
        if size > noted:
            raise BackendError(f"A step of the engine needs {size} bytes, and had {noted} before. Restart ComfyUI.")
        self._taken += 1
        return self._buffer.narrow(0, offset, size)

    def _grow(self, size: int) -> None:
        if size > self._buffer.nbytes:
            self._buffer = self._allocate(0)  # so that the old memory can serve the new size
            if self._waits:
                wait_for_freed_memory(self._device)
            self._buffer = self._allocate(size)

    def _allocate(self, size: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self._device)


def _seating_for(requests: list[_Request]) -> Seating:
    """The largest first, each at the lowest offset that is free for all of its steps.

    Scratch always starts at 0, as a backend may do more work when it moves.
    """
    occupied: dict[int, list[tuple[int, int]]] = {}  # by step
    offsets, total = {}, 0
    for index, request in sorted(enumerate(requests), key=lambda each: (not each[1].is_scratch, -each[1].size)):
        steps = [occupied.setdefault(step, []) for step in range(request.first_step, request.last_step + 1)]
        size, offset = -(-request.size // _ALIGNMENT) * _ALIGNMENT, 0
        for start, stop in () if request.is_scratch else sorted({span for spans in steps for span in spans}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for spans in steps:
            spans.append((offset, offset + size))
        offsets[index], total = offset, max(total, offset + size)
    return Seating([(offsets[index], request.size) for index, request in enumerate(requests)], total)
