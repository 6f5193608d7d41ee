"""Any VAE behind AnvilAccelerateVAE, with its blocks on engines."""

import copy

import comfy.sd
import comfy.taesd.taesd
import pytest
import torch
from comfy.quant_ops import QuantizedTensor

from comfyui_tensorrt_anvil.arch import adapters
from comfyui_tensorrt_anvil.benchmarks.quantized_weights import quantized
from comfyui_tensorrt_anvil.benchmarks.random_weights import random_weight, save
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge.accelerate import network
from comfyui_tensorrt_anvil.runtime.program.program import Program

from support import TOLERANCE, VISIBLE, model_folder, restart, run_node, slow
from support.vaes import (
    accelerate_vae,
    assert_on_engine_and_same,
    decode,
    encode,
    latents,
    load_vae,
    narrow,  # noqa: F401
    pictures,
    vae_calls,
    vae_error,
)


@pytest.fixture(autouse=True)
def even_where_slower(monkeypatch):
    """Or on a GPU, these narrow blocks would stay in PyTorch."""
    compiler_for = network.compiler_for
    monkeypatch.setattr(
        network, "compiler_for", lambda backend, static, _, *more: compiler_for(backend, static, True, *more)
    )


def assert_all_on_engines(run, fast, vae, samples, tolerance=None, **tiles):
    assert_on_engine_and_same(run, fast, vae, samples, tolerance, **tiles)
    assert fast.anvil_routes["encoder" if run is encode else "decoder"].report.share == 1


@pytest.mark.parametrize("kind", ["wan", slow("wan22")])
def test_wans_clips_of_any_length_have_no_join_and_share_their_engines(kind, backend, empty_cache):
    restart()
    vae = load_vae(kind)
    fast = accelerate_vae(vae, backend)
    assert_all_on_engines(decode, fast, vae, latents(vae, 4, 48, 64))
    built = sorted(empty_cache.glob("*.plan"))
    assert_all_on_engines(decode, fast, vae, latents(vae, 8, 48, 64))
    assert built and sorted(empty_cache.glob("*.plan")) == built
    assert_all_on_engines(encode, fast, vae, pictures(15, 48, 64))


@pytest.mark.parametrize("height", [40, slow(64)])
def test_wans_large_frames_go_in_two_halves_with_no_seam(height, backend, monkeypatch):
    monkeypatch.setattr(adapters, "_LARGE_FRAME", 0)
    vae = load_vae("wan")
    assert_all_on_engines(decode, accelerate_vae(vae, backend), vae, latents(vae, 5, height, 16, batch=2))


@pytest.mark.full
def test_a_clip_in_tiles_and_a_still_of_wan_22(backend):
    vae = load_vae("wan22")
    fast, samples = accelerate_vae(vae, backend), latents(vae, 2, 48, 400)
    assert_all_on_engines(decode, fast, vae, samples[:, :, :1, :, :4])
    tiles = {"tile_size": 256, "overlap": 32, "temporal_size": 4096, "temporal_overlap": 4}
    assert_all_on_engines(decode, fast, vae, samples, **tiles)
    tiled = decode(accelerate_vae(vae, backend, tile="256"), samples)
    assert torch.equal(tiled, decode(fast, samples, **tiles)) and not torch.equal(tiled, decode(fast, samples))


@pytest.mark.parametrize(("kind", "count", "frames"), [slow("flux2", 2, 2), slow("h3", 7, 5), slow("ltx2", 3, 17)])
def test_both_halves_match(kind, count, frames, backend):
    vae = load_vae(kind)
    fast = accelerate_vae(vae, backend)
    assert_all_on_engines(decode, fast, vae, latents(vae, count, 64, 96))
    assert_all_on_engines(encode, fast, vae, pictures(frames, 64, 96))


def test_ltx_carries_its_frames_from_chunk_to_chunk(backend, monkeypatch):
    vae = load_vae("ltx2")
    samples = latents(vae, 3, 64, 96)
    whole = decode(vae, samples)
    monkeypatch.setattr(comfy.ldm.lightricks.vae.causal_video_autoencoder, "get_max_chunk_size", lambda device: 2**17)
    fast = accelerate_vae(vae, backend)
    assert_all_on_engines(decode, fast, vae, samples)
    assert vae_error(decode(fast, samples), whole) < TOLERANCE[vae.vae_dtype]


def test_ltxs_blocks_keep_pytorchs_layout_so_that_their_timings_tell_the_whole_cost(backend, monkeypatch):
    call, passed = adapters.LtxResidualBlock.call, []

    def watched(block, compiled, *args, **kwargs):
        def run(x, *others, **settings):
            result = compiled(x, *others, **settings)
            passed.extend([x, result[0]])
            return result

        return call(block, run, *args, **kwargs)

    monkeypatch.setattr(adapters.LtxResidualBlock, "call", watched)
    vae = load_vae("ltx2")
    assert_all_on_engines(decode, accelerate_vae(vae, backend), vae, latents(vae, 3, 64, 96))
    assert passed and all(each.stride(-1) == 1 for each in passed)


def test_a_quantized_file(backend):
    weights = random_vae("h3")
    blocks = {name: each for name, each in weights.items() if ".transformer_blocks." in name}
    name = save({**weights, **quantized(blocks, "int8_convrot")}, model_folder("vae") / "h3-int8.safetensors").name
    vae = run_node("VAELoader", vae_name=name)
    if not isinstance(vae.first_stage_model.decoder.transformer_blocks[0].ff.w1.weight, QuantizedTensor):
        pytest.skip("needs a newer ComfyUI")
    assert_all_on_engines(decode, accelerate_vae(vae, backend), vae, latents(vae, 2, 64, 96), tolerance=0.02)


def test_any_other_vae_is_tried_and_none_stops_the_workflow(backend, log):
    class Inverted(comfy.sd.VAE):
        def decode(self, samples):
            return 1 - super().decode(samples)

    shapes = comfy.taesd.taesd.TAESD().state_dict()
    tiny = comfy.sd.VAE(sd={name: random_weight(name, each.shape, 0) for name, each in shapes.items()})
    samples = latents(tiny, 1, 24, 32)
    subclassed, overridden = copy.copy(tiny), copy.copy(tiny)
    subclassed.__class__, overridden.decode = Inverted, tiny.decode_tiled
    for vae in (tiny, subclassed):
        assert_all_on_engines(decode, accelerate_vae(vae, backend), vae, samples)
    for vae in (overridden, comfy.sd.VAE(sd={})):
        assert accelerate_vae(vae, backend) is vae and "passes through" in log.text
    pixels = comfy.sd.VAE(sd={"pixel_space_vae": torch.ones(1)})
    fast = accelerate_vae(pixels, backend)
    assert torch.equal(encode(fast, pictures(1, 8, 8)), encode(pixels, pictures(1, 8, 8)))
    assert vae_calls(fast, "encoder") == (0, 1) and "no repeated blocks" in log.text


@pytest.mark.parametrize("kind", ["sd", slow("flux2")])
def test_a_pack_may_copy_the_vae_whole_and_make_the_copy_circular(kind, backend):
    vae = load_vae(kind)
    fast, samples = accelerate_vae(vae, backend), latents(vae, 1, 32, 32)
    copies = copy.deepcopy(fast), copy.deepcopy(vae)
    for module in (module for each in copies for module in each.first_stage_model.modules()):
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    assert_on_engine_and_same(decode, *copies, samples)
    assert vae_error(decode(copies[0], samples), decode(vae, samples)) > VISIBLE


def test_a_result_with_nan_is_made_again_in_pytorch(backend, monkeypatch, log):
    vae = load_vae("h3")
    fast, samples = accelerate_vae(vae, backend), latents(vae, 2, 64, 96)
    assert_all_on_engines(decode, fast, vae, samples)
    run = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: run(*given) * torch.nan)
    assert torch.equal(decode(fast, samples), decode(vae, samples))
    assert vae_calls(fast, "decoder") == (1, 1) and "NaN" in log.text
