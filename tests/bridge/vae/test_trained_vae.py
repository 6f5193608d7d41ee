"""A trained VAE on a real picture. Random weights cannot show that activations of real sizes come through."""

import shutil
from pathlib import Path

import comfy.sd
import huggingface_hub
import nodes
import pytest
import safetensors.torch
import torch
from PIL import Image

from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.server import running_server

from support.vaes import accelerate_vae, decode, encode, vae_calls

SIDES = (256, 192)


@pytest.fixture(scope="module")
def weights():
    return Path(huggingface_hub.hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors"))


@pytest.fixture
def picture(comfyui):
    """ComfyUI's own example."""
    return Image.open(Path(nodes.__file__).parent / "input" / "example.png").convert("RGB").resize(SIDES)


def levels(image):
    return torch.tensor(list(image.convert("RGB").tobytes()), dtype=torch.float32).view(image.height, image.width, 3)


def mean_difference(first, second):
    return float((first - second).abs().mean())


@pytest.mark.parametrize("flags", [("--cpu",), pytest.param((), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.longest
def test_a_picture_comes_back_as_it_does_from_pytorch(weights, picture, tmp_path, flags):
    for folder in ("models/vae", "input"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copyfile(weights, tmp_path / "models" / "vae" / "trained.safetensors")
    picture.save(tmp_path / "input" / "picture.png")

    def round_trip(vae):
        outcome = server.run(
            {
                "loader": node("VAELoader", vae_name="trained.safetensors"),
                "fast": node("AnvilAccelerateVAE", vae=("loader", 0)),
                "pixels": node("LoadImage", image="picture.png"),
                "encoded": node("VAEEncode", pixels=("pixels", 0), vae=(vae, 0)),
                "decoded": node("VAEDecode", samples=("encoded", 0), vae=(vae, 0)),
                "save": node("SaveImage", images=("decoded", 0), filename_prefix=vae),
            }
        )
        return levels(Image.open(tmp_path / "output" / outcome.outputs["save"]["images"][0]["filename"])), outcome

    with running_server(tmp_path, flags) as server:
        (expected, _), (actual, outcome) = map(round_trip, ("loader", "fast"))
    said = " ".join(outcome.texts["fast"])
    assert "On the engine: encoder" in said and "On the engine: decoder" in said and "in PyTorch" not in said
    print("Levels of 255:", mean_difference(actual, expected), mean_difference(actual, levels(picture)))
    assert mean_difference(actual, expected) < (0.01 if flags else 1)
    assert mean_difference(actual, levels(picture)) < 5 < mean_difference(levels(picture), levels(picture).mean()) / 5


@pytest.mark.full
def test_attention_in_fp16_as_on_an_rtx_20_card_keeps_the_picture(weights, picture, backend, empty_cache, monkeypatch):
    vae = comfy.sd.VAE(sd=safetensors.torch.load_file(weights), dtype=torch.float32)
    fast, pixels = accelerate_vae(vae, backend), levels(picture)[None] / 255
    for route in fast.anvil_routes.values():
        monkeypatch.setattr(route.chooser._backend, "multiplies_in_fp32", False)
    actual, expected = (decode(each, encode(each, pixels)) * 255 for each in (fast, vae))
    assert (
        vae_calls(fast, "encoder") == vae_calls(fast, "decoder") == (1, 0) and mean_difference(actual, expected) < 0.25
    )
