"""A 16-bit model as ComfyUI would have loaded it from a scaled FP8 file."""

import copy
import functools
import gc
import json
import types
import weakref
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from ...export.meta_model import settings_of
from ...export.weights.packing import pack
from ...export.weights.sources import ModelWeight, model_weights
from ...runtime.dtypes import FP8
from ...runtime.errors import UnsupportedError
from ..guards import replaced_methods

_ALIGNMENT = 16  # of both sides, for the tensor cores
_FORMAT = json.dumps({"format": "float8_e4m3fn"}).encode()
_USE_AUTO = "Set `precision` to auto."

# By the source's model, which no value refers to, so that each is freed with its checkpoint.
_converted: weakref.WeakKeyDictionary[Any, ModelPatcher] = weakref.WeakKeyDictionary()


def in_fp8(patcher: ModelPatcher) -> ModelPatcher:
    """With everything that `patcher` carries. One that is quantized already is returned as it is."""
    if isinstance(patcher.model.diffusion_model, UNetModel):
        raise UnsupportedError(f"FP8 is for the transformer models, and this network is a 'unet'. {_USE_AUTO}")
    if _is_quantized(patcher.model):
        return patcher
    if patcher.model not in _converted or any(_left_behind(patcher)):
        # Frees the 16-bit weights' VRAM, and takes other branches' patches off the shared model.
        comfy.model_management.unload_model_and_clones(patcher, unload_additional_models=False)
        if found := next(_left_behind(patcher), None):
            raise UnsupportedError(
                f"FP8 makes a new model, which would go without {found}. "
                "Put the node that adds it after AnvilAccelerate, or set `precision` to auto."
            )
    if patcher.model not in _converted:
        _converted[patcher.model] = _convert(patcher)
    base = _converted[patcher.model]
    result = patcher.clone(model_override=base.get_clone_model_override())
    # clone() takes these from `patcher`, where they describe the old model.
    for name in ("size", "hook_backup", "cached_patcher_init", "clone_base_uuid"):
        setattr(result, name, getattr(base, name))
    result.parent, result.is_injected, result.current_hooks, result.cached_hook_patches = base, False, None, {}
    result.add_callback(CallbacksMP.ON_REGISTER_ALL_HOOK_PATCHES, _refuse_weight_hooks)
    return result


def _is_quantized(model: Any) -> bool:
    """Plain FP8 does not count, as ComfyUI widens it for each matmul, unless it has another pack's layers."""
    config, weights = model.model_config, list(model.diffusion_model.parameters())
    is_packed = any(type(weight) is not torch.nn.Parameter or not weight.is_floating_point() for weight in weights)
    has_own_fp8 = config.custom_operations is not None and any(weight.itemsize == 1 for weight in weights)
    return bool(config.quant_config) or is_packed or has_own_fp8


def _left_behind(patcher: ModelPatcher) -> Iterator[str]:
    if patcher.get_additional_models_with_key("multigpu"):
        yield "its copies on other GPUs"
    if "diffusion_model" in patcher.object_patches:
        yield "the object patch 'diffusion_model'"
    for name, module in patcher.model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks or replaced_methods(module):
            yield f"a forward hook or replaced method on '{name or 'model'}'"
    modules = set(map(id, patcher.model.diffusion_model.modules()))
    for table in ("object_patches", "injections", "wrappers", "callbacks", "attachments", "model_options"):
        for key, value in getattr(patcher, table).items():
            if not modules.isdisjoint(_held_by(value)):
                yield f"'{key}' of its {table.replace('_', ' ')}, as that is tied to the old layers"


def _held_by(value: Any) -> set[int]:
    """Not through a MODEL, which many patches keep only for its schedule, nor through globals."""
    found, waiting = set(), [value]
    while waiting:
        each = waiting.pop()
        if id(each) not in found and not isinstance(each, ModelPatcher | type | types.ModuleType | torch.Tensor):
            found.add(id(each))
            if isinstance(each, types.FunctionType):
                waiting += [*(each.__closure__ or ()), *(each.__defaults__ or ()), each.__kwdefaults__]
            else:
                waiting += gc.get_referents(each)
    return found


def _convert(patcher: ModelPatcher) -> ModelPatcher:
    source, weights = patcher.model, model_weights(patcher)
    if source.model_config.custom_operations is not None:
        raise UnsupportedError("FP8 would replace the layers of this model's loader. Load it with ComfyUI's own.")
    config = object.__new__(type(source.model_config))  # its __getattr__ defeats copy.copy
    dtype = source.get_dtype_inference()
    vars(config).update(vars(source.model_config), quant_config={"mixed_ops": True}, manual_cast_dtype=dtype)
    config.unet_config = {**config.unet_config, "dtype": dtype}
    model = config.get_model({name: weight.stored for name, weight in weights.items()}, "")
    # The loader may have chosen these by keys or metadata that are no weights.
    model.model_type, model.model_sampling = source.model_type, copy.deepcopy(source.model_sampling)
    layers = set(_block_linears(model.diffusion_model))
    if not layers:
        raise UnsupportedError(f"FP8 is for the linear layers of repeated blocks, and this has none. {_USE_AUTO}")
    base = type(patcher)(model, patcher.load_device, patcher.offload_device)
    state = source.diffusion_model.state_dict()  # more than weights: a file may choose a layer's attention
    for name in [name for name in state if name in weights]:
        comfy.model_management.throw_exception_if_processing_interrupted()
        layer, _, kind = name.rpartition(".")
        if layer in layers and kind == "weight":
            state[name], state[f"{name}_scale"] = _quantize(name, weights[name], patcher.load_device)
            state[f"{layer}.comfy_quant"] = torch.tensor(list(_FORMAT), dtype=torch.uint8)
        else:
            state[name] = weights[name].unpatched().to("cpu", copy=True)
    # Not load_model_weights, which would convert the keys a second time.
    missing, unexpected = model.diffusion_model.load_state_dict(state, strict=False, assign=base.is_dynamic())
    if differing := [*missing, *unexpected]:
        raise UnsupportedError(f"The weight '{differing[0]}' was added or removed after loading. {_USE_AUTO}")
    modules = dict(source.named_modules())
    for name, module in model.diffusion_model.named_modules(prefix="diffusion_model"):
        changed = settings_of(modules.get(name, module))
        vars(module).update({key: changed[key] for key in changed.keys() & settings_of(module).keys()})
    if not comfy.model_management.is_device_cpu(patcher.offload_device):
        model.to(patcher.offload_device)
    if patcher.cached_patcher_init is not None:
        base.cached_patcher_init = (functools.partial(_load_again, *patcher.cached_patcher_init), ())
    base.model_size()
    return base


def _block_linears(network: torch.nn.Module) -> Iterator[str]:
    """The embeddings before the blocks and the layers after them stay in 16 bits."""
    for path, stack in network.named_modules():
        for index, block in stack.named_children() if isinstance(stack, torch.nn.ModuleList) else ():
            for name, layer in block.named_modules(prefix=f"{path}.{index}"):
                is_comfys_linear = layer is not block and hasattr(layer, "set_weight")
                if is_comfys_linear and not (layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT):
                    yield name


def _quantize(name: str, weight: ModelWeight, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    values = weight.unpatched()
    if values.dtype == FP8:
        return values.cpu(), torch.ones(())
    packed = pack(name, values.to(device), None, False)
    return packed.values.cpu(), packed.scale.cpu().reshape(())


def _load_again(load: Any, arguments: Any, index: int | None = None, **options: Any) -> ModelPatcher:
    """ComfyUI asks for this to leave dynamic VRAM, or to use another GPU."""
    loaded = load(*arguments, **options)
    return _convert(loaded if index is None else loaded[index])


def _refuse_weight_hooks(patcher: ModelPatcher, hooks: Any, *others: Any) -> None:
    if hooks is not None and any(patcher.hook_patches.get(hook.hook_ref) for hook in hooks.hooks):
        raise UnsupportedError(
            "ComfyUI cannot apply a hook LoRA to FP8 layers. Use an ordinary LoRA node, or set `precision` to auto."
        )
