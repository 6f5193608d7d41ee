"""Checkpoints with seeded random weights for ComfyUI's real VAEs."""

import contextlib
from collections.abc import Iterator

import comfy.sd
import torch

from .random_weights import Weights, random_weight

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


def random_vae(kind: str, seed: int = 0, full_size: bool = False) -> Weights:
    """`kind` is seedvr2, sd, flux or wan. SeedVR2 is narrow only inside `narrow_seedvr2`."""
    with torch.device("meta"):
        network = _network(kind, full_size)
    weights = {name: random_weight(name, value.shape, seed) for name, value in network.state_dict().items()}
    for name, weight in weights.items():
        if name.endswith("gamma"):
            weights[name] = 1 + weight / 10
    # So that few pixels are clipped, which would hide errors.
    last = "decoder.head.2.weight" if kind == "wan" else "decoder.conv_out.weight"
    return {name: (weight / 2 if name == last else weight).half() for name, weight in weights.items()}


def _network(kind: str, full_size: bool) -> torch.nn.Module:
    network: torch.nn.Module
    if kind == "seedvr2":
        network = comfy.ldm.seedvr.vae.VideoAutoencoderKLWrapper()
    elif kind == "wan":
        network = comfy.ldm.wan.vae.WanVAE(96 if full_size else 16, 16, temperal_downsample=[False, True, True])
    else:
        config = {**_LDM, **_LDM_BLOCKS, "z_channels": {"sd": 4, "flux": 16}[kind]}
        decoder = config if full_size else {**config, "ch": 32}
        network = comfy.sd.AutoencoderKL(ddconfig=config, decoder_ddconfig=decoder, embed_dim=config["z_channels"])
        if kind == "flux":
            del network.quant_conv, network.post_quant_conv
    return network
