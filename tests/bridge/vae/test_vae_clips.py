"""SeedVR2's VAE on its head and step engines, against ComfyUI's own."""

import gc
import random
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import comfy.model_management
import comfy.utils
import pytest
import torch

from comfyui_tensorrt_anvil.bridge.vae.choosing import largest_tile
from comfyui_tensorrt_anvil.bridge.vae.resident import VaeRunnerPatcher
from comfyui_tensorrt_anvil.bridge.vae.tiling import Job, edge_tiles
from comfyui_tensorrt_anvil.export.vae.source import VaeSource, in_pytorch
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, ShortageError
from comfyui_tensorrt_anvil.runtime.vae.layout import ENCODER, STREAMED, VaeLayout
from comfyui_tensorrt_anvil.runtime.vae.runner import VaeRunner
from comfyui_tensorrt_anvil.runtime.vae.tiles import spans

from support import TOLERANCE, VISIBLE, slow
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


@pytest.fixture
def vae():
    return load_vae("seedvr2")


@pytest.fixture
def fast(vae, backend):
    return accelerate_vae(vae, backend, tile="256")


def loaded_engines():
    return [model for model in comfy.model_management.loaded_models() if isinstance(model, VaeRunnerPatcher)]


@pytest.mark.longest
def test_one_picture_and_clips_of_any_length_encode_as_in_comfyui(vae, fast):
    for frames in (1, 2, 4, 5, 6, 8, 11, 21):
        assert_on_engine_and_same(encode, fast, vae, pictures(frames, 24, 40))


@pytest.mark.longest
def test_one_latent_and_clips_decode_as_in_comfyui_with_no_join(vae, fast):
    for count in (1, 2, 3, 7):
        samples = latents(vae, count, 24, 40)
        whole = assert_on_engine_and_same(decode, fast, vae, samples)
    assert vae_error(decode(vae, samples[:, :, 4:])[1:], whole[-8:]) > VISIBLE


def test_odd_sizes_batches_alpha_and_folded_latents(vae, fast):
    assert_on_engine_and_same(encode, fast, vae, pictures(5, 27, 45))
    assert_on_engine_and_same(encode, fast, vae, torch.rand(2, 5, 16, 24, 4))
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 2, 8, 24, batch=2))
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 2, 16, 24).flatten(1, 2))


@pytest.mark.parametrize(
    ("frames", "height", "width", "expected"),
    [
        (81, 720, 1280, [(336, 512)]),
        (81, 1080, 1920, [(312, 512), (512, 384)]),
        (5, 270, 480, [(270, 480)]),
        (21, 512, 512, []),
        (5, 12, 12, []),
        (1, 720, 1280, []),
    ],
)
def test_a_first_clip_names_the_tiles_to_tune_for(frames, height, width, expected):
    assert edge_tiles(VaeLayout(ENCODER, STREAMED, 512), Job(frames, height, width), (512, 512)) == expected


def test_a_tile_of_one_latent_cell_runs_in_pytorch_where_the_backend_gets_it_wrong(vae, fast, log, monkeypatch):
    monkeypatch.setattr(fast.anvil_routes["decoder"].chooser._backend, "takes_single_cells", False)
    for side, tiles in ((8, {}), (72, {"tile_size": 64, "overlap": 0})):
        samples = latents(vae, 2, side, side)
        assert torch.equal(decode(fast, samples, **tiles), decode(vae, samples, **tiles))
    assert vae_calls(fast, "decoder") == (0, 2) and "single latent cell" in log.text


@pytest.mark.parametrize("overlap", [slow(0), 32])
def test_the_tiled_nodes_give_comfyuis_result_with_the_same_tiles(vae, fast, overlap):
    assert_on_engine_and_same(encode, fast, vae, pictures(5, 72, 120), tile_size=64, overlap=overlap)
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 2, 72, 120), tile_size=64, overlap=overlap)


@pytest.mark.parametrize("tile", [256, slow(512)])
@pytest.mark.full_on_gpu
def test_a_picture_larger_than_the_tile_is_tiled_and_says_so(vae, backend, tile, log):
    fast, samples = accelerate_vae(vae, backend, target="decoder", tile=str(tile)), latents(vae, 1, 16, 2 * tile)
    expected = decode(vae, samples, tile_size=tile, overlap=tile // 4)
    for tiles in ({}, {"tile_size": 4096, "overlap": 512}):
        assert vae_error(decode(fast, samples, **tiles), expected) < TOLERANCE[vae.vae_dtype]
    assert f"in tiles of {tile} that overlap by {tile // 4}, not as {2 * tile}x16 whole" in log.text
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 1, 16, tile))


@pytest.mark.full
def test_a_row_as_wide_as_8k(vae, fast):
    assert_on_engine_and_same(encode, fast, vae, pictures(1, 8, 7680), tile_size=256, overlap=64)
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 1, 8, 7680), tile_size=256, overlap=64)


def test_blending_weights_cover_every_place_once_and_change_smoothly():
    draw = random.Random(0)
    for _ in range(500):
        tile, scale, whole_tiles = draw.randint(1, 64), draw.choice([1, 8]), draw.random() < 0.3
        cells, overlap = draw.randint(tile if whole_tiles else 1, 300), draw.randint(0, tile // 2)
        total = torch.zeros(cells * scale)
        for span in spans(cells, tile, overlap, scale, whole_tiles):
            assert span.stop - span.start == tile if whole_tiles else span.stop - span.start <= tile
            total[span.start * scale : span.stop * scale] += span.weights
            if overlap >= 4 and scale == 8:
                padded = torch.nn.functional.pad(span.weights, (int(span.start > 0), int(span.stop < cells)))
                assert padded.diff().abs().max() < 0.2, (cells, tile, overlap, whole_tiles)
        torch.testing.assert_close(total, torch.ones_like(total))


@pytest.mark.full_on_gpu
def test_only_the_target_gets_an_engine_and_the_input_vae_is_untouched(vae, backend, empty_cache):
    before = dict(vars(vae))
    half = accelerate_vae(vae, backend, target="encoder", tile="256")
    samples = encode(half, pictures(5, 16, 16))
    assert torch.equal(decode(half, samples), decode(vae, samples))
    assert len(list(empty_cache.glob("*.live"))) == 1 and vars(vae) == before
    assert set(accelerate_vae(half, backend, target="decoder").anvil_routes) == {"encoder", "decoder"}


@pytest.mark.full_on_gpu
def test_engines_are_built_once_for_their_weights_and_again_when_damaged(vae, backend, empty_cache, log):
    def builds_after_use(vae):
        assert_on_engine_and_same(encode, accelerate_vae(vae, backend, tile="256"), vae, pictures(1, 16, 16))
        comfy.model_management.unload_all_models()
        return log.text.count("Building an engine")

    assert [builds_after_use(each) for each in (vae, load_vae("seedvr2"))] == [1, 1]
    (path,) = empty_cache.glob("*.live")
    path.write_bytes(path.read_bytes()[:5000])
    assert [builds_after_use(each) for each in (vae, load_vae("seedvr2", seed=1))] == [2, 3]
    assert "built untuned" not in log.text


def test_auto_takes_the_largest_tile_that_fits(vae):
    source, gigabytes = VaeSource(vae), 10**9 * vae.vae_dtype.itemsize // 2
    assert [largest_tile(source, "decoder", free * gigabytes) for free in (0, 9, 10)] == [256, 256, 512]
    assert [largest_tile(source, "encoder", free * gigabytes) for free in (4, 5)] == [256, 512]


def with_vram(monkeypatch, size):
    monkeypatch.setattr("comfyui_tensorrt_anvil.bridge.vae.choosing._available_bytes", lambda device: size)


@pytest.mark.full
def test_auto_gives_comfyuis_result_for_a_picture_or_a_tile_of_any_size(vae, backend, monkeypatch, log):
    with_vram(monkeypatch, 10**12)
    fast, samples = accelerate_vae(vae, backend), latents(vae, 2, 32, 704)
    whole = assert_on_engine_and_same(decode, fast, vae, samples)
    assert vae_error(decode(vae, samples, tile_size=512, overlap=128), whole) > 0.03
    assert_on_engine_and_same(decode, fast, vae, samples, tile_size=640, overlap=64)
    assert_on_engine_and_same(encode, fast, vae, pictures(5, 27, 765))
    assert "differs" not in log.text and log.text.count("Building an engine") == 2


@pytest.mark.parametrize(
    ("vram", "width", "reason"),
    [(10**8, 704, r"704x16 whole, an engine needs about \d+ MB"), slow(10**12, 1800, "1792")],
)
def test_auto_leaves_to_pytorch_what_no_engine_can_take_whole(vae, monkeypatch, log, vram, width, reason):
    with_vram(monkeypatch, vram)
    fast, samples = accelerate_vae(vae, "onnxruntime"), latents(vae, 2, 16, width)
    assert torch.equal(decode(fast, samples), decode(vae, samples)) and vae_calls(fast, "decoder") == (0, 1)
    assert re.search(f"runs in PyTorch.*{reason}.*Set tile", log.text) and "Building" not in log.text


@pytest.mark.parametrize("kind", ["seedvr2", "sd"])
def test_when_vram_runs_out_on_the_engine_pytorch_takes_over_and_nothing_is_tiled(kind, monkeypatch, log):
    vae, run = load_vae(kind), VaeRunner.__call__
    fast, samples = accelerate_vae(vae, "onnxruntime", target="decoder"), latents(vae, 1, 32, 40)
    assert_on_engine_and_same(decode, fast, vae, samples)

    def short_of_memory(runner, *arguments):
        monkeypatch.setattr(VaeRunner, "__call__", run)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(VaeRunner, "__call__", short_of_memory)
    assert torch.equal(decode(fast, samples), decode(vae, samples)) and vae_calls(fast, "decoder") == (1, 1)
    assert "runs in PyTorch. VRAM ran out while running the decoder" in log.text


def test_comfyuis_estimate_does_not_tile_the_reference(vae, monkeypatch):
    frames = torch.randn(1, 16, 2, 40)
    whole = in_pytorch(vae, "decoder", frames)
    monkeypatch.setattr(vae.patcher, "get_free_memory", lambda device: 1)
    assert torch.equal(in_pytorch(vae, "decoder", frames), whole)


def test_comfyuis_tiled_retry_is_never_taken_for_the_reference(vae):
    def out_of_memory(module, inputs):
        hook.remove()
        raise torch.OutOfMemoryError

    hook = vae.first_stage_model.decoder.register_forward_pre_hook(out_of_memory)
    with pytest.raises(ShortageError, match="running PyTorch to check the engine"):
        in_pytorch(vae, "decoder", torch.randn(1, 16, 2, 2))


def test_threads_get_what_serial_calls_get(vae, fast):
    jobs = [(decode, latents(vae, 3, 16, 16 + 8 * seed, seed=seed)) for seed in range(3)]
    jobs += [(encode, pictures(9, 16, 16 + 8 * seed, seed)) for seed in range(3)]
    serial = [run(fast, samples) for run, samples in jobs]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda job: job[0](fast, job[1]), jobs * 2))
    assert all(map(torch.equal, together, serial * 2))


def test_no_value_that_is_not_finite_is_passed_on(vae, fast):
    samples = latents(vae, 2, 16, 120)
    samples[0, 0, 1, 0, -1] = float("nan")
    with pytest.raises(AnvilError, match="given NaN or infinite values in the decoder"):
        decode(fast, samples, tile_size=64, overlap=0)
    with pytest.raises(AnvilError, match=r"overflowed.*--bf16-vae"):
        decode(fast, torch.full_like(samples, 3.3e38))
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 2, 16, 16))


def test_the_bar_advances_and_cancel_stops_between_tiles(vae, fast, monkeypatch):
    samples, seen, cancels = latents(vae, 1, 16, 256), [], False
    decode(fast, samples[..., :2])

    def on_progress(value, total, preview, **details):
        seen.append(value / total)
        comfy.model_management.interrupt_current_processing(cancels)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", on_progress)
    expected = decode(fast, samples, tile_size=64, overlap=0)
    assert (seen[0], seen[-1]) == (0.25, 1)
    seen.clear()
    cancels = True
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        decode(fast, samples, tile_size=64, overlap=0)
    assert seen == [0.25]
    cancels = False
    assert torch.equal(decode(fast, samples, tile_size=64, overlap=0), expected)


def test_comfyui_sees_the_engines_unloads_them_and_loads_them_again(vae, backend):
    comfy.model_management.unload_all_models()
    fast, samples = accelerate_vae(vae, backend, tile="256"), latents(vae, 2, 16, 16)
    first = decode(fast, samples)
    (patcher,) = loaded_engines()
    assert patcher.loaded_size() == patcher.model_size() == patcher.file.path.stat().st_size
    runner = weakref.ref(patcher.runner)
    comfy.model_management.unload_all_models()
    assert patcher.loaded_size() == 0 and runner() is None
    assert torch.equal(decode(fast, samples), first) and vae_calls(fast, "decoder") == (2, 0)
    del fast, patcher
    gc.collect()
    assert not loaded_engines()


@pytest.mark.gpu
def test_vram_depends_neither_on_a_clips_length_nor_on_how_many_came_before(vae):
    fast = accelerate_vae(vae, "tensorrt_rtx", tile="256")

    def peak(frames):
        torch.cuda.reset_peak_memory_stats()
        decode(fast, encode(fast, pictures(frames, 256, 320)))
        # What was asked for. The blocks that the allocator hands out for it may be up to 1 MB larger, by chance.
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    peak(21)
    assert 0 < peak(205) <= peak(21)
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), loaded_engines()
    for _ in range(20):
        peak(21)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), loaded_engines()) == before
