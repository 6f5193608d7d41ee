"""What ComfyUI itself computes from a quantized file. It rounds activations too, which an engine of it does not."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import torch

from ..runtime.splitter import Call, map_tensors


def in_comfyui(patcher: Any, call: Call) -> torch.Tensor:
    with ready_for(patcher, call) as run:
        return run().float().cpu()


@contextlib.contextmanager
def ready_for(patcher: Any, call: Call) -> Iterator[Callable[[], torch.Tensor]]:
    """`call` is in the engine's dtype. The model is loaded as for a sampler, and unloaded again."""
    memory, model, engine_dtype = comfy.model_management, patcher.model, call["x"].dtype

    def run() -> torch.Tensor:
        dtype = model.get_dtype_inference()
        given = map_tensors(lambda each: each.to(dtype if each.dtype == engine_dtype else each.dtype, copy=True), call)
        x, _ = given.pop("x"), given.pop("timestep")
        output: torch.Tensor = model.diffusion_model(x, call["timestep"], **given, transformer_options={})
        return output

    try:
        memory.load_models_gpu([patcher], memory_required=model.memory_required(call["x"].shape))
        patcher.pre_run()
        yield run
    finally:
        patcher.cleanup()
        memory.unload_all_models()
