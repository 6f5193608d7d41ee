"""Narrow random upscalers and interpolators, loaded and run through ComfyUI's own nodes."""

import torch

from comfyui_tensorrt_anvil.benchmarks.image_weights import random_interpolator, random_upscaler
from comfyui_tensorrt_anvil.benchmarks.random_weights import save

from . import model_folder, run_node, unique


def load_upscaler(kind, weights=None, **settings):
    name = f"{unique(kind)}.safetensors"
    save(weights or random_upscaler(kind, **settings), model_folder("upscale_models") / name)
    return run_node("UpscaleModelLoader", model_name=name)


def load_interpolator(kind, **settings):
    name = f"{unique(kind)}.safetensors"
    save(random_interpolator(kind, **settings), model_folder("frame_interpolation") / name)
    return run_node("FrameInterpolationModelLoader", model_name=name)


def upscale(model, image):
    return run_node("ImageUpscaleWithModel", upscale_model=model, image=image)


def interpolate(model, images, multiplier=2):
    return run_node("FrameInterpolate", interp_model=model, images=images, multiplier=multiplier)


def photos(count, height, width, seed=0):
    """Smooth over a few pixels, as real ones are."""
    coarse = torch.rand(count, 3, height // 4, width // 4, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear").movedim(1, -1).contiguous()
