"""Files that the first release wrote. Every later release must run them, so they are never made again."""

import hashlib

import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.verify import relative_error
from comfyui_tensorrt_anvil.runtime.summary import summarize

from support import TOLERANCE, assert_differs
from support.tiny import (
    FORMAT_1,
    MODEL_FILE,
    VAE_FILE,
    installed,
    latent_of,
    load_decoder,
    load_model,
    picture_of,
    stored_result,
    tiny_vae,
    with_patch,
)
from support.vaes import vae_calls, vae_error


def test_the_files_are_the_first_releases():
    content = b"".join(path.read_bytes() for path in (MODEL_FILE, VAE_FILE, FORMAT_1 / "results.safetensors"))
    assert hashlib.sha256(content).hexdigest()[:16] == "41ba7918d963ecde"


def test_the_model_samples_the_stored_latent_with_and_without_a_patch(comfyui):
    summary = summarize(MODEL_FILE, torch.device("cpu"), folders.cache())
    assert summary.runs_here and summary.rows.items() >= {"Model": "SD15", "Sizes": "64x64", "LoRA": "yes"}.items()
    fast = load_model(installed(MODEL_FILE))
    assert_differs(stored_result("patched"), stored_result("latent"))
    for model, name in ((fast, "latent"), (with_patch(fast), "patched")):
        assert relative_error(latent_of(model), stored_result(name)) < TOLERANCE[torch.float32]


def test_the_decoder_gives_the_stored_picture(comfyui):
    assert summarize(VAE_FILE, torch.device("cpu"), folders.cache()).rows["VAE"] == "wan"
    fast = load_decoder(tiny_vae(), installed(VAE_FILE))
    assert vae_error(picture_of(fast), stored_result("picture")) < TOLERANCE[torch.float32]
    assert vae_calls(fast, "decoder") == (1, 0)
