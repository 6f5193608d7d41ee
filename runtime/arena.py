"""Memory that the steps of one call pass on to each other."""

import math
from collections.abc import Iterable

import torch


class Arena:
    """The same requests in the same order get the same addresses, so a CUDA graph can record the second round."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[torch.Tensor] = []
        self._busy: set[int] = set()
        self._scratch = self._allocate(0)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (self._scratch, *self._buffers))

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        # Only an exact fit, or which buffer a value gets would depend on those that later steps have added.
        free = (each for each in self._buffers if each.nbytes == size and each.data_ptr() not in self._busy)
        if (buffer := next(free, None)) is None:
            self._buffers.append(buffer := self._allocate(size))
        self._busy.add(buffer.data_ptr())
        return buffer.view(dtype).view(shape)

    def keep_only(self, tensors: Iterable[torch.Tensor]) -> None:
        self._busy = {tensor.data_ptr() for tensor in tensors}

    def scratch(self, size: int) -> torch.Tensor:
        """Valid until the next request for it."""
        if size > self._scratch.nbytes:
            self._scratch = self._allocate(0)  # so that the old memory can serve the new size
            self._scratch = self._allocate(size)
        return self._scratch

    def _allocate(self, size: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self._device)
