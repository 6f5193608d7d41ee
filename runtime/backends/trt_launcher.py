"""Launches an engine at one set of shapes, on tensors that it reads in place."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..engine import Launcher, Shape
from ..errors import REEXPORT, BackendError
from .trt_library import Library

_ALIGNMENT = 256  # bytes, of every address that TensorRT is given
_LAUNCH_ADVICE = "Close other programs that use the GPU, or use another size, an engine for just this size, or PyTorch."


@functools.cache
def blocking_stream(device: torch.device) -> torch.cuda.Stream:
    """Stands in for the default stream, on which TensorRT may stall the host. CUDA itself keeps the two in order."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value, device)


class TensorRTLauncher(Launcher):
    """Its memory comes from PyTorch's allocator, and it holds none between calls."""

    def __init__(
        self,
        library: Library,
        context: Any,
        side_stream: torch.cuda.Stream,
        shapes: Mapping[str, Shape],
        outputs: Sequence[str],
        makers: object,
    ) -> None:
        self.context, self._library, self._side_stream = context, library, side_stream
        self._makers = makers  # of the context. They must outlive it, also where a traceback holds it.
        self._device, self._names = side_stream.device, [*shapes, *outputs]
        for name, shape in shapes.items():
            library.check(context.set_input_shape(name, shape), f"take '{name}' with shape {list(shape)}", REEXPORT)
        self._inputs, self._outputs = ([self._layout_of(name) for name in names] for names in (shapes, outputs))
        self._scratch_bytes = max(context.update_device_memory_size_for_shapes(), 1)

    @property
    def is_capturable(self) -> bool:
        return self._library.can_capture(self.context, self._side_stream)

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        context, device = self.context, self._device
        if (given := [(each.shape, each.dtype) for each in inputs]) != self._inputs:
            found, expected = next(pair for pair in zip(given, self._inputs, strict=True) if pair[0] != pair[1])
            raise BackendError(f"A step in PyTorch gave {found} where the engine takes {expected} (shape, dtype).")
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        tensors = [*map(self._readable, inputs), *outputs]
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
        context.set_device_memory(scratch.data_ptr(), self._scratch_bytes)
        if not all(map(context.set_tensor_address, self._names, map(torch.Tensor.data_ptr, tensors))):
            self._library.check(False, "use a tensor's memory")
        self._enqueue(torch.cuda.current_stream(device).cuda_stream or self._side_stream.cuda_stream)
        return outputs

    def _readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The GPU can read pinned RAM."""
        tensor = (tensor if tensor.is_cpu and tensor.is_pinned() else tensor.to(self._device)).contiguous()
        return tensor.to(self._device, copy=True) if tensor.data_ptr() % _ALIGNMENT else tensor

    def _enqueue(self, stream: int) -> None:
        try:
            self._library.check(self.context.execute_async_v3(stream), "run the engine", _LAUNCH_ADVICE)
        except BackendError:
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(self._device)  # the kernels before the failed one still use the call's memory
            raise

    def _layout_of(self, name: str) -> tuple[Shape, torch.dtype]:
        try:  # If the inputs disagree with each other, TensorRT raises or gives a length of -1, by version.
            shape = tuple(self.context.get_tensor_shape(name))
        except (RuntimeError, ValueError):
            shape = (-1,)
        self._library.check(min(shape, default=0) >= 0, "work out the output's shape", REEXPORT)
        return shape, self._library.dtypes[self.context.engine.get_tensor_dtype(name)]
