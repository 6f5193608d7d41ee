"""Narrow models as people run them: in quantized files, and of networks that arch/ does not declare."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import comfy.supported_models
import filelock
import nodes
import pytest
import torch
from comfy.nested_tensor import NestedTensor

from comfyui_tensorrt_anvil.benchmarks.quantized_weights import block_linears, quantized
from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.benchmarks.stand_ins.models import MODELS

from . import assert_matches, load, model_folder, prompt, reasons, run_node, sample, share, unique


def quantized_checkpoint(kind, form, seed=0):
    path = model_folder("diffusion_models") / f"{kind}-{seed}-{form}.safetensors"
    with filelock.FileLock(Path(os.environ["ANVIL_TEST_BASE"]) / f"{path.name}.lock"):
        return path if path.exists() else save(quantized(random_checkpoint(kind, seed), form), path)


def load_quantized(kind, form, seed=0):
    # Left to itself, ComfyUI widens a plain fp8 file on a device that has room and no fp8 arithmetic.
    weight_dtype = "fp8_e4m3fn" if form == "fp8" else "default"
    return run_node("UNETLoader", unet_name=quantized_checkpoint(kind, form, seed).name, weight_dtype=weight_dtype)


def write_gguf(kind, path, qtype="Q8_0", seed=0):
    """For ComfyUI-GGUF's loader. The gguf package can write Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, but no K-quants."""
    import gguf

    weights, form = random_checkpoint(kind, seed), gguf.GGMLQuantizationType[qtype]
    matrices = {f"{layer}.weight" for layer in block_linears(weights)}
    # The loader only checks that it knows the architecture's name. ComfyUI detects the network from its keys.
    writer = gguf.GGUFWriter(path, "wan" if kind.startswith("wan") else "flux")
    for name, weight in weights.items():
        values = weight.float().numpy()
        if name in matrices and weight.shape[1] % gguf.GGML_QUANT_SIZES[form][0] == 0:
            writer.add_tensor(name, gguf.quants.quantize(values, form), raw_dtype=form)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load_gguf(kind, qtype, seed=0):
    """With the real ComfyUI-GGUF, from the folder of packs that ANVIL_TEST_PACKS names."""
    if "UnetLoaderGGUF" not in nodes.NODE_CLASS_MAPPINGS:
        packs = os.environ.get("ANVIL_TEST_PACKS")
        if not (packs and (pack := Path(packs) / "ComfyUI-GGUF").is_dir()):
            pytest.skip("needs ANVIL_TEST_PACKS to name a folder that has ComfyUI-GGUF")
        assert asyncio.run(nodes.load_custom_node(str(pack)))
    path = model_folder("diffusion_models") / f"{unique(kind)}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    return run_node("UnetLoaderGGUF", unet_name=write_gguf(kind, path, qtype, seed).name)


def flat(samples):
    """One row for each picture or clip, with its sound after it."""
    parts = samples.unbind() if samples.is_nested else [samples]
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def on_engines(fast, model, least_share=1, **settings):
    """The sample, which engines made and which matches PyTorch's."""
    actual = flat(sample(fast, **settings))
    assert share(fast) >= least_share, reasons(fast)
    assert_matches(actual, flat(sample(model, **settings)), model)
    return actual


def small(model, tokens=20, **values):
    """`sample`'s arguments for a quick picture."""
    exact = {"guidance": 4.0}  # bf16 would round 1000 times Flux's usual 3.5, and that would hide every other error
    prompts = {"positive": prompt(model, 1, tokens, **exact, **values), "negative": prompt(model, 2, tokens, **exact)}
    return {"width": 80, "height": 64, "steps": 2, **prompts}


def traces_and_builds(log):
    """Since it was last asked."""
    counts = log.text.count("Tracing "), log.text.count("Building engines")
    log.clear()
    return counts


def after_step(step, model, action):
    """The model, for one sampler, with `action` done after that step. The first is 1."""
    model, steps = model.clone(), []

    def after_cfg(args):
        steps.append(args["sigma"])
        if len(steps) == step:
            action()
        return args["denoised"]

    model.set_model_sampler_post_cfg_function(after_cfg)
    return model


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class Request:
    model: object
    tokens: tuple  # of the positive prompt, and of the negative
    width: int
    height: int
    frames: int
    batch: int
    strength: float

    def latent(self, channels, cell, frames_a_cell=None):
        time = [(self.frames - 1) // frames_a_cell + 1] if frames_a_cell else []
        return torch.zeros(self.batch, channels, *time, self.height // cell, self.width // cell)

    def inputs(self, samples, noise_mask=None, **values):
        latent = {"samples": samples} if noise_mask is None else {"samples": samples, "noise_mask": noise_mask}
        positive, negative = (prompt(self.model, seed, self.tokens[seed - 1], **values) for seed in (1, 2))
        return {"latent": latent, "positive": positive, "negative": negative}


def extras_of(inputs):
    """Each prompt's length, and its values to change in place."""
    return [(context.shape[1], extras) for context, extras in inputs["positive"] + inputs["negative"]]


def still(request):
    return request.inputs(request.latent(16, 8))


def krea2(request, **values):
    return request.inputs(request.latent(16, 8, 4), **values)


def krea2_edit(request):
    references = [noise(3, 1, 16, 1, 8, 6) * 4]
    return krea2(request, reference_latents=references, reference_latents_method="index_timestep_zero")


def hunyuan_video15(request):
    """As from HunyuanVideo15ImageToVideo, with quoted text in the prompt."""
    latent = request.latent(32, 16, 4)
    image, mask = torch.zeros_like(latent[:1]), torch.ones_like(latent[:1, :1])
    image[:, :, 0], mask[:, :, 0] = noise(3, *image[:, :, 0].shape), 0
    vision = noise(4, 1, 9, request.model.model.model_config.unet_config["vision_in_dim"])
    return request.inputs(
        latent,
        concat_latent_image=image,
        concat_mask=mask,
        clip_vision_output=SimpleNamespace(last_hidden_state=vision),
        conditioning_byt5small=noise(5, 1, 6, 1472),
    )


def with_padding_masked(inputs):
    for tokens, extras in extras_of(inputs):
        extras["attention_mask"] = (torch.arange(tokens) <= tokens * 2 // 3).long()[None]
    return inputs


def hunyuan_video15_masked(request):
    """ComfyUI takes this mask only in a batch of one, so the negative has none, and is run apart."""
    inputs = with_padding_masked(request.inputs(request.latent(32, 16, 4)))
    del inputs["negative"][0][1]["attention_mask"]
    return inputs


def wan_vace(request):
    latent = request.latent(16, 8, 4)
    frames, mask = noise(3, 1, 32, *latent.shape[2:]) * 2, (noise(4, 1, 64, *latent.shape[2:]) > 0).float()
    return request.inputs(latent, vace_frames=[frames], vace_mask=[mask], vace_strength=[request.strength])


def wan_animate_pose(request):
    """As from WanAnimateToVideo, which puts the reference picture before the clip."""
    clip = request.latent(16, 8, 4)
    latent = torch.cat([clip[:, :, :1], clip], dim=2)
    return request.inputs(
        latent,
        concat_latent_image=noise(3, 1, *latent.shape[1:]),
        concat_mask=torch.ones(1, 4, *latent.shape[2:]).index_fill(2, torch.tensor(0), 0),
        clip_vision_output=SimpleNamespace(penultimate_hidden_states=noise(4, 1, 257, 1280)),
        pose_video_latent=noise(5, 1, *clip.shape[1:]) * 2,
    )


def wan_animate(request):
    """The face is one frame long, as its encoder cannot be narrowed and takes only 512 pixels."""
    inputs, face = wan_animate_pose(request), noise(6, 1, 3, 1, 512, 512).clamp(-1, 1)
    inputs["positive"][0][1]["face_video_pixels"] = face
    inputs["negative"][0][1]["face_video_pixels"] = torch.full_like(face, -1)
    return inputs


def h3(request, **values):
    from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV

    (latent,) = EmptyMiniMaxH3LatentAV.execute(request.width, request.height, request.frames).result
    parts = [part.repeat_interleave(request.batch, 0) for part in latent["samples"].unbind()]
    inputs = request.inputs(NestedTensor(parts), **values)
    for tokens, extras in extras_of(inputs):
        extras["minimax_token_tags"] = torch.ones(tokens, dtype=torch.long)
    return inputs


def h3_first_frame(request):
    """As from MiniMaxH3ImageToVideo. The text encoder sees the picture too, and tags those tokens as video."""
    keyframe = {"resolved_frame_index": 0, "latent": noise(3, 1, 24, 1, request.height // 16, request.width // 16)}
    inputs = h3(request, minimax_keyframes=[keyframe])
    for tokens, extras in extras_of(inputs):
        extras["minimax_token_tags"][tokens // 4 : tokens // 2] = 0
    return inputs


def ltx_first_frame(request):
    """As from LTXVImgToVideo. The mask gives each token a timestep of its own."""
    video = request.latent(128, 32, 8)
    mask = torch.ones(request.batch, 1, video.shape[2], 1, 1)
    video[:, :, 0], mask[:, :, 0] = noise(3, 128, *video.shape[3:]), 1 - request.strength
    return video, mask


def ltxv(request):
    return with_padding_masked(request.inputs(*ltx_first_frame(request), frame_rate=25.0))


def ltxv_guided(request):
    """LTXVAddGuide's steps after its VAE. Below full strength, self-attention gets a mask."""
    from comfy_extras.nodes_lt import LTXVAddGuide, _append_guide_attention_entry

    video = request.latent(128, 32, 8)
    inputs = with_padding_masked(request.inputs(video, frame_rate=25.0))
    guide = noise(3, request.batch, 128, 1, *video.shape[3:])
    mask = torch.ones(request.batch, 1, video.shape[2], 1, 1)
    *prompts, video, mask = LTXVAddGuide.append_keyframe(
        inputs["positive"], inputs["negative"], 0, video, mask, guide, request.strength, (8, 32, 32)
    )
    positive, negative = _append_guide_attention_entry(
        *prompts, guide[0, 0].numel(), list(guide.shape[2:]), strength=request.strength
    )
    return {"latent": {"samples": video, "noise_mask": mask}, "positive": positive, "negative": negative}


def ltx2_sound(request):
    return torch.zeros(request.batch, 8, request.frames, 16)  # 25 cells a second


def ltx2(request):
    return request.inputs(NestedTensor([request.latent(128, 32, 8), ltx2_sound(request)]), frame_rate=25.0)


def ltx2_first_frame(request):
    (video, mask), sound = ltx_first_frame(request), ltx2_sound(request)
    return request.inputs(NestedTensor([video, sound]), NestedTensor([mask, torch.ones_like(sound)]), frame_rate=25.0)


def seedvr2(request):
    """As from SeedVR2Conditioning, but with prompts of any length in place of the two in the checkpoint."""
    latent = request.latent(16, 8, 4)
    return request.inputs(latent, condition=torch.cat([noise(3, *latent.shape), torch.ones_like(latent[:, :1])], dim=1))


@dataclass(frozen=True)
class Network:
    title: str
    kind: str
    build: Callable
    size: tuple = (96, 64)
    frames: int = 1
    tokens: int | tuple = 24
    takes_strength: bool = False
    takes_batches: bool = True

    def available(self):
        return hasattr(comfy.supported_models, MODELS[self.kind].config_class)

    def load(self, seed=0):
        return load(self.kind, seed)

    def inputs(self, model, tokens=None, size=None, frames=None, batch=1, strength=1.0):
        """For `sample`. `size` and `frames` count pixels. `tokens` may be a pair, for the two prompts."""
        tokens = tokens or self.tokens
        pair = (tokens, tokens) if isinstance(tokens, int) else tokens
        return self.build(Request(model, pair, *(size or self.size), frames or self.frames, batch, strength))


LTX_CLIP = {"size": (160, 128), "frames": 17}
LTX2_CLIP = {**LTX_CLIP, "tokens": 96}  # It pads a prompt to 1024 tokens, among which a short one is lost.
NETWORKS = {
    "h3": Network("MiniMax H3", "h3", h3, (128, 96), 5, takes_batches=False),
    "h3_i2v": Network("MiniMax H3 image-to-video", "h3", h3_first_frame, (128, 96), 5, takes_batches=False),
    "ltx2": Network("LTX-2", "ltx2", ltx2, **LTX2_CLIP),
    "ltx2_i2v": Network("LTX-2 image-to-video", "ltx2", ltx2_first_frame, **LTX2_CLIP, takes_strength=True),
    "ltxv": Network("LTXV", "ltxv", ltxv, **LTX_CLIP, takes_strength=True),
    "ltxv_guided": Network("LTXV with a guide", "ltxv", ltxv_guided, **LTX_CLIP, takes_strength=True),
    "krea2": Network("Krea 2", "krea2", krea2),
    "krea2_edit": Network("Krea 2 with a reference", "krea2", krea2_edit),
    "chroma": Network("Chroma", "chroma", still),
    "hunyuan_video15": Network("HunyuanVideo 1.5", "hunyuan_video15", hunyuan_video15, frames=9),
    "hunyuan_video15_masked": Network(
        "HunyuanVideo 1.5 with a padded prompt",
        "hunyuan_video15",
        hunyuan_video15_masked,
        frames=9,
        takes_batches=False,
    ),
    "hidream": Network("HiDream", "hidream", still),
    "wan_vace": Network("Wan VACE", "wan_vace", wan_vace, frames=9, takes_strength=True),
    "wan_animate": Network("Wan Animate", "wan_animate", wan_animate, frames=5),
    "wan_animate_pose": Network("Wan Animate without a face", "wan_animate", wan_animate_pose, frames=5),
    "seedvr2": Network("SeedVR2", "seedvr2", seedvr2, frames=5, tokens=(58, 64)),
}
