"""Checkpoints, ControlNets and LoRAs with seeded random weights, for ComfyUI's real networks."""

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import comfy.cldm.cldm
import comfy.supported_models
import safetensors.torch
import torch

from ..export.meta_model import META, PlainOps
from ..runtime.files import written_whole
from .stand_ins.models import MODELS

Weights = dict[str, torch.Tensor]


def weight_shapes(kind: str, full_size: bool = False, **changes: int) -> dict[str, torch.Size]:
    config = _config(kind, full_size, **changes)
    config.custom_operations = PlainOps
    network = config.get_model({}, device=META).diffusion_model
    return {name: weight.shape for name, weight in network.state_dict().items()}


def controlnet_shapes(kind: str, full_size: bool = False) -> dict[str, torch.Size]:
    """For a UNet."""
    config = {name: value for name, value in _config(kind, full_size).unet_config.items() if name != "out_channels"}
    network = comfy.cldm.cldm.ControlNet(**config, hint_channels=3, operations=PlainOps, device=META)
    return {name: weight.shape for name, weight in network.state_dict().items()}


def random_weight(name: str, shape: torch.Size, seed: int, device: torch.device | str = "cpu") -> torch.Tensor:
    """Activations stay near 1, and no bias is zero, so that a lost weight shows."""
    values = torch.randn(shape, generator=_generator(name, seed, device), device=device)
    if name.startswith("motion_encoder."):  # Wan Animate's, which scales its own weights, and blurs with `kernel`
        return values.abs_().div_(values.sum()) if name.endswith("kernel") else values * (0.1 if "bias" in name else 1)
    if len(shape) > 1:
        return values.mul_((shape[1:] if name.endswith("weight") else shape[-1:]).numel() ** -0.5)
    # Krea 2 adds the 1 to a norm's `scale` itself.
    return values * 0.1 + (0 if name.endswith(("bias", ".scale")) else 1)


def random_checkpoint(kind: str, seed: int = 0, full_size: bool = False) -> Weights:
    shapes = weight_shapes(kind, full_size)

    def draw(name: str) -> torch.Tensor:
        return random_weight(name, shapes[name], seed).to(stored_dtype(kind))

    with ThreadPoolExecutor() as pool:
        return {**markers(kind, full_size), **dict(zip(shapes, pool.map(draw, shapes), strict=True))}


def markers(kind: str, full_size: bool) -> Weights:
    """The keys by which ComfyUI knows the model, where its weights do not say."""
    found = dict(MODELS[kind].markers)
    if not (full_size and MODELS[kind].detectable):
        found[f"full_{kind}" if full_size else f"narrow_{kind}"] = 0
    return {name: torch.tensor([value], dtype=stored_dtype(kind)) for name, value in found.items()}


def stored_dtype(kind: str) -> Any:
    return getattr(comfy.supported_models, MODELS[kind].config_class).supported_inference_dtypes[0]


def _config(kind: str, full_size: bool, **changes: int) -> Any:
    model = MODELS[kind]
    config = model.full if full_size else model.narrow
    return getattr(comfy.supported_models, model.config_class)({**config, **changes})


def random_lora(
    shapes: dict[str, torch.Size], names: Iterable[str], rank: int, seed: int, strength: float = 0.5
) -> Weights:
    """With kohya's key spelling. `strength` is the size of ΔW, relative to W."""
    lora = {}
    for name in names:
        rows, *inner = shapes[name]
        generator = _generator(name, seed)
        key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
        down = torch.randn(rank, *inner, generator=generator) * torch.Size(inner).numel() ** -0.5
        up = torch.randn(rows, rank, *[1] * (len(inner) - 1), generator=generator) * strength * rank**-0.5
        lora.update({f"{key}.lora_down.weight": down.half(), f"{key}.lora_up.weight": up.half()})
        lora[f"{key}.alpha"] = torch.tensor(float(rank))
    return lora


def attention_and_feed_forward(shapes: dict[str, torch.Size]) -> list[str]:
    parts = ("attn", "attention", ".ff.", "ffn", "feed_forward", "mlp", "linear1", "linear2")
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and name.endswith("weight") and any(part in name for part in parts)
    ]


def save(weights: Weights, path: Path) -> Path:
    with written_whole(path) as partial:
        safetensors.torch.save_file(weights, partial)
    return path


def _generator(name: str, seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(f"{name} {seed}".encode()))
