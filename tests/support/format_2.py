"""The models behind tests/data/format_2/forms.tar.xz."""

import comfy.supported_models
import safetensors.torch
import torch

from . import run_node
from .format_1 import FLUX, members_of, repeating
from .raw_bundles import json_tensor
from .tiny import FORMAT_1, UNET, installed, patcher_of, values, weights_for

ARCHIVE = FORMAT_1.with_name("format_2") / "forms.tar.xz"
# Both lie in each file's range. The second has odd latent sides.
SIZES = {"tuned": (64, 64), "other": (72, 88)}


def unpacked(name):
    """The name of a copy in the engine folder."""
    return installed(ARCHIVE.with_name(name), content=members_of(ARCHIVE)[name])


def result(name):
    return safetensors.torch.load(members_of(ARCHIVE)["results.safetensors"])[name]


def unet():
    config = comfy.supported_models.SD15(
        {
            **UNET,
            "channel_mult": [1, 1],
            "num_res_blocks": [1, 1],
            "transformer_depth": [1, 0],
            "transformer_depth_output": [0] * 4,
        }
    )
    return patcher_of(config, lambda network: weights_for(network, repeating))


def flux():
    return patcher_of(comfy.supported_models.FluxSchnell(FLUX), lambda network: weights_for(network, repeating))


@torch.inference_mode()  # as a loader node runs
def int8_flux():
    weights = weights_for(flux().model.diffusion_model, repeating)
    form = json_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16})
    for name in [name for name, weight in weights.items() if "blocks." in name and weight.ndim == 2]:
        rows, columns = weights[name].shape
        weights[name] = (repeating(name, rows, columns) * 128).to(torch.int8)
        weights[f"{name}_scale"] = (repeating(f"{name}_scale", rows, 1) + 3) / 2048
        weights[name.removesuffix("weight") + "comfy_quant"] = form
    config = comfy.supported_models.FluxSchnell(FLUX)
    config.quant_config = {"mixed_ops": True}
    return patcher_of(config, lambda network: weights)


def with_patches(model):
    """A UNet's reach a convolution inside the plan and a matrix beside it."""
    patches = {
        "input_blocks.1.0.in_layers.2.weight": (32, 32, 3, 3),
        "input_blocks.1.1.transformer_blocks.0.attn2.to_v.weight": (32, 16),
        "single_blocks.1.linear2.weight": (32, 96),
        "double_blocks.0.img_attn.proj.weight": (32, 32),
    }
    patched = model.clone()
    found = patched.add_patches({f"diffusion_model.{key}": (values(key, *shape),) for key, shape in patches.items()})
    assert len(found) == 2
    return patched


def latent_of(model, size="tuned"):
    (width, height), channels = SIZES[size], model.get_model_object("latent_format").latent_channels
    positive, negative = (
        [[values(name, 1, 9, 16), {"pooled_output": values(f"{name} pooled", 1, 16)}]]
        for name in ("positive", "negative")
    )
    return run_node(
        "KSamplerAdvanced", model=model, positive=positive, negative=negative, add_noise="disable", noise_seed=0,
        latent_image={"samples": values("latent", 1, channels, height // 8, width // 8)}, steps=4, start_at_step=2,
        end_at_step=4, return_with_leftover_noise="disable", cfg=2.0, sampler_name="euler", scheduler="simple",
    )["samples"]  # fmt: skip
