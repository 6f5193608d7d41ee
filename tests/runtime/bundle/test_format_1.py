"""Files that the first release wrote. Every later release must run them, so they are never made again."""

import hashlib

import comfy.ldm.seedvr.vae
import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.errors import AnvilError

from support import TOLERANCE, assert_differs, run_node
from support import format_1 as forms
from support.raw_bundles import content_of, json_of, json_tensor, parts_of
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
    assert hashlib.sha256(forms.ARCHIVE.read_bytes()).hexdigest()[:16] == "d33e3b08c58178c8"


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


def assert_gives(actual, name):
    assert relative_error(actual, forms.result(name)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("form", ["cut_at_attention", "cut_at_products", "pytorch_pieces"])
def test_a_partitioned_transformer_samples_pytorchs_latent_with_and_without_a_patch(comfyui, form):
    fast = load_model(forms.unpacked(f"{form}.bundle"))
    assert_differs(forms.result("flux_patched"), forms.result("flux"))
    assert_gives(forms.flux_latent(fast), "flux")
    assert_gives(forms.flux_latent(forms.with_flux_patch(fast)), "flux_patched")


def test_a_unet_in_three_subgraphs_samples_pytorchs_latent_with_and_without_a_patch(comfyui):
    fast = load_model(forms.unpacked("even_pieces.bundle"))
    assert_differs(forms.result("unet_patched"), forms.result("unet"))
    assert_gives(latent_of(fast), "unet")
    assert_gives(latent_of(with_patch(fast)), "unet_patched")


def test_fp8_engines_sample_what_they_did_in_the_release(comfyui):
    """Another CPU rounds a few activations the other way, so they need only be nearer to that than to 32 bits."""
    refittable = run_node("AnvilLoad", engine_name=forms.unpacked("fp8.bundle"), model=forms.tiny_flux())
    for fast, name, unrounded in (
        (refittable, "fp8", "flux"),
        (forms.with_flux_patch(refittable), "fp8_patched", "flux_patched"),
        (load_model(forms.unpacked("fp8_fixed.bundle")), "fp8_fixed", "flux"),
    ):
        released = forms.result(name)
        assert relative_error(forms.flux_latent(fast), released) < relative_error(forms.result(unrounded), released)


def test_the_streamed_seedvr2_engines_give_pytorchs_clip_and_latent(comfyui, monkeypatch):
    monkeypatch.setattr(comfy.ldm.seedvr.vae, "BYTEDANCE_BLOCK_OUT_CHANNELS", forms.SEEDVR2_WIDTHS)
    files = {direction: forms.unpacked(f"seedvr2_{direction}.vaebundle") for direction in ("encoder", "decoder")}
    fast = run_node("AnvilLoadVAE", vae=forms.tiny_seedvr2(), **files)
    assert vae_error(forms.decoded_clip(fast), forms.result("decoded")) < TOLERANCE[torch.float32]
    assert vae_error(forms.encoded_clip(fast), forms.result("encoded")) < TOLERANCE[torch.float32]
    assert vae_calls(fast, "encoder") == vae_calls(fast, "decoder") == (1, 0)


def first_matmul(program):
    return next(step for step in program["steps"] if "factors" in step)


DAMAGE = {
    "an unknown operator": ("piece0/listing", lambda listing: listing["nodes"][0].update(operator="system")),
    "no list of outputs": ("piece0/listing", lambda listing: listing.update(outputs=3)),
    "no nodes": ("piece0/listing", lambda listing: listing.update(nodes=[])),
    "no steps": ("program", lambda program: program.update(steps=[])),
    "no inputs": ("program", lambda program: program.update(inputs=[])),
    "an absent subgraph": ("program", lambda program: program["steps"][0].update(piece=99)),
    "too many channels": ("program", lambda program: first_matmul(program).update(channels=[0, 10**6])),
    "too many factors": ("program", lambda program: first_matmul(program).update(factors=9)),
    "an unknown activation": ("program", lambda program: first_matmul(program).update(gelu="fast")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_listing_or_program_gives_a_message(comfyui, damage):
    (name, change), path = DAMAGE[damage], folders.engine_path(forms.unpacked("pytorch_pieces.bundle"))
    manifest, tensors = parts_of(path)
    change(data := json_of(tensors[f"plan/{name}"]))
    content = content_of(manifest, {**tensors, f"plan/{name}": json_tensor(data)})
    with pytest.raises(AnvilError, match=r"(?i)export (the model )?again"):
        forms.flux_latent(load_model(installed(path, content=content)))
