"""Checkpoints with seeded random weights for ComfyUI's real VAEs."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.sd
import safetensors.torch
import torch

from ..runtime.files import written_whole
from .random_weights import Weights, random_weight

VAES = ("sd", "flux", "flux2", "wan", "wan22", "ltx2", "h3", "seedvr2")
_NARROW_SEEDVR2 = (32, 32, 64, 64)
_LDM = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch_mult": [1, 2, 4, 4]}
_LDM_BLOCKS = {"ch": 128, "num_res_blocks": 2, "attn_resolutions": []}


@contextlib.contextmanager
def narrow_seedvr2() -> Iterator[None]:
    """ComfyUI takes this VAE's widths from a constant, and those of the others from the file."""
    module = comfy.ldm.seedvr.vae
    widths, module.BYTEDANCE_BLOCK_OUT_CHANNELS = module.BYTEDANCE_BLOCK_OUT_CHANNELS, _NARROW_SEEDVR2
    try:
        yield
    finally:
        module.BYTEDANCE_BLOCK_OUT_CHANNELS = widths


@contextlib.contextmanager
def narrow_vaes() -> Iterator[None]:
    """For all of the VAEs whose widths ComfyUI does not read from the file."""
    wan, h3 = comfy.ldm.wan.vae2_2, comfy.ldm.minimax.vae
    narrowed: dict[tuple[Any, str], dict[str, Any]] = {
        (wan, "WanVAE"): {"dim": 8, "dec_dim": 16},
        (h3, "MiniMaxH3VideoVAE"): {"ch": 32, "ch_mult": (1, 1, 1, 1, 2, 2)},
        (h3, "ViT3DDecoder"): {"num_layers": 2, "heads": 4},
    }

    def narrow(cls: Any, widths: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return cls(*args, **kwargs | widths)

    with narrow_seedvr2(), contextlib.ExitStack() as stack:
        for (module, name), widths in narrowed.items():
            stack.enter_context(
                mock.patch.object(module, name, functools.partial(narrow, getattr(module, name), widths))
            )
        yield


def random_vae(kind: str, seed: int = 0, full_size: bool = False) -> Weights:
    """`kind` is one of VAES. SeedVR2, Wan 2.2 and H3 are narrow only inside `narrow_vaes`."""
    with torch.device("meta"):
        network = _network(kind, full_size)
    weights = {name: random_weight(name, value.shape, seed) for name, value in network.state_dict().items()}
    for name, weight in weights.items():
        if name.endswith("gamma"):
            weights[name] = 1 + weight / 10
        elif name.endswith(("decoder.head.2.weight", "decoder.conv_out.weight", "decoder.conv_out.conv.weight")):
            weight /= 2  # so that few pixels are clipped, which would hide errors
    return {name: weight.half() for name, weight in weights.items()}


def vae_metadata(kind: str, full_size: bool = False) -> dict[str, str] | None:
    return {"config": json.dumps({"vae": _ltx2(full_size)})} if kind == "ltx2" else None


def save_vae(kind: str, path: Path, seed: int = 0, full_size: bool = False) -> Path:
    with written_whole(path) as partial:
        safetensors.torch.save_file(random_vae(kind, seed, full_size), partial, vae_metadata(kind, full_size))
    return path


def _network(kind: str, full_size: bool) -> torch.nn.Module:
    network: torch.nn.Module
    in_time = {"temperal_downsample": [False, True, True]}
    if kind == "seedvr2":
        network = comfy.ldm.seedvr.vae.VideoAutoencoderKLWrapper()
    elif kind == "wan":
        network = comfy.ldm.wan.vae.WanVAE(96 if full_size else 16, 16, **in_time)
    elif kind == "wan22":
        network = comfy.ldm.wan.vae2_2.WanVAE(z_dim=48, **in_time)
    elif kind == "ltx2":
        network = comfy.ldm.lightricks.vae.causal_video_autoencoder.VideoVAE(config=_ltx2(full_size))
    elif kind == "h3":
        network = comfy.ldm.minimax.vae.MiniMaxH3VideoVAE()
    else:
        config = {**_LDM, **_LDM_BLOCKS, "z_channels": {"sd": 4, "flux": 16, "flux2": 32}[kind]}
        config["batch_norm_latent"] = kind == "flux2"
        decoder = config if full_size else {**config, "ch": 32}
        network = comfy.sd.AutoencoderKL(ddconfig=config, decoder_ddconfig=decoder, embed_dim=config["z_channels"])
        if kind == "flux":
            del network.quant_conv, network.post_quant_conv
    return network


def _ltx2(full_size: bool) -> dict[str, Any]:
    def layers(count: int) -> list[Any]:
        return ["res_x", {"num_layers": count if full_size else 1}]

    halvings = [[f"compress_{axes}_res", {"multiplier": 2}] for axes in ("space", "time", "all", "all")]
    doubling = ["compress_all", {"residual": True, "multiplier": 2}]
    stages = zip((4, 6, 6, 2), halvings, strict=True)
    return {
        "dims": 3,
        "latent_channels": 128,
        "encoder_blocks": [*(each for count, halving in stages for each in (layers(count), halving)), layers(2)],
        "decoder_blocks": [*[layers(5), doubling] * 3, layers(5)],
        **dict.fromkeys(("encoder_base_channels", "decoder_base_channels"), 128 if full_size else 8),
        "norm_layer": "pixel_norm",
        "patch_size": 4,
        "latent_log_var": "uniform",
    }
