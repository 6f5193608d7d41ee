"""torch.compile inside a CUDA graph. It ignores patches, so it suits the benchmark's plain graphs alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.torch_helpers.torch_compile import apply_torch_compile_factory
from torch.utils._pytree import tree_flatten, tree_unflatten

_WARM_UPS = 3


class CompileInCudaGraph:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def execute(self, model: Any) -> tuple[Any]:
        clone = model.clone(disable_dynamic=True)
        network = _Replayed(clone.get_model_object("diffusion_model"))
        swap = apply_torch_compile_factory({"diffusion_model": network})
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "cuda_graph", swap)
        clone.add_callback_with_key(CallbacksMP.ON_DETACH, "cuda_graph", network.on_detach)
        return (clone,)


class _Recording(NamedTuple):
    inputs: list[Any]
    replay: Callable[[], torch.Tensor]


class _Replayed(torch.nn.Module):
    """Captured here, because mode="reduce-overhead" goes without a graph wherever it cannot make one."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.dtype = network.dtype
        self._compiled = torch.compile(network, dynamic=False)
        self._recordings: dict[tuple[Any, ...], _Recording] = {}

    def on_detach(self, patcher: Any, unpatch_all: bool) -> None:
        if unpatch_all:  # the weights leave the addresses that the graphs read
            self._recordings.clear()

    def forward(self, *args: Any, transformer_options: Any, **kwargs: Any) -> torch.Tensor:
        values, structure = tree_flatten((args, kwargs))
        key = (*kwargs, *((each.shape, each.dtype) if torch.is_tensor(each) else each for each in values))
        if key not in self._recordings:
            self._recordings[key] = self._record(values, structure)
        recording = self._recordings[key]
        for buffer, value in zip(recording.inputs, values, strict=True):
            if torch.is_tensor(value):
                buffer.copy_(value)
        return recording.replay()

    def _record(self, values: list[Any], structure: Any) -> _Recording:
        device = values[0].device
        inputs = [each.to(device, copy=True) if torch.is_tensor(each) else each for each in values]
        args, kwargs = tree_unflatten(inputs, structure)

        def call() -> torch.Tensor:
            return self._compiled(*args, transformer_options={}, **kwargs)

        return _Recording(inputs, _captured(call) if device.type == "cuda" else call)


def _captured(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            call()
    # ComfyUI's other threads may use CUDA meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = call()

    def replay() -> torch.Tensor:
        graph.replay()
        return output.clone()

    return replay
