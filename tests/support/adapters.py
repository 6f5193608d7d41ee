"""Adapter files of every kind that ComfyUI reads, strong enough to change the picture."""

import comfy.utils
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import (
    attention_and_feed_forward,
    random_lora,
    save,
    weight_shapes,
)
from comfyui_tensorrt_anvil.benchmarks.stand_ins.models import MODELS

from . import model_folder, run_node, unique


def _key(name):
    return "lora_unet_" + name.removesuffix(".weight").replace(".", "_")


def _drawing(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape, scale=1.0: torch.randn(shape, generator=generator) * scale


def kohya(kind, seed=1, full_size=False):
    shapes = weight_shapes(kind, full_size)
    return random_lora(shapes, attention_and_feed_forward(shapes), rank=4, seed=seed, strength=1.0)


def convolutions(kind, seed=1):
    shapes = weight_shapes(kind)
    return random_lora(shapes, [name for name, shape in shapes.items() if len(shape) == 4][-4:], rank=4, seed=seed)


def diffusers(kind, seed=1):
    """For Flux, these are slices of its fused qkv matrices."""
    shapes, draw, config = weight_shapes(kind), _drawing(seed), MODELS[kind].narrow
    if kind == "flux":
        prefix, names = "transformer.", comfy.utils.flux_to_diffusers(config)
    else:
        prefix, names = "lora_unet_", comfy.utils.unet_to_diffusers(config)
    lora = {}
    for name, target in names.items():
        target, offset = (target, None) if isinstance(target, str) else target[:2]
        if ".to_" in name and name.endswith(".weight") and target in shapes:
            rows, columns = offset[2] if offset else shapes[target][0], shapes[target][1]
            stem = name.removesuffix(".weight")
            key = prefix + (stem if kind == "flux" else stem.replace(".", "_"))
            lora[f"{key}.lora_A.weight"] = draw(4, columns, scale=columns**-0.5)
            lora[f"{key}.lora_B.weight"] = draw(rows, 4, scale=0.7)
    return lora


def _per_matrix(kind, seed, make):
    shapes, draw = weight_shapes(kind), _drawing(seed)
    return {
        f"{_key(name)}.{part}": tensor
        for name in attention_and_feed_forward(shapes)
        for part, tensor in make(draw, *shapes[name]).items()
    }


def loha(kind, seed=1):
    def make(draw, rows, columns):
        return {
            "hada_w1_a": draw(rows, 4, scale=0.5),
            "hada_w1_b": draw(4, columns, scale=columns**-0.5),
            "hada_w2_a": draw(rows, 4, scale=0.5),
            "hada_w2_b": draw(4, columns),
        }

    return _per_matrix(kind, seed, make)


def lokr(kind, seed=1):
    def make(draw, rows, columns):
        return {"lokr_w1": draw(4, 4), "lokr_w2": draw(rows // 4, columns // 4, scale=columns**-0.5)}

    return _per_matrix(kind, seed, make)


def dora(kind, seed=1):
    magnitudes = _per_matrix(kind, seed, lambda draw, rows, columns: {"dora_scale": 1 + draw(rows, 1, scale=0.2)})
    return {**kohya(kind, seed), **magnitudes}


def oft(kind, seed=1):
    return _per_matrix(kind, seed, lambda draw, rows, columns: {"oft_blocks": draw(rows // 8, 8, 8, scale=0.2)})


def norm_diffs(kind, seed=1, full_size=False):
    shapes, draw = weight_shapes(kind, full_size), _drawing(seed)
    lora = {}
    for name in [name for name, shape in shapes.items() if len(shape) == 1 and name.endswith(".weight")][-3:]:
        lora[f"{_key(name)}.diff"] = draw(*shapes[name], scale=0.5)
        lora[f"{_key(name)}.diff_b"] = draw(*shapes[name], scale=0.5)
    return lora


def lora_file(weights):
    return save(weights, model_folder("loras") / f"{unique('lora')}.safetensors").name


def with_lora(model, name, strength=1.0):
    return run_node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)
