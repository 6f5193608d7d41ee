"""The model and the VAE behind tests/data/format_1. Their weights come from a hash, so they are the same everywhere."""

import hashlib
from pathlib import Path

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import safetensors.torch
import torch

from comfyui_tensorrt_anvil.bridge import folders

from . import run_node, unique

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"
MODEL_FILE, VAE_FILE = FORMAT_1 / "unet.bundle", FORMAT_1 / "decoder.vaebundle"
SIDE = 64
UNET = {
    "use_checkpoint": False, "image_size": 32, "use_spatial_transformer": True, "legacy": False, "in_channels": 4,
    "out_channels": 4, "model_channels": 32, "adm_in_channels": None, "use_temporal_attention": False,
    "use_temporal_resblock": False, "channel_mult": [1], "num_res_blocks": [1], "transformer_depth": [1],
    "transformer_depth_output": [0, 0], "transformer_depth_middle": -2, "use_linear_in_transformer": False,
    "context_dim": 16, "dtype": torch.float32,
}  # fmt: skip


def values(name, *shape):
    """From -1 to 1, in steps that every dtype holds exactly."""
    data = hashlib.shake_128(name.encode()).digest(torch.Size(shape).numel())
    return torch.frombuffer(bytearray(data), dtype=torch.int8).reshape(shape) / 128


def weights_for(network, draw=values):
    def weight(name, shape):
        if name.endswith(("bias", "gamma")) or len(shape) == 1:
            return draw(name, *shape) / 8 + (not name.endswith("bias"))
        return draw(name, *shape) * 2.0 ** (1 - shape[1:].numel().bit_length() // 2)

    return {name: weight(name, each.shape) for name, each in network.state_dict().items()}


def tiny_model(**changes):
    return patcher_of(comfy.supported_models.SD15({**UNET, **changes}))


def patcher_of(config, weights=weights_for):
    model = config.get_model({})
    model.diffusion_model.load_state_dict(weights(model.diffusion_model))
    return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))


def tiny_vae():
    with torch.device("meta"):
        network = comfy.ldm.wan.vae.WanVAE(4, 16, temperal_downsample=[False, True, True])
    return comfy.sd.VAE(sd=weights_for(network), dtype=torch.float32)


def with_patch(model):
    patched, name = model.clone(), "diffusion_model.input_blocks.1.1.transformer_blocks.0.attn2.to_v.weight"
    assert patched.add_patches({name: (values("patch", 32, 16),)})
    return patched


def latent_of(model):
    """The latent is not empty, and the noise has no part in it, so no random generator matters."""
    positive, negative = ([[values(name, 1, 5, 16), {}]] for name in ("positive", "negative"))
    return run_node(
        "KSamplerAdvanced", model=model, positive=positive, negative=negative, add_noise="disable", noise_seed=0,
        latent_image={"samples": values("latent", 1, 4, SIDE // 8, SIDE // 8) * 8}, steps=4, start_at_step=2,
        end_at_step=4, return_with_leftover_noise="disable", cfg=2.0, sampler_name="euler", scheduler="simple",
    )["samples"]  # fmt: skip


def picture_of(vae):
    return run_node("VAEDecode", vae=vae, samples={"samples": values("latent", 1, 16, 1, 4, 4)})


def stored_result(name):
    """PyTorch's, from when the files were made."""
    return safetensors.torch.load_file(FORMAT_1 / "results.safetensors")[name]


def installed(file, name=None, content=None):
    """The name of a copy in the engine folder, which holds `content` instead if that is given."""
    path = folders.export_folder() / (name or f"{unique('tiny')}/{file.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file.read_bytes() if content is None else content)
    return folders.engine_name(path)


def load_model(name):
    return run_node("AnvilLoad", engine_name=name)


def load_decoder(vae, name):
    return run_node("AnvilLoadVAE", vae=vae, encoder="pytorch", decoder=name)
