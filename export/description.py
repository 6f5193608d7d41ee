"""ComfyUI's model object as data, and back, without its checkpoint.

Classes are stored by name, and a name is only ever looked up in ComfyUI's own lists.
"""

import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_sampling
import comfy.supported_models
import torch

from ..runtime.bundle.container import within
from ..runtime.dtypes import dtype_name, named_dtype
from ..runtime.errors import ACCELERATE_INSTEAD, BundleError, UnsupportedError
from .bounded import Bounded, modest
from .meta_model import META, PlainOps

Tensors = dict[str, torch.Tensor]


def describe_model(patcher: Any, dtype: torch.dtype) -> tuple[dict[str, Any], Tensors]:
    config = patcher.model.model_config
    sampling = patcher.get_model_object("model_sampling")
    latent_format = patcher.get_model_object("latent_format")
    tensors: Tensors = {}
    return {
        "config": _known_name(type(config), comfy.supported_models.models),
        "unet_config": _encode({**config.unet_config, "dtype": dtype}, "unet_config", tensors),
        "sampling_settings": _encode(config.sampling_settings, "sampling_settings", tensors),
        "model_type": patcher.model.model_type.name,
        "sampling_bases": [_known_name(base, _sampling_classes()) for base in _bases(type(sampling))],
        "sampling": _encode({**_attributes(sampling), **dict(sampling.named_buffers())}, "sampling", tensors),
        "latent_format_class": _known_name(type(latent_format), _classes_in(comfy.latent_formats)),
        "latent_format": _encode(_settings_of(latent_format), "latent_format", tensors),
    }, tensors


def rebuild_model(description: Mapping[str, Any], tensors: Tensors, weights: int) -> Any:
    """ComfyUI's real model class around a network on `meta`, which is all that the stock LoRA loader needs.

    `weights` is how many the network should have. A wrong description may raise anything, but ends soon.
    """
    # In inference mode, `Bounded` would see compound ops, whose results it cannot foretell.
    with torch.inference_mode(False), torch.no_grad(), Bounded(weights):
        model = _construct(description, tensors)
        _try_out(model.model_sampling, model.latent_format)
    return model


def _construct(description: Mapping[str, Any], tensors: Tensors) -> Any:
    unet_config = modest(_decode(description["unet_config"], tensors))
    config = _known_class(description["config"], comfy.supported_models.models)(unet_config)
    config.unet_config = unet_config
    config.sampling_settings = modest(_decode(description["sampling_settings"], tensors))
    config.custom_operations = PlainOps
    # ComfyUI would read this from the checkpoint's keys.
    model_type = comfy.model_base.ModelType[description["model_type"]]
    config.model_type = lambda *checkpoint, **prefix: model_type
    model = config.get_model({}, device=META)

    bases = tuple(_known_class(name, _sampling_classes()) for name in description["sampling_bases"])
    sampling = type("ModelSampling", bases, {})(config)
    model.model_sampling = _restored(sampling, _decode(description["sampling"], tensors))
    latent_format = _known_class(description["latent_format_class"], _classes_in(comfy.latent_formats))()
    model.latent_format = config.latent_format = _restored(
        latent_format, _decode(description["latent_format"], tensors)
    )
    return model


def _try_out(sampling: Any, latent_format: Any) -> None:
    """What a sampler will ask of the two, so that a wrong value stops the loader."""
    for name in ("latent_channels", "spacial_downscale_ratio"):
        within(name, getattr(latent_format, name), 1, 1024)
    sides = [2] * within("latent_dimensions", latent_format.latent_dimensions, 1, 3)
    latent = latent_format.process_in(torch.ones(1, latent_format.latent_channels, *sides))
    sigma = torch.tensor([float(sampling.sigma_max) / 2])
    latent = sampling.calculate_input(sigma, sampling.noise_scaling(sigma, latent, latent))
    latent = latent_format.process_out(sampling.calculate_denoised(sigma, latent, latent))
    if sampling.sigmas.ndim != 1 or not all(each.isfinite().all() for each in (latent, sampling.timestep(sigma))):
        raise ValueError("its noise schedule or latent format gives no numbers")


def _bases(sampling_class: type) -> tuple[type, ...]:
    """ComfyUI joins a schedule and a prediction type in an empty class that is local to a function."""
    if any(not name.startswith("__") or name == "__init__" for name in vars(sampling_class)):
        return (sampling_class,)
    return sampling_class.__bases__


def _sampling_classes() -> list[type]:
    from comfy_extras import nodes_model_advanced as advanced

    return [*_classes_in(comfy.model_sampling), advanced.LCM, advanced.ModelSamplingDiscreteDistilled]


def _classes_in(module: ModuleType) -> list[type]:
    return [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == module.__name__]


def _known_name(cls: type, known: Iterable[type]) -> str:
    # Node files are imported under their path, so one class may exist twice.
    if any(
        cls is other or (cls.__qualname__ == other.__qualname__ and _file_of(cls) == _file_of(other)) for other in known
    ):
        return cls.__name__
    raise UnsupportedError(
        f"The model uses {cls.__module__}.{cls.__qualname__}, which is not one of ComfyUI's own classes and cannot be "
        f"stored in a bundle. Move the node that sets it to after AnvilLoad, or {ACCELERATE_INSTEAD}."
    )


def _file_of(cls: type) -> tuple[str, ...]:
    files = [member.__code__.co_filename for member in vars(cls).values() if inspect.isfunction(member)]
    return tuple(files[0].replace("\\", "/").split("/")[-2:]) if files else (cls.__module__,)


def _known_class(name: str, known: Iterable[type]) -> type:
    for cls in known:
        if cls.__name__ == name:
            return cls
    raise BundleError(f"The engine's model needs {name!r:.200}, which this ComfyUI does not have. Update ComfyUI.")


def _attributes(instance: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(instance).items()
        if not name.startswith("_") and name != "training" and not name.endswith("_comfy_model_dtype")
    }


def _settings_of(latent_format: Any) -> dict[str, Any]:
    """Without the functions that its own constructor sets, such as Flux.2's for previews. Loading sets them again."""
    made = {name: getattr(value, "__code__", None) for name, value in vars(type(latent_format)()).items()}
    settings = _attributes(latent_format).items()
    return {
        name: value for name, value in settings if not (inspect.isfunction(value) and value.__code__ is made.get(name))
    }


def _restored(instance: Any, attributes: Mapping[str, Any]) -> Any:
    for name, value in attributes.items():
        if name.startswith("_") or callable(getattr(instance, name, None)):
            raise ValueError(f"it replaces {name!r:.40}, which is not a setting")
        setattr(instance, name, value)
    return instance


def _encode(value: Any, path: str, tensors: Tensors) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_name(value)}
    if isinstance(value, torch.Tensor):
        tensors[path] = value.detach().cpu()
        return {"$tensor": path}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _encode(item, f"{path}.{key}", tensors) for key, item in value.items()}
    raise UnsupportedError(
        f"The model's {path} is a {type(value).__name__}, which cannot be stored in a bundle. "
        f"Move the node that sets it to after AnvilLoad, or {ACCELERATE_INSTEAD}."
    )


def _decode(value: Any, tensors: Tensors) -> Any:
    match value:
        case {"$dtype": name}:
            return named_dtype(name)
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value
