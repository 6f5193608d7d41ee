"""The steps of a compiled module that ComfyUI's own code performs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.ldm.modules.attention
import comfy.ops
import comfy_kitchen
import torch
from comfy.quant_ops import QuantizedTensor
from torch.nn import functional

from ...runtime.dtypes import FP8
from ...runtime.errors import UnsupportedError
from .functions import is_native, origin

LINEAR, CONVOLUTION, NORM = "linear", "convolution", "norm"
_NORMS = (torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.RMSNorm)
_LAYER_METHODS = ("forward", "forward_comfy_cast_weights", "_forward", "_conv_forward")
_EXACT_ATTENTION = ("attention_pytorch", "attention_basic", "attention_sub_quad", "attention_split")
OVERRIDE = "optimized_attention_override"
Held = list[tuple[Any, ...]]  # the arguments of each uncast that is due after the call


class Form(NamedTuple):
    """How an engine computes a layer from its weights."""

    has_bias: bool
    packed: torch.dtype | None = None
    scales: int = 1
    has_input_scale: bool = False
    rotation: int = 0  # the size of ConvRot's groups
    scales_rows: bool = False  # fp8 rows each by its largest value, as int8 ones always are


def layer_shape(module: Any) -> tuple[Any, ...] | None:
    """Its kind and all that decides its result's shape, if it is a layer that a trace does not look into."""
    own = vars(module)
    if "out_features" in own and "in_features" in own and "weight" not in module._modules:
        is_linear = not module._modules or type(module).__name__.endswith("Linear")
        return (LINEAR, own["in_features"], own["out_features"]) if is_linear else None
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        # LTX's VAE pads by reflection, which an engine can fuse with the steps before it.
        is_special = module.transposed or isinstance(module.padding, str) or module.padding_mode == "reflect"
        if is_special or origin(module).startswith(("comfy.ldm", "spandrel")):
            return None
        names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
        return (CONVOLUTION, *(own[name] for name in names))
    return (NORM,) if isinstance(module, _NORMS) and not _is_stock(module) else None


def call_layer(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return layer.forward(*args, **kwargs)


def activated_linear(layer: torch.nn.Module, x: torch.Tensor, activation: str) -> Any:
    return comfy.ops.linear_input_act(layer, x, activation)


def input_scale(layer: Any, device: torch.device) -> torch.Tensor:
    scale = getattr(layer, "input_scale", None)
    return _one(device) if scale is None else scale.to(device, torch.float32).view(1)


def to_fp8(x: torch.Tensor, scale: torch.Tensor | None) -> Any:
    return comfy_kitchen.quantize_per_tensor_fp8(x.contiguous(), _one(x.device) if scale is None else scale, FP8)


def fp8_linear(layer: Any, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of rows that are rounded already."""
    device = rows.device
    weight, bias, _ = cast = comfy.ops.cast_bias_weight(layer, device=device, offloadable=True, **_packed(layer, dtype))
    try:
        matrix, scale = _values_and_scale(weight, device)
        made = torch._scaled_mm(rows.flatten(0, -2), matrix.t(), input_scale(layer, device), scale, bias, None, dtype)
        return made.view(*rows.shape[:-1], -1)
    finally:
        comfy.ops.uncast_bias_weight(layer, *cast)


def attend(function: Callable[..., Any], container: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*(map(container, (q, k, v)) if container else (q, k, v)), *args, **kwargs)


def is_exact_attention(function: Any, options: Any, preferred: Any) -> bool:
    """Whether nobody has chosen a kernel for it."""
    is_default = any(function is getattr(comfy.ldm.modules.attention, name) for name in _EXACT_ATTENTION)
    is_default = is_default and is_native(function) and is_native(functional.scaled_dot_product_attention)
    return is_default and OVERRIDE not in (options or ()) and getattr(preferred, "function", None) is None


def has_own_functions() -> bool:
    """Whether those that the layers call are PyTorch's and ComfyUI's."""
    convolutions = functional.conv1d, functional.conv2d, functional.conv3d
    return _are_native(functional.linear, *convolutions, comfy.ops.linear_input_act)


def has_kitchen_kernels(device: torch.device) -> bool:
    """ComfyUI turns them off before PyTorch for CUDA 13."""
    return device.type == "cuda" and bool(comfy_kitchen.registry.is_available("cuda"))


def weight_of(layer: Any) -> Any:
    """None for a wrapper around another layer."""
    return getattr(layer, "weight", None)


def form_of(layer: Any, takes_fp8: bool) -> Form | None:
    """None if only the layer itself knows how to use its weights."""
    own, weight = vars(layer), weight_of(layer)
    if not (_is_stock(layer) and _computes_plainly(layer.__class__)):
        return None
    if own.get("padding_mode", "zeros") != "zeros" or "pre_quant_scale" in layer._parameters:
        return None
    has_bias = layer.bias is not None
    if not isinstance(weight, QuantizedTensor):
        return Form(has_bias) if type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.itemsize > 1 else None
    # ComfyUI multiplies in 16 bits then.
    if layer._full_precision_mm or own.get("comfy_force_cast_weights") or layer.weight_function or layer.bias_function:
        return None
    params, name = weight._params, own.get("quant_format")
    if name == "float8_e4m3fn" and takes_fp8:
        return Form(has_bias, FP8, params.scale.numel(), getattr(layer, "input_scale", None) is not None)
    if name == "int8_tensorwise" and not getattr(params, "transposed", False):
        return Form(has_bias, torch.int8, params.scale.numel(), False, params.convrot * params.convrot_groupsize)
    return None


def rounds_rows(layer: Any) -> bool:
    is_fast_fp8 = type(layer).__qualname__.startswith("fp8_ops.")
    return is_fast_fp8 or (isinstance(weight_of(layer), QuantizedTensor) and not vars(layer).get("_full_precision_mm"))


def are_resident(layers: list[Any], device: torch.device) -> bool:
    if paged := [own["_v"] for own in map(vars, layers) if "_v" in own]:
        space, *span = max(paged, key=lambda each: each[1])  # dynamic VRAM gives up its last pages first
        if space.fault(*span) is None:
            return False
        space.unpin(*span)
    return all("_v" in vars(each) or getattr(weight_of(each), "device", device) == device for each in layers)


def cast_weights(held: Held, layer: Any, dtype: torch.dtype, device: torch.device, **settings: Any) -> list[Any]:
    """The weight and any bias, with their patches. They stay valid until `release`."""
    if not hasattr(layer, "weight_function"):  # PyTorch's own layer
        return [each.to(device, dtype) for each in (layer.weight, layer.bias) if each is not None]
    settings.setdefault("bias_dtype", dtype)
    cast = comfy.ops.cast_bias_weight(layer, dtype=dtype, device=device, offloadable=True, **settings)
    weights = [each for each in cast[:2] if each is not None]
    if cast[2] is None or cast[2][0] is None:
        held.append((layer, *cast))
        return weights
    try:  # They came on another stream, into a buffer that a later layer's will overwrite.
        return [each.clone() for each in weights]
    finally:
        comfy.ops.uncast_bias_weight(layer, *cast)


def packed_weights(held: Held, layer: Any, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """The 8-bit values, their scales, and any bias and input scale."""
    weight, *others = cast_weights(held, layer, device=device, **_packed(layer, dtype))
    matrix, scale = _values_and_scale(weight, device)
    if matrix.dtype == FP8 and getattr(layer, "input_scale", None) is not None:
        others.append(input_scale(layer, device))
    return [matrix, scale, *others]


def _packed(layer: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The settings of a cast that leaves the weight in 8 bits, with any LoRA."""
    return {"dtype": layer.weight._params.orig_dtype, "bias_dtype": dtype, "compute_dtype": dtype, "want_requant": True}


def _values_and_scale(weight: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(weight, QuantizedTensor):
        raise UnsupportedError("ComfyUI has widened a layer's 8-bit weights.")
    return weight._qdata, weight._params.scale.to(device, torch.float32).view(-1)


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    return torch.ones(1, device=device)


def release(held: Held) -> None:
    while held:
        comfy.ops.uncast_bias_weight(*held.pop())


def _is_stock(layer: Any) -> bool:
    own, cls = vars(layer), layer.__class__
    methods: list[Any] = [getattr(cls, name, None) for name in _LAYER_METHODS]
    # Undoing a patch leaves the layer's own method behind as an attribute.
    replaced = (
        getattr(own[n], "__func__", 0) is not m for n, m in zip(_LAYER_METHODS, methods, strict=True) if n in own
    )
    return _are_native(cls, *methods) and not any(replaced)


@functools.lru_cache(maxsize=256)
def _computes_plainly(cls: type) -> bool:
    """ComfyUI has other layers too, such as a Control-LoRA's, which add to their weights as they run."""
    methods = (getattr(cls, name) for name in _LAYER_METHODS if hasattr(cls, name))
    return all(origin(method).startswith(("comfy.ops", "torch.")) for method in methods)


@functools.lru_cache(maxsize=256)
def _are_native(*things: Any) -> bool:
    return all(map(is_native, things))
