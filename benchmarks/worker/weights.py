"""Random models that are ready in seconds at any size: drawn and quantized on the GPU, with a few blocks repeated."""

import re
from typing import Any

import comfy.controlnet
import comfy.model_management as memory
import comfy.sd
import comfy.supported_models
import torch

from ...runtime.errors import AnvilError
from ..quantized_weights import quantized
from ..random_weights import Weights, controlnet_shapes, markers, random_weight, stored_dtype, weight_shapes
from ..stand_ins.models import MODELS
from ..subjects import FP8, INT8, Subject

_FORMS = {FP8: "fp8_scaled", INT8: "int8_convrot"}
_DIFFERENT_BLOCKS = 2


def random_model(subject: Subject) -> Any:
    kind, full_size = subject.kind, not subject.narrow
    if not hasattr(comfy.supported_models, MODELS[kind].config_class):
        raise AnvilError(f"This ComfyUI has no {subject.title}. Update it, or name the other models with --models.")
    weights = _drawn(kind, weight_shapes(kind, full_size, **subject.depth), _FORMS.get(subject.formats[0]))
    return comfy.sd.load_diffusion_model_state_dict({**markers(kind, full_size), **weights})


def random_controlnet(subject: Subject) -> Any:
    shapes = controlnet_shapes(subject.kind, not subject.narrow)
    return comfy.controlnet.load_controlnet_state_dict(_drawn(subject.kind, shapes, seed=3))


def _drawn(kind: str, shapes: dict[str, torch.Size], form: str | None = None, seed: int = 0) -> Weights:
    """Repeated blocks share their RAM, and each gets VRAM of its own."""
    device, weights, drawn = memory.get_torch_device(), {}, {}
    for name, shape in shapes.items():
        source = re.sub(r"(?<=s\.)\d+(?=\.)", lambda index: str(int(index[0]) % _DIFFERENT_BLOCKS), name)
        if (source, shape) not in drawn:
            parts = {source: random_weight(source, shape, seed, device).to(stored_dtype(kind))}
            drawn[source, shape] = {key: e.cpu() for key, e in (quantized(parts, form) if form else parts).items()}
        layer, source_layer = name.rpartition(".")[0], source.rpartition(".")[0]
        weights.update({key.replace(source_layer, layer, 1): each for key, each in drawn[source, shape].items()})
    memory.soft_empty_cache()
    return weights
