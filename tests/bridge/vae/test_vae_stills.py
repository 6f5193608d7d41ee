"""The image VAEs on engines, and what sends any VAE's call to PyTorch."""

import copy

import comfy.model_management
import comfy.sd
import comfy.taesd.taesd
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.record import IN_PYTORCH_NS
from comfyui_tensorrt_anvil.bridge.vae import speed
from comfyui_tensorrt_anvil.runtime.bundle.vae import open_vae_file
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, UnsupportedError

from support import TOLERANCE, VISIBLE, run_node, slow, unique
from support.tiny import VAE_FILE, installed, load_decoder, picture_of, tiny_vae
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
    vae_error,
)


@pytest.fixture
def vae():
    return load_vae("wan")


@pytest.mark.parametrize("kind", ["wan", pytest.param("sd", marks=pytest.mark.full_on_gpu), slow("flux")])
@pytest.mark.longest
def test_image_vaes_match_pytorch(kind, backend):
    vae = load_vae(kind)
    fast = accelerate_vae(vae, backend)
    assert_on_engine_and_same(encode, fast, vae, pictures(1 if kind == "wan" else 2, 35, 44))
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 1 if kind == "wan" else 2, 40, 72, batch=2))


@pytest.mark.full_on_gpu
def test_pictures_are_tiled_only_when_asked(vae, backend):
    fast, samples = accelerate_vae(vae, backend), latents(vae, 1, 32, 576)
    whole = assert_on_engine_and_same(decode, fast, vae, samples)
    tiled = assert_on_engine_and_same(decode, fast, vae, samples, tile_size=256, overlap=32)
    assert vae_error(tiled, whole) > 100 * TOLERANCE[torch.float32]
    assert torch.equal(decode(accelerate_vae(vae, backend, tile="256"), samples), tiled)
    name = export_vae(vae, backend, unique("tiled") + "/", target="decoder", tile="256")
    loaded = run_node("AnvilLoadVAE", vae=vae, encoder="pytorch", decoder=name)
    assert vae_error(decode(loaded, samples), tiled) < TOLERANCE[vae.vae_dtype]
    assert_on_engine_and_same(encode, fast, vae, pictures(1, 32, 320), tile_size=256, overlap=64)


@pytest.mark.full_on_gpu
def test_a_size_that_the_whole_networks_engine_lacks_runs_block_by_block(vae, backend, empty_cache):
    fast = accelerate_vae(vae, backend)
    for samples in (latents(vae, 1, 24, 32), latents(vae, 1, 32, 2056)):
        assert vae_error(decode(fast, samples), decode(vae, samples)) < TOLERANCE[vae.vae_dtype]
    assert list(empty_cache.glob("*.timings")) and not list(empty_cache.glob("*.live"))


def test_a_file_is_timed_once_and_only_while_pytorch_fits_beside_it(empty_cache, monkeypatch):
    vae = tiny_vae()
    fast = load_decoder(vae, installed(VAE_FILE))
    picture_of(fast)  # an old file's first use is compared with PyTorch
    for timing in empty_cache.glob("*.timings"):
        timing.unlink()

    def uses_pytorch():
        comfy.model_management.unload_all_models()
        picture_of(fast)
        return vae.patcher in comfy.model_management.loaded_models()

    with monkeypatch.context() as patch:
        patch.setattr(fast.anvil_routes["decoder"].chooser.source.vae, "memory_used_decode", lambda *given: 2**60)
        assert not uses_pytorch() and not fast.anvil_routes["decoder"].report.counts[IN_PYTORCH_NS]
    assert [uses_pytorch(), uses_pytorch()] == [True, False]
    assert fast.anvil_routes["decoder"].report.counts[IN_PYTORCH_NS] > 0


def hook(vae):
    vae.first_stage_model.decoder.conv_in.register_forward_hook(lambda module, inputs, output: -output)


def wrap_around(vae):
    for module in vae.first_stage_model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"


def replace_a_method(vae):
    vae.first_stage_model.decoder.conv_in.forward = lambda x: x.repeat(1, 32, 1, 1)


def patch_a_weight(vae):
    vae.patcher = vae.patcher.clone()
    vae.patcher.add_patches({"decoder.conv_out.bias": (torch.ones(3),)})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (hook, "a forward hook on 'decoder.conv_in'"),
        (wrap_around, "padding_mode = 'circular'"),
        (replace_a_method, "the replaced method 'forward' of 'decoder.conv_in'"),
        (patch_a_weight, "patches on 1 of the VAE's weights"),
    ],
)
@pytest.mark.full_on_gpu
def test_a_change_to_the_vae_is_never_lost(backend, change, named, log):
    vae = load_vae("sd")
    fast, samples = accelerate_vae(vae, backend, target="decoder"), latents(vae, 1, 32, 32)
    before = assert_on_engine_and_same(decode, fast, vae, samples)
    change(fast)
    changed = copy.copy(vae)
    changed.patcher = fast.patcher
    for _ in range(2):
        assert vae_error(decode(fast, samples), decode(changed, samples)) < TOLERANCE[vae.vae_dtype]
    assert vae_error(decode(fast, samples), before) > VISIBLE
    assert named in log.text
    with pytest.raises(UnsupportedError, match=named):
        export_vae(changed, backend, unique("changed"))


@pytest.mark.full_on_gpu
def test_weights_that_another_branch_has_patched_stay_out_of_the_engine(backend):
    vae = load_vae("sd")
    samples, other = latents(vae, 1, 32, 32), copy.copy(vae)
    expected = decode(vae, samples)
    patch_a_weight(other)
    assert vae_error(decode(other, samples), expected) > VISIBLE
    assert vae_error(decode(accelerate_vae(vae, backend), samples), expected) < TOLERANCE[vae.vae_dtype]


@pytest.mark.full_on_gpu
def test_the_engine_keeps_the_dtype_that_comfyui_chose_and_its_rounded_weights(backend):
    weights = {name: weight.float() * 1.001 for name, weight in random_vae("wan").items()}
    vae = comfy.sd.VAE(sd=weights, dtype=torch.bfloat16)
    name = export_vae(vae, backend, unique("bf16") + "/", target="decoder")
    assert open_vae_file(folders.engine_path(name)).manifest.dtype == (
        "float32" if backend == "onnxruntime" else "bfloat16"
    )
    fast, samples = run_node("AnvilLoadVAE", vae=vae, encoder="pytorch", decoder=name), latents(vae, 1, 32, 32)
    assert_on_engine_and_same(decode, fast, vae, samples)
    with pytest.raises(AnvilError, match="given NaN or infinite"):
        decode(fast, samples / 0)


@pytest.mark.parametrize("node", ["AnvilExportVAE", "AnvilLoadVAE"])
def test_any_other_vae_is_refused_by_name(vae, node):
    class Tiled(comfy.sd.VAE):
        pass

    subclassed, overridden = copy.copy(vae), copy.copy(vae)
    subclassed.__class__, overridden.decode = Tiled, vae.decode_tiled
    tiny = comfy.sd.VAE(sd=comfy.taesd.taesd.TAESD().state_dict())
    settings = {"filename_prefix": "other"} if node == "AnvilExportVAE" else {}
    for other, named in ((tiny, "has 4 latent"), (subclassed, "Tiled"), (overridden, "method 'decode'")):
        with pytest.raises(UnsupportedError, match=named):
            run_node(node, vae=other, **settings)


def test_a_weight_that_the_graph_does_not_read_stops_the_export(vae):
    vae.first_stage_model.decoder.register_parameter("gain", torch.nn.Parameter(torch.ones(1)))
    with pytest.raises(UnsupportedError, match=r"such as 'decoder\.gain'"):
        export_vae(vae, "onnxruntime", unique("extra"), target="decoder")


def test_a_failure_in_pytorch_while_timing_costs_only_the_figure(backend, empty_cache, log, monkeypatch):
    def fail(*args):
        raise RuntimeError("cuDNN error")

    vae = load_vae("sd")
    samples = latents(vae, 1, 64, 64)
    expected = decode(vae, samples)
    monkeypatch.setattr(speed, "seconds_of", fail)
    assert vae_error(decode(accelerate_vae(vae, backend), samples), expected) < TOLERANCE[vae.vae_dtype]
    assert "could not be timed against PyTorch. cuDNN error" in log.text and "PyTorch's speed" not in log.text
