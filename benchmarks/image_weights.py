"""Checkpoints with seeded random weights for spandrel's upscalers, and for ComfyUI's RIFE and FILM."""

from typing import Any

import torch
from comfy_extras.frame_interpolation_models.film_net import FILMNet
from comfy_extras.frame_interpolation_models.ifnet import IFNet
from spandrel.architectures import DAT, ESRGAN, PLKSR, SPAN, Compact, SwinIR

from .random_weights import Weights, random_weight

_SWIN = {"window_size": 8, "mlp_ratio": 2.0, "upsampler": "nearest+conv"}
_DAT = {"expansion_factor": 2.0}
# Each one's class, its name for the scale, its full size and a narrow one.
_UPSCALERS: dict[str, tuple[Any, str, dict[str, Any], dict[str, Any]]] = {
    "esrgan": (ESRGAN.ESRGAN, "scale", {}, {"num_filters": 16, "num_blocks": 3}),
    "compact": (Compact.Compact, "upscale", {"num_conv": 32}, {"num_feat": 16, "num_conv": 2}),
    "span": (SPAN.SPAN, "upscale", {"num_in_ch": 3, "num_out_ch": 3, "norm": False}, {"feature_channels": 8}),
    "realplksr": (PLKSR.RealPLKSR, "upscaling_factor", {}, {"dim": 16, "n_blocks": 3}),
    "swinir": (
        SwinIR.SwinIR,
        "upscale",
        {**_SWIN, "embed_dim": 180, "depths": [6] * 6, "num_heads": [6] * 6},
        {"embed_dim": 48, "depths": [6], "num_heads": [2], "upsampler": "pixelshuffledirect"},
    ),
    "dat": (
        DAT.DAT,
        "upscale",
        {**_DAT, "split_size": [8, 32], "depth": [6] * 6, "num_heads": [6] * 6},
        {"embed_dim": 64, "split_size": [4, 8], "depth": [6], "num_heads": [2], "upsampler": "pixelshuffledirect"},
    ),
}
UPSCALERS, INTERPOLATORS = tuple(_UPSCALERS), ("rife", "film")


def random_upscaler(kind: str, seed: int = 0, full_size: bool = False, scale: int = 4) -> Weights:
    """Its pictures lie around grey, as clipping would hide errors."""
    cls, scale_name, full, narrow = _UPSCALERS[kind]
    network = cls(**full | ({} if full_size else narrow), **{scale_name: scale})
    weights = _drawn(network, seed)
    last = [name for name, module in network.named_modules() if isinstance(module, torch.nn.Conv2d)][-1]
    weights[f"{last}.bias"] = weights[f"{last}.bias"] / 10 + 0.5 * (kind in ("esrgan", "span"))
    for name, weight in weights.items():
        if kind == "compact" and weight.ndim == 1 and name.endswith("weight"):
            weight -= 0.75  # PReLU's slopes
    with torch.no_grad():
        picture = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        network.eval().load_state_dict(weights | {f"{last}.weight": 0 * weights[f"{last}.weight"]})
        without = network(picture)
        network.load_state_dict(weights)
        weights[f"{last}.weight"] *= 0.1 / (network(picture) - without).square().mean().sqrt()
    return weights


def random_interpolator(kind: str, seed: int = 0, full_size: bool = False) -> Weights:
    """ComfyUI has FILM at one size only. Flows stay within a few pixels, as those of a trained network are smooth."""
    network = FILMNet() if kind == "film" else IFNet() if full_size else IFNet(channels=(16,) * 5)
    weights = _drawn(network, seed)
    for name, weight in weights.items():
        if "lastconv" in name or name.endswith("beta") or "_convs.4." in name:
            weight /= 8
    if kind == "film":
        weights["fuse.output_conv.bias"] += 0.5
    return weights


def _drawn(network: torch.nn.Module, seed: int) -> Weights:
    """Buffers, such as a window's masks and indices, stay as they are."""
    drawn = {name: random_weight(name, weight.shape, seed) for name, weight in network.named_parameters()}
    return {name: weight.contiguous().clone() for name, weight in (network.state_dict() | drawn).items()}
