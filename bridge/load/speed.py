"""Times an exported engine and the model that it came from, each loaded as for a sampler."""

import logging
from typing import Any

import comfy.model_management
import torch

from ...arch.base import Architecture, Draw
from ...export.meta_model import make_meta_model
from ...export.quantized import ready_for
from ...runtime.bundle.model import Manifest
from ...runtime.dtypes import named_dtype
from ...runtime.splitter import Call
from ..feedback import log
from ..timing import seconds_of


@torch.no_grad()
def measure(source: Any, exported: Any, architecture: Architecture, manifest: Manifest) -> tuple[float, ...]:
    """The seconds of both, or none for an offloaded model, as only a sampler fetches its weights ahead."""
    size, dtype, device = manifest.profile.opt, named_dtype(manifest.dtype), source.load_device
    try:
        meta_model = make_meta_model(architecture.network_class, architecture.config, dtype)
        call = architecture.example(meta_model, size, Draw(device, dtype))
        needed = source.model_size() + source.model.memory_required(call["x"].shape)
        if needed + comfy.model_management.extra_reserved_memory() > comfy.model_management.get_free_memory(device):
            log("The engine is not timed against PyTorch, as the model would be offloaded.")
            return ()
        return _seconds(source, call), _seconds(exported, call)
    except RuntimeError as error:  # the file is written and checked, and stays usable
        log(f"The engine could not be timed against PyTorch. {error!s:.300}", logging.WARNING)
        return ()


def _seconds(patcher: Any, call: Call) -> float:
    with ready_for(patcher, call) as run:
        return min(seconds_of(run))
