"""Times an exported engine and the model that it came from, each loaded as for a sampler."""

import logging
import time
from typing import Any

import comfy.model_management
import torch

from ...arch.base import Architecture, Draw
from ...export.meta_model import make_meta_model
from ...export.quantized import ready_for
from ...runtime.bundle.model import Manifest
from ...runtime.dtypes import named_dtype
from ...runtime.splitter import Call
from ..feedback import check_cancel, log
from ..record import duration

_SAMPLES, _ENOUGH_SECONDS = 4, 3.0


@torch.no_grad()
def measure(source: Any, exported: Any, architecture: Architecture, manifest: Manifest) -> str:
    """In words, or nothing. An offloaded model is not timed, as only a sampler fetches its weights ahead."""
    size, dtype, device = manifest.profile.opt, named_dtype(manifest.dtype), source.load_device
    try:
        meta_model = make_meta_model(architecture.network_class, architecture.config, dtype)
        call = architecture.example(meta_model, size, Draw(device, dtype))
        needed = source.model_size() + source.model.memory_required(call["x"].shape)
        if needed + comfy.model_management.extra_reserved_memory() > comfy.model_management.get_free_memory(device):
            log("The engine is not timed against PyTorch, as the model would be offloaded.")
            return ""
        slow, fast = _seconds(source, call), _seconds(exported, call)
    except RuntimeError as error:  # the file is written and checked, and stays usable
        log(f"The engine could not be timed against PyTorch. {error!s:.300}", logging.WARNING)
        return ""
    sides = f"{size.width}x{size.height}" + f"x{size.frames}" * (size.frames > 1)
    times = f"{duration(fast)} a call, against {duration(slow)} in PyTorch"
    return f"{slow / fast:.2f}x, measured at export for {sides} and a batch of {size.rows}: {times}"


def _seconds(patcher: Any, call: Call) -> float:
    """The least of a few calls, as the first ones load weights and record CUDA graphs."""
    samples: list[float] = []
    with ready_for(patcher, call) as run:
        while len(samples) < _SAMPLES and sum(samples[1:]) < _ENOUGH_SECONDS:
            check_cancel()
            start = time.perf_counter()
            float(run().sum())  # which waits for the GPU
            samples.append(time.perf_counter() - start)
    return min(samples)
