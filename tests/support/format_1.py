"""The models behind tests/data/format_1/forms.tar.xz, which has a file for each form of plan."""

import functools
import lzma
import tarfile

import comfy.ldm.seedvr.vae
import comfy.sd
import comfy.supported_models
import safetensors.torch
import torch

from . import run_node
from .tiny import FORMAT_1, SIDE, installed, patcher_of, tiny_model, values, weights_for

ARCHIVE = FORMAT_1 / "forms.tar.xz"
SEEDVR2_WIDTHS = (32, 32, 32, 32)
FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "hidden_size": 32, "num_heads": 2,
    "depth": 2, "depth_single_blocks": 2, "mlp_ratio": 2.0, "context_in_dim": 16, "vec_in_dim": 16,
    "axes_dim": [4, 6, 6], "theta": 10000, "txt_ids_dims": [], "qkv_bias": True, "guidance_embed": False,
    "dtype": torch.float32,
}  # fmt: skip
_PERIOD = 1021  # weights that repeat keep the archive small


@functools.cache
def members_of(path):
    with lzma.open(path) as file, tarfile.open(fileobj=file) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def unpacked(name):
    """The name of a copy in the engine folder."""
    return installed(ARCHIVE.with_name(name), content=members_of(ARCHIVE)[name])


def result(name):
    return safetensors.torch.load(members_of(ARCHIVE)["results.safetensors"])[name]


def repeating(name, *shape):
    count = torch.Size(shape).numel()
    return values(name, _PERIOD).repeat(count // _PERIOD + 1)[:count].reshape(shape)


def tiny_flux():
    return patcher_of(comfy.supported_models.FluxSchnell(FLUX))


def long_unet():
    return tiny_model(transformer_depth_output=[1, 1])


def tiny_seedvr2():
    """Only while ComfyUI's constant has SEEDVR2_WIDTHS."""
    with torch.device("meta"):
        network = comfy.ldm.seedvr.vae.VideoAutoencoderKLWrapper()
    return comfy.sd.VAE(sd=weights_for(network, repeating), dtype=torch.float32)


def with_flux_patch(model):
    patched = model.clone()
    patches = {"single_blocks.1.linear2.weight": (32, 96), "double_blocks.0.img_attn.proj.weight": (32, 32)}
    assert patched.add_patches({f"diffusion_model.{key}": (values(key, *shape),) for key, shape in patches.items()})
    return patched


def flux_latent(model):
    positive, negative = (
        [[values(name, 1, 9, 16), {"pooled_output": values(f"{name} pooled", 1, 16)}]]
        for name in ("positive", "negative")
    )
    return run_node(
        "KSamplerAdvanced", model=model, positive=positive, negative=negative, add_noise="disable", noise_seed=0,
        latent_image={"samples": values("latent", 1, 16, SIDE // 8, SIDE // 8)}, steps=4, start_at_step=2,
        end_at_step=4, return_with_leftover_noise="disable", cfg=2.0, sampler_name="euler", scheduler="simple",
    )["samples"]  # fmt: skip


def decoded_clip(vae):
    return run_node("VAEDecode", vae=vae, samples={"samples": values("latent", 1, 16, 3, 2, 3)})


def encoded_clip(vae):
    return run_node("VAEEncode", vae=vae, pixels=(values("pixels", 9, 16, 24, 3) + 1) / 2)["samples"]
