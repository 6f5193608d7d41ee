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
from comfy.quant_ops import QuantizedTensor

from ...runtime.dtypes import FP8, dtype_name
from ...runtime.errors import UnsupportedError
from ...runtime.packed import Packed
from ...runtime.wording import counted
from ..meta_model import weights_of

PREFIX = "diffusion_model."


@dataclass(frozen=True)
class ModelWeight:
    stored: torch.Tensor
    unpack: Any  # ComfyUI's function for a quantised weight, or None
    dtype: torch.dtype | None  # under dynamic VRAM, a weight stays in its file's dtype until it is used
    patches: Sequence[Any]
    quant_format: str | None

    @property
    def quantization(self) -> str:
        """Its format's name, or nothing."""
        if isinstance(self.stored, QuantizedTensor):
            return "fp8" if self.is_fp8 else self.quant_format or dtype_name(self.stored.storage_dtype)
        return "fp8" * self.is_fp8

    @property
    def is_fp8(self) -> bool:
        stored = self.stored
        dtype = stored.storage_dtype if isinstance(stored, QuantizedTensor) else self.dtype or stored.dtype
        return bool(dtype.is_floating_point and dtype.itemsize == 1)

    @property
    def packed(self) -> Packed | None:
        """The file's own values and scales, if an engine can multiply by them."""
        if not isinstance(weight := self.stored, QuantizedTensor):
            return None
        params = weight._params
        if self.quant_format == "int8_tensorwise" and not getattr(params, "transposed", False):
            return Packed(weight._qdata.data, params.scale.float().view(-1), params.convrot * params.convrot_groupsize)
        is_scaled_fp8 = weight.storage_dtype == FP8 and params.scale.numel() == 1
        return Packed(weight._qdata.data, params.scale.float().view(-1)) if is_scaled_fp8 else None

    def unpatched(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """As the model holds it, or in `dtype`. Where nothing needs converting, this is ComfyUI's own memory."""
        weight = self.stored.detach()
        weight = weight.to(self.dtype) if self.unpack is None else self.unpack(weight, inplace=False)
        return plain_data(weight.to(dtype))


def plain_data(weight: torch.Tensor) -> torch.Tensor:
    """ComfyUI makes parameters in inference mode and may unload them outside it. PyTorch then refuses to view them."""
    return weight.data


def refuse_packed_weights(network: torch.nn.Module) -> None:
    """Such as a GGUF loader's. ComfyUI's own quantised weights say how to unpack them."""
    for name, weight in weights_of(network).items():
        if type(weight) not in (torch.Tensor, torch.nn.Parameter) and not isinstance(weight, QuantizedTensor):
            raise UnsupportedError(
                f"'{name}' is kept packed by its loader, as a {type(weight).__name__}, which no engine can read. "
                "Load a .safetensors copy of the model instead."
            )
    for name, module in network.named_modules():
        if getattr(module, "pre_quant_scale", None) is not None:
            raise UnsupportedError(
                f"'{name}' is quantised with a pre_quant_scale on its input, which no engine contains. "
                "Load a 16-bit or fp8 copy of the model instead."
            )


def model_weights(patcher: Any) -> dict[str, ModelWeight]:
    """The modules hold the patches of whichever clone sampled last. The patcher keeps the true weights aside."""
    network, weights = patcher.get_model_object("diffusion_model"), {}
    for name, stored in weights_of(network).items():
        path, _, attribute = name.rpartition(".")
        module, key = network.get_submodule(path), PREFIX + name
        if key in patcher.hook_backup:
            stored = patcher.hook_backup[key][0]
        if key in patcher.backup:
            stored = patcher.backup[key].weight
        unpack = getattr(module, f"convert_{attribute}", None)
        dtype = getattr(module, f"{attribute}_comfy_model_dtype", None)
        weights[name] = ModelWeight(
            stored, unpack, dtype, patcher.patches.get(key, ()), getattr(module, "quant_format", None)
        )
    return weights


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
        text = f"{patched_count - len(self.misfits)} of {counted(patched_count, 'patched weight')} reached the engine."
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
