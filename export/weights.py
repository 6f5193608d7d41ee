"""A MODEL's effective weights, computed by ComfyUI's own patch code."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_management
import comfy.utils
import torch

from ..runtime.errors import UnsupportedError

PREFIX = "diffusion_model."


@dataclass(frozen=True)
class ModelWeight:
    name: str
    stored: torch.Tensor
    unpack: Any  # ComfyUI's convert function
    patches: Sequence[Any]

    def unpatched(self, model_dtype: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
        """As the model computes with it. Where no cast is needed, this is ComfyUI's own memory."""
        weight = self.unpack(self.stored.detach(), inplace=False)
        if type(weight) is not torch.Tensor:
            raise UnsupportedError(
                f"'{self.name}' is kept packed, as a {type(weight).__name__}, and cannot be exported. "
                "Load a .safetensors copy of the model instead."
            )
        return weight.to(model_dtype).to(dtype)


def model_weights(patcher: Any) -> dict[str, ModelWeight]:
    # Not model_state_dict(), which holds the patches of whichever clone sampled last.
    return {
        key.removeprefix(PREFIX): ModelWeight(key.removeprefix(PREFIX), stored, unpack, patches)
        for key, ((stored, unpack), *patches) in patcher.get_key_patches(PREFIX).items()
    }


class WeightPatcher:
    """Computes W + ΔW, and keeps count of the patches that did not fit."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.misfits: dict[str, str] = {}

    def patched(self, name: str, base: torch.Tensor, patches: Sequence[Any]) -> torch.Tensor:
        """On the device, in the dtype of `base`."""
        key = PREFIX + name
        self.misfits.pop(name, None)
        weight = _upload(base, self.device)
        if not patches:
            return weight
        weight = weight.to(comfy.model_management.lora_compute_dtype(self.device), copy=True)
        with _complaints() as complaints:
            weight = comfy.lora.calculate_weight(patches, weight, key)
        if complaints:
            self.misfits[name] = complaints[0]
        if weight.shape != base.shape:
            raise UnsupportedError(
                f"A patch changes the shape of '{name}' from {list(base.shape)} to {list(weight.shape)}, which an "
                "engine cannot follow. Save the patched model, and load that file."
            )
        return comfy.float.stochastic_rounding(weight, base.dtype, seed=comfy.utils.string_to_seed(key))

    def report(self, patched_count: int) -> str:
        text = f"{patched_count - len(self.misfits)} of {patched_count} patched weights reached the engine."
        if self.misfits:
            name, complaint = next(iter(self.misfits.items()))
            text += (
                f" The others, such as '{name}', have a patch that does not fit and that PyTorch skips too: {complaint}"
            )
        return text


def _upload(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    if weight.device.type == "cpu" and device.type == "cuda":
        # Through pinned memory, the host can prepare the next weight while this one travels.
        return weight.pin_memory().to(device, non_blocking=True)
    return weight.to(device)


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    """ComfyUI only logs a patch that it could not apply, and carries on."""
    complaints: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.thread == thread:
            complaints.append(record.getMessage())
        return True

    logging.root.addFilter(note)
    try:
        yield complaints
    finally:
        logging.root.removeFilter(note)
