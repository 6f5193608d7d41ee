"""torch.compile on each block and in a CUDA graph. These suit the benchmark's plain models alone."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import comfy.model_management
import comfy_kitchen
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...arch.units import blocks_of, upscaler_units

_WARM_UPS = 3
# Every size of block has code of its own. At the usual 8, the later ones would silently stay uncompiled.
torch._dynamo.config.recompile_limit = 64
# Wan and H3 call this kernel directly, and the compiler fails on trying to trace it.
_OPAQUE_INT8_LINEAR = torch.compiler.disable(comfy_kitchen.int8_linear)


class CompiledBlocks:
    def __init__(self, blocks: Iterable[torch.nn.Module]) -> None:
        options = {"guard_filter_fn": skip_torch_compile_dict}
        self._forwards = {e: torch.compile(e.forward, dynamic=False, options=options) for e in blocks}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for block, forward in self._forwards.items():
            vars(block)["forward"] = forward
        own, comfy_kitchen.int8_linear = comfy_kitchen.int8_linear, _OPAQUE_INT8_LINEAR
        try:
            yield
        finally:
            comfy_kitchen.int8_linear = own
            for block in self._forwards:
                del vars(block)["forward"]


def with_compiled_blocks(model: Any) -> Any:
    blocks = CompiledBlocks(blocks_of(model.get_model_object("diffusion_model")))
    return _wrapped(model, lambda _: blocks.installed())


def compiled_upscaler(upscaler: Any) -> Any:
    """In 16 bits and with its channels last on a GPU, which is the fastest that PyTorch runs it."""
    network = upscaler.model
    dtype = torch.half if comfy.model_management.should_use_fp16() else torch.float
    network.to(dtype, memory_format=torch.channels_last)
    blocks, forward = CompiledBlocks(upscaler_units(network)), network.forward

    def compiled(tile: torch.Tensor) -> torch.Tensor:
        with blocks.installed():
            return forward(tile.to(dtype, memory_format=torch.channels_last)).float()

    network.forward = compiled
    return upscaler


def in_cuda_graph(compiled: Any) -> Any:
    """Of TorchCompileModel's output. Its mode "reduce-overhead" would go without a graph wherever it can make none."""
    recordings: dict[Any, Any] = {}

    @contextlib.contextmanager
    def replaying(model: Any) -> Iterator[None]:
        network = model.diffusion_model
        model.diffusion_model = _Replayed(network, recordings)
        try:
            yield
        finally:
            model.diffusion_model = network

    return _wrapped(compiled, replaying)


def _wrapped(model: Any, around: Callable[[Any], contextlib.AbstractContextManager[None]]) -> Any:
    def apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with around(executor.class_obj):
            return executor(*args, **kwargs)

    clone = model.clone()
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "benchmark", apply_model)
    return clone


class _Replayed(torch.nn.Module):
    def __init__(self, network: Any, recordings: dict[Any, Any]) -> None:
        super().__init__()
        self.dtype, self._network, self._recordings = network.dtype, network, recordings

    def forward(self, *args: Any, transformer_options: Any, **kwargs: Any) -> torch.Tensor:
        values, structure = tree_flatten((args, kwargs))
        address = next(self._network.parameters()).data_ptr()  # a graph reads the weights where they were
        key = (address, *kwargs, *((each.shape, each.dtype) if torch.is_tensor(each) else each for each in values))
        if key not in self._recordings:
            inputs = [each.to(args[0].device, copy=True) if torch.is_tensor(each) else each for each in values]
            own_args, own_kwargs = tree_unflatten(inputs, structure)

            def call() -> torch.Tensor:
                return self._network(*own_args, transformer_options=transformer_options, **own_kwargs)

            self._recordings[key] = inputs, _captured(call) if args[0].is_cuda else call
        inputs, replay = self._recordings[key]
        for buffer, value in zip(inputs, values, strict=True):
            if torch.is_tensor(value):
                buffer.copy_(value)
        return replay()


def _captured(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            call()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = call()

    def replay() -> torch.Tensor:
        graph.replay()
        return output.clone()

    return replay
