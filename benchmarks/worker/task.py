"""What a worker times, and how it runs ComfyUI's nodes."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.memory_management
import comfy.model_management as memory
import comfy.model_prefetch
import comfy_aimdo.model_vbar
import nodes
import torch

from ...nodes import AnvilExtension
from ..subjects import Job

FEW_STEPS = 3  # both kinds of CUDA graph are captured within these
_EXTRAS = {
    "TorchCompileModel": "torch_compile",
    "EmptyHunyuanLatentVideo": "hunyuan",
    "EmptyMiniMaxH3LatentAV": "minimax_h3",
    "UpscaleModelLoader": "upscale_model",
    "FrameInterpolationModelLoader": "frame_interpolation",
    "CreateVideo": "video",
}


class Task:
    """Loads a subject's models once, for all of a job's variants."""

    def __init__(self, job: Job) -> None:
        self.job, self.subject, self.settings = job, job.subject, job.settings
        self.for_nodes = {"backend": job.settings.backend, "on_unsupported": job.settings.on_unsupported}

    def variant(self, name: str) -> Any:
        """What its nodes put out, for `run`."""
        raise NotImplementedError

    def run(self, made: Any, is_brief: bool = False) -> torch.Tensor:
        """A brief run is the least that builds and loads all that a whole one needs."""
        raise NotImplementedError

    def profile(self, made: Any) -> list[Any]:
        """Profilers that have each seen the work once."""
        with new_profiler() as profiler:
            timed(self.run, made)
        return [profiler]

    def details(self, made: Any) -> dict[str, Any]:
        """More figures of the latest run."""
        engines = self.engines(made)
        return {"share": engines.report.share, "reasons": engines.report.reasons()} if engines else {}

    def engines(self, made: Any) -> Any:
        """What has an Accelerate node's report."""
        return made.get_attachment("anvil")


def node(node_id: str, **inputs: Any) -> Any:
    """Its output, or a tuple of several."""
    if node_id not in nodes.NODE_CLASS_MAPPINGS:
        asyncio.run(_register(node_id))
    found = nodes.NODE_CLASS_MAPPINGS[node_id]
    result = getattr(found(), found.FUNCTION)(**inputs)
    if comfy.memory_management.aimdo_enabled:  # as ComfyUI's executor does after each node
        memory.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
    outputs = getattr(result, "result", result)
    return outputs[0] if isinstance(outputs, tuple) and len(outputs) == 1 else outputs


async def _register(node_id: str) -> None:
    """Only the files that are needed, as all of them take seconds."""
    if node_id in _EXTRAS:
        file = Path(nodes.__file__).parent / "comfy_extras" / f"nodes_{_EXTRAS[node_id]}.py"
        await nodes.load_custom_node(str(file), module_parent="comfy_extras")
    else:
        nodes.NODE_CLASS_MAPPINGS.update({e.GET_SCHEMA().node_id: e for e in await AnvilExtension().get_node_list()})


def new_profiler() -> Any:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def timed(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    memory.synchronize()
    started = time.perf_counter()
    result = work(*args, **kwargs)
    memory.synchronize()
    return time.perf_counter() - started, result
