"""A checkpoint in each of the quantized forms that people download."""

import json
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

from .random_weights import Weights

_FP8 = torch.float8_e4m3fn
_IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\..*\.weight$")
# Stands in for calibration: the inputs of layers with random weights stay below it.
_LARGEST_INPUT = 32.0


def block_linears(weights: Weights) -> list[str]:
    """Without `.weight`. ComfyUI reads a mixture of experts' router as a bare parameter, so those are left out."""
    return [
        name.removesuffix(".weight")
        for name, weight in weights.items()
        if weight.ndim == 2 and _IN_A_BLOCK.search(name) and min(weight.shape) >= 16
    ]


def quantized(weights: Weights, form: str) -> Weights:
    """Tensors stay on their device, but for the `comfy_quant` descriptions, which ComfyUI reads only on the CPU."""
    result = dict(weights)
    for layer in block_linears(weights):
        parts = FORMS[form](layer, weights[f"{layer}.weight"])
        result.update({f"{layer}.{name}": part.contiguous() for name, part in parts.items()})
    if form == "fp8_scaled":
        result["scaled_fp8"] = torch.zeros(0, dtype=_FP8, device=next(iter(weights.values())).device)
    return result


def _described(weight: torch.Tensor, algorithm: str, description: dict[str, Any], **options: Any) -> Weights:
    layout = QUANT_ALGOS[algorithm]["comfy_tensor_layout"]
    text = json.dumps({"format": algorithm, **description}).encode()
    parts = QuantizedTensor.from_float(weight, layout, **options).state_dict("weight")
    return {**parts, "comfy_quant": torch.tensor(list(text), dtype=torch.uint8)}


def _input_scale(weight: torch.Tensor, largest_code: float) -> Weights:
    return {"input_scale": torch.tensor(_LARGEST_INPUT / largest_code, dtype=torch.float32, device=weight.device)}


def _fp8(layer: str, weight: torch.Tensor) -> Weights:
    return {"weight": weight.to(_FP8)}


def _fp8_scaled(layer: str, weight: torch.Tensor) -> Weights:
    parts = _described(weight, "float8_e4m3fn", {}, scale="recalculate")
    return {"weight": parts["weight"], "scale_weight": parts["weight_scale"]}


def _fp8_mixed(layer: str, weight: torch.Tensor) -> Weights:
    """As in real files, the same layer has different forms in different blocks."""
    choice = zlib.crc32(layer.encode()) % 5
    if choice == 0:
        return {}
    description = {"full_precision_matrix_mult": True} if choice == 1 else {}
    parts = _described(weight, "float8_e4m3fn", description, scale="recalculate")
    return {**parts, **_input_scale(weight, torch.finfo(_FP8).max)} if choice > 2 else parts


def _int8(layer: str, weight: torch.Tensor, rotated: bool = False) -> Weights:
    group = next((size for size in (256, 64, 16) if weight.shape[1] % size == 0), None)
    rotation = {"convrot": True, "convrot_groupsize": group} if rotated and group else {}
    return _described(weight, "int8_tensorwise", rotation, per_channel=True, **rotation)


def _nvfp4(layer: str, weight: torch.Tensor) -> Weights:
    return {**_described(weight, "nvfp4", {}), **_input_scale(weight, torch.finfo(_FP8).max * 6)}


FORMS: dict[str, Callable[[str, torch.Tensor], Weights]] = {
    "fp8": _fp8,
    "fp8_scaled": _fp8_scaled,
    "fp8_mixed": _fp8_mixed,
    "int8": _int8,
    "int8_convrot": partial(_int8, rotated=True),
    "nvfp4": _nvfp4,
}
