"""Each test does what a VAE node's message says, as a user would, and must get PyTorch's picture from an engine."""

import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.runtime.vae.runner import VaeRunner

from support import TOLERANCE, message_of, run_node, slow, unique
from support.vaes import (
    accelerate_vae,
    assert_on_engine_and_same,
    decode,
    encode,
    export_vae,
    latents,
    load_vae,
    narrow,  # noqa: F401
    pictures,
    vae_calls,
    vae_error,
)

BACKEND = "onnxruntime"
TILED = "use the tiled VAE nodes with"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """So that `auto` sees this test's files alone."""
    monkeypatch.setattr(folders, "export_folder", lambda: tmp_path / "tensorrt")


def exported(vae, target="decoder", prefix="a", **settings):
    return export_vae(vae, BACKEND, prefix, target=target, **settings)


def loaded(vae, **files):
    return run_node("AnvilLoadVAE", vae=vae, **files)


def assert_decodes(fast, vae):
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 1, 32, 32))


@pytest.mark.full
def test_a_vae_that_has_no_engine_files():
    message = message_of(exported, vae := load_vae("flux2"))
    assert "put Accelerate VAE in this node's place" in message and "Autoencod" not in message
    assert_on_engine_and_same(decode, accelerate_vae(vae, BACKEND), vae, latents(vae, 1, 64, 64))


@pytest.mark.full
@pytest.mark.parametrize(("kind", "advice"), [("wan", "Set it to 0."), ("seedvr2", "or to 0 for engines")])
def test_frames_that_no_engine_takes(kind, advice):
    vae = load_vae(kind)
    assert advice in message_of(exported, vae, frames=6)
    assert_decodes(loaded(vae, decoder=exported(vae, frames=0)), vae)


def test_no_file_or_the_wrong_one(log):
    vae, other = load_vae("wan"), load_vae("wan", seed=1)
    decode(fast := loaded(vae), latents(vae, 1, 32, 32))
    assert "Make one with Export VAE Engines" in log.text
    name = exported(vae)
    assert_decodes(fast, vae)
    assert "Load it with Load VAE Engines" in message_of(run_node, "AnvilLoad", engine_name=name)
    assert "Connect its own VAE, or export this one" in message_of(loaded, other, decoder=name)
    assert_decodes(loaded(vae, decoder=name), vae)
    assert_decodes(loaded(other, decoder=exported(other)), other)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "half", "width", "tiles", "side"),
    [("wan", "decoder", 2056, {}, 1024), ("sd", "encoder", 264, {"tile_size": 256, "overlap": 0}, 256)],
    ids=["too wide", "a narrow last tile"],
)
def test_a_picture_or_tile_that_a_file_does_not_take(kind, half, width, tiles, side, log):
    vae = load_vae(kind)
    run, samples = (decode, latents(vae, 1, 32, width)) if half == "decoder" else (encode, pictures(1, 32, width))
    run(fast := loaded(vae, **{half: exported(vae, half)}), samples, **tiles)
    assert f"{TILED} a tile_size of 256 to 1024 and an overlap of 64." in log.text
    assert_on_engine_and_same(run, fast, vae, samples, tile_size=side, overlap=64)


@pytest.mark.full
def test_a_picture_that_is_too_small_for_a_file(log):
    samples = latents(vae := load_vae("wan"), 1, 24, 32)
    decode(loaded(vae, decoder=exported(vae)), samples)
    assert "Accelerate VAE takes any size" in log.text
    assert_on_engine_and_same(decode, accelerate_vae(vae, BACKEND), vae, samples)


@pytest.mark.parametrize("kind", ["wan", slow("seedvr2")])
def test_a_picture_at_which_vram_runs_out(kind, monkeypatch, log):
    def with_room_for_a_tile(runner, frames, *others):
        if frames.shape[-1] > 16:
            raise torch.OutOfMemoryError
        return run(runner, frames, *others)

    vae, run = load_vae(kind), VaeRunner.__call__
    fast, samples = loaded(vae, decoder=exported(vae)), latents(vae, 1, 32, 160)
    monkeypatch.setattr(VaeRunner, "__call__", with_room_for_a_tile)
    decode(fast, samples)
    assert f"{TILED} a smaller tile_size" in log.text and vae_calls(fast, "decoder") == (0, 1)
    assert_on_engine_and_same(decode, fast, vae, samples, tile_size=128, overlap=32)


@pytest.mark.full
def test_a_clip_that_no_engine_takes_whole(log):
    samples = latents(vae := load_vae("seedvr2"), 1, 16, 1800)
    decode(accelerate_vae(vae, BACKEND), samples)
    assert "Set tile for an engine in tiles" in log.text
    actual = decode(fast := accelerate_vae(vae, BACKEND, tile="256"), samples)
    assert "in tiles of 256 that overlap by 64" in log.text and "tiled VAE nodes with these settings agree" in log.text
    expected = decode(vae, samples, tile_size=256, overlap=64)
    assert vae_calls(fast, "decoder") == (1, 0) and vae_error(actual, expected) < TOLERANCE[vae.vae_dtype]


@pytest.mark.full
def test_a_one_pass_plan_whose_name_is_taken_or_that_does_not_suit_the_picture(log):
    vae, one_pass = load_vae("seedvr2"), {"target": "encoder", "tile": "256", "frames": 1}
    exported(load_vae("seedvr2", seed=1), **one_pass)
    assert "put another folder in filename_prefix" in message_of(exported, vae, **one_pass)
    fast = loaded(vae, encoder=exported(vae, prefix=unique("mine") + "/a", **one_pass))
    assert_on_engine_and_same(encode, fast, vae, pictures(1, 256, 256), tolerance=2e-3)  # it takes and gives fp16
    for samples in (pictures(1, 32, 32), pictures(5, 256, 256)):
        log.clear()
        encode(fast, samples)
        assert "Export with frames at 0" in log.text
        assert_on_engine_and_same(encode, loaded(vae, encoder=exported(vae, **one_pass | {"frames": 0})), vae, samples)
