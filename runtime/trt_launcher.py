"""Launches an engine at one set of shapes, on tensors that it reads in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .engine import Shape
from .errors import BackendError
from .trt_library import Library

_ALIGNMENT = 256  # bytes, of every address that TensorRT is given


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


class TensorRTLauncher:
    """It has a context of its own, so sizes that alternate cost nothing. It holds no memory between calls."""

    def __init__(
        self,
        library: Library,
        context: Any,
        launch: Callable[[torch.cuda.Stream, Any], None],
        shapes: Mapping[str, Shape],
        outputs: Sequence[str],
        device: torch.device,
    ) -> None:
        self._library, self._context, self._launch, self._device = library, context, launch, device
        for name, shape in shapes.items():
            library.check(context.set_input_shape(name, shape), f"take '{name}' with shape {list(shape)}")
        self._names = [*shapes, *outputs]
        self._inputs, self._outputs = (
            [(tuple(context.get_tensor_shape(n)), library.dtypes[context.engine.get_tensor_dtype(n)]) for n in names]
            for names in (shapes, outputs)
        )
        self._scratch_bytes = max(context.update_device_memory_size_for_shapes(), 1)

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        context, device = self._context, self._device
        if (given := [(each.shape, each.dtype) for each in inputs]) != self._inputs:
            found, expected = next(pair for pair in zip(given, self._inputs, strict=True) if pair[0] != pair[1])
            raise BackendError(f"A step in PyTorch gave {found} where the engine takes {expected} (shape, dtype).")
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        tensors = [aligned(each.to(device)) for each in inputs] + outputs
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
        context.set_device_memory(scratch.data_ptr(), self._scratch_bytes)
        if not all(map(context.set_tensor_address, self._names, map(torch.Tensor.data_ptr, tensors))):
            self._library.check(False, "use a tensor's memory")
        self._launch(torch.cuda.current_stream(device), context)
        return outputs
