"""Narrow random VAEs, loaded and run through ComfyUI's own nodes."""

import gc
import os
from pathlib import Path

import filelock
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.vae_weights import narrow_vaes, save_vae
from comfyui_tensorrt_anvil.export.validate import relative_error

from . import TOLERANCE, model_folder, run_node


@pytest.fixture(autouse=True)
def narrow(comfyui):
    with narrow_vaes():
        yield


def load_vae(kind, seed=0):
    gc.collect()  # earlier tests' VAEs, as ComfyUI does between prompts
    path = model_folder("vae") / f"{kind}-{seed}.safetensors"
    with filelock.FileLock(Path(os.environ["ANVIL_TEST_BASE"]) / f"vae-{path.name}.lock"):
        if not path.exists():
            save_vae(kind, path, seed)
    return run_node("VAELoader", vae_name=path.name)


def accelerate_vae(vae, backend, **settings):
    return run_node("AnvilAccelerateVAE", vae=vae, backend=backend, **settings)


def export_vae(vae, backend, filename_prefix, **settings):
    return run_node("AnvilExportVAE", vae=vae, backend=backend, filename_prefix=filename_prefix, **settings)


def pictures(frames, height, width, seed=0):
    return torch.rand(frames, height, width, 3, generator=torch.Generator().manual_seed(seed))


def latents(vae, count, height, width, batch=1, seed=0):
    """`height` and `width` are in pixels. An image VAE takes `count` as its batch."""
    cells = (side // vae.spacial_compression_decode() for side in (height, width))
    shape = (batch, vae.latent_channels, count, *cells) if vae.latent_dim == 3 else (count, vae.latent_channels, *cells)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def encode(vae, pixels, **tiles):
    return run_node("VAEEncodeTiled" if tiles else "VAEEncode", vae=vae, pixels=pixels, **tiles)["samples"]


def decode(vae, samples, **tiles):
    return run_node("VAEDecodeTiled" if tiles else "VAEDecode", vae=vae, samples={"samples": samples}, **tiles)


def vae_calls(vae, direction):
    """On the engine, and in PyTorch."""
    route = vae.anvil_routes[direction]
    return route.engine_calls, route.pytorch_calls


def vae_error(actual, expected):
    """Pictures are compared around grey, or their mean would hide the error."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype and actual.device == expected.device
    centre = 0.5 if actual.shape[-1] == 3 and expected.min() >= 0 else 0
    return relative_error(actual - centre, expected - centre)


def assert_on_engine_and_same(run, fast, vae, samples, tolerance=None, **tiles):
    direction = "encoder" if run is encode else "decoder"
    engine_calls, pytorch_calls = vae_calls(fast, direction)
    actual = run(fast, samples, **tiles)
    assert vae_calls(fast, direction) == (engine_calls + 1, pytorch_calls)
    assert vae_error(actual, run(vae, samples, **tiles)) < (tolerance or TOLERANCE[vae.vae_dtype])
    return actual
