"""Files as format 2 was first written. Every later release must run them, so they are never made again."""

import hashlib

import pytest
import torch

from comfyui_tensorrt_anvil.export.validate import relative_error

from support import TOLERANCE, assert_differs, run_node
from support import format_2 as forms
from support.graphs import PARTITIONS, holes_of
from support.tiny import load_model


def test_the_files_are_the_first_ones():
    assert hashlib.sha256(forms.ARCHIVE.read_bytes()).hexdigest()[:16] == "7166d470fcdd0941"


@pytest.mark.parametrize(("name", "partition"), [("unet", "inside"), ("flux", "matmuls")])
def test_a_model_samples_pytorchs_latent_at_two_sizes_and_with_patches(comfyui, name, partition):
    fast = run_node("AnvilLoad", engine_name=forms.unpacked(f"{name}.bundle"), model=getattr(forms, name)())
    assert holes_of(fast) == PARTITIONS[partition]
    assert_differs(forms.result(f"{name}/patched"), forms.result(f"{name}/tuned"))
    latents = {size: forms.latent_of(fast, size) for size in forms.SIZES}
    for case, latent in {**latents, "patched": forms.latent_of(forms.with_patches(fast))}.items():
        assert relative_error(latent, forms.result(f"{name}/{case}")) < TOLERANCE[torch.float32]


def test_an_int8_model_is_as_near_to_the_unrounded_latent_as_comfyui_was(comfyui):
    fast = load_model(forms.unpacked("int8_flux.bundle"))
    assert_differs(forms.result("int8_flux/patched"), forms.result("int8_flux/tuned"))
    latents = {size: forms.latent_of(fast, size) for size in forms.SIZES}
    for case, latent in {**latents, "patched": forms.latent_of(forms.with_patches(fast))}.items():
        comfyuis, unrounded = forms.result(f"int8_flux/{case}"), forms.result(f"int8_flux/{case}/unrounded")
        assert relative_error(latent, unrounded) < 1.25 * relative_error(comfyuis, unrounded)
