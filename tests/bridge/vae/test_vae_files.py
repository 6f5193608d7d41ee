"""AnvilExportVAE and AnvilLoadVAE, SeedVR2's one-pass plans, and TensorRT-RTX's builder on every VAE graph."""

import gc
import random

import comfy.model_management
import comfy.sd
import comfy.utils
import nodes
import pytest
import torch

from comfyui_tensorrt_anvil.arch.vae import write_graph
from comfyui_tensorrt_anvil.arch.vae.graph import Graph
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.vae.choosing import rank
from comfyui_tensorrt_anvil.export.vae.build import VaeBuild
from comfyui_tensorrt_anvil.export.vae.source import VaeSource
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX, load_library
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.bundle.vae import open_vae_file
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, BackendError, BundleError
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress
from comfyui_tensorrt_anvil.runtime.vae.layout import ONE_PASS, STILL, STREAMED, VaeLayout, layout_of_plan

from support import TOLERANCE, VISIBLE, files_under, run_node
from support.vaes import (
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

TOLERANCE_OF_FP16_ENDS = 2e-3  # a one-pass plan takes and gives fp16, whatever it computes in


@pytest.fixture
def vae():
    return load_vae("seedvr2")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """So that `auto` sees this test's files alone."""
    monkeypatch.setattr(folders, "export_folder", lambda: tmp_path / "tensorrt")


def small_one_pass(vae, backend, direction, frames, tile=16):
    """The published contract, at a size that a CPU runs quickly."""
    layout = VaeLayout(direction, ONE_PASS, tile, frames)
    path = folders.export_folder() / "seedvr2" / (layout.stem + (".rtxplan" if backend == RTX else ".vaebundle"))
    with torch.inference_mode():
        VaeBuild(VaeSource(vae), layout, open_backend(backend, vae.device, folders.cache())).write(
            path, ignore_progress
        )
    return folders.engine_name(path)


def listed(direction):
    return nodes.NODE_CLASS_MAPPINGS["AnvilLoadVAE"].INPUT_TYPES()["optional"][direction][1]["options"]


@pytest.mark.full_on_gpu
def test_export_then_load_by_link_by_name_and_by_auto(vae, backend, log):
    names = export_vae(vae, backend, "video/up", tile="256")
    encoder, decoder = names.splitlines()
    assert encoder.startswith("video/up_seedvr2_encoder_tile256_")
    assert (listed("encoder"), listed("decoder")) == (["auto", "pytorch", encoder], ["auto", "pytorch", decoder])
    for settings in ({"encoder": names, "decoder": names}, {"encoder": encoder, "decoder": decoder}, {}):
        fast = run_node("AnvilLoadVAE", vae=vae, **settings)
        assert_on_engine_and_same(decode, fast, vae, assert_on_engine_and_same(encode, fast, vae, pictures(5, 16, 24)))
    assert set(run_node("AnvilLoadVAE", vae=fast, encoder="pytorch").anvil_routes) == {"decoder"}
    assert export_vae(vae, backend, "video/up", tile="256") == names and log.text.count("nothing was built") == 2
    summary = summarize(folders.engine_path(decoder), vae.device, folders.cache())
    assert summary.runs_here and summary.rows["Holds"] == "decoder for any clip, up to 256 pixels a side at once"


@pytest.mark.full_on_gpu
def test_an_engine_is_never_used_for_another_vae_or_job(vae, backend, log):
    name, other = export_vae(vae, backend, "one", target="encoder", tile="256"), load_vae("seedvr2", seed=1)
    for wrong, settings, message in (
        (other, {"encoder": name}, "made from other weights"),
        (load_vae("wan"), {"encoder": name}, "not for a Wan"),
        (vae, {"decoder": name}, "holds no decoder"),
    ):
        with pytest.raises(BundleError, match=message):
            run_node("AnvilLoadVAE", vae=wrong, **settings)
    with pytest.raises(BundleError, match="Load it with Load VAE Engines"):
        run_node("AnvilLoad", engine_name=name)
    fast = run_node("AnvilLoadVAE", vae=other)
    assert torch.equal(encode(fast, pictures(1, 16, 16)), encode(other, pictures(1, 16, 16)))
    assert (
        f"runs in PyTorch. No encoder in the tensorrt folders suits this VAE and call. The nearest is {name}"
        in log.text
    )
    assert export_vae(other, backend, "one", target="encoder", tile="256") != name
    assert_on_engine_and_same(encode, fast, other, pictures(1, 16, 16))


@pytest.mark.full_on_gpu
def test_frames_writes_the_published_name_and_contract_and_never_overwrites(vae, backend):
    name = export_vae(vae, backend, "anvil", target="encoder", tile="256", frames=1)
    assert name == "seedvr2/vae_encoder_1f_tile256" + (".rtxplan" if backend == RTX else ".vaebundle")
    content = folders.engine_path(name).read_bytes()
    assert export_vae(vae, backend, "anvil", target="encoder", tile="256", frames=1) == name
    with pytest.raises(BundleError, match="exists, and is not overwritten"):
        export_vae(load_vae("seedvr2", seed=1), backend, "anvil", target="encoder", tile="256", frames=1)
    assert folders.engine_path(name).read_bytes() == content


@pytest.mark.full
def test_what_frames_writes_loads_and_takes_a_shorter_clip(vae, backend):
    assert len(export_vae(vae, backend, "anvil", tile="256", frames=9).splitlines()) == 2
    fast = run_node("AnvilLoadVAE", vae=vae)
    for run, samples in ((encode, pictures(5, 256, 256)), (decode, latents(vae, 2, 256, 256))):
        assert vae_error(run(fast, samples), run(vae, samples)) < max(TOLERANCE[vae.vae_dtype], TOLERANCE_OF_FP16_ENDS)
    assert [(route.engine_calls, route.pytorch_calls) for route in fast.anvil_routes.values()] == [(1, 0)] * 2


@pytest.mark.parametrize(
    ("direction", "given", "taken"),
    [
        ("encoder", ("video", (1, 3, 9, 16, 16)), ("latent_raw", (1, 32, 3, 2, 2))),
        ("decoder", ("latent", (1, 16, 3, 2, 2)), ("sample", (1, 3, 9, 16, 16))),
    ],
)
@pytest.mark.full_on_gpu
def test_a_one_pass_plan_has_the_published_tensors(vae, backend, monkeypatch, direction, given, taken):
    monkeypatch.setattr("comfyui_tensorrt_anvil.arch.vae.seedvr2._PIECE", 2 * 16**2)  # in two parts, as long ones are
    file = open_vae_file(folders.engine_path(small_one_pass(vae, backend, direction, 9)))
    engine = open_backend(backend, vae.device, folders.cache()).load(file.plans()["whole"], file.key)
    assert engine.input_dtypes == {given[0]: torch.float16}
    x = torch.randn(given[1]).clamp(-1, 1).half()
    ((name, output),) = engine.run({given[0]: x}).items()
    assert (name, output.shape, output.dtype) == (*taken, torch.float16)
    if direction == "encoder":  # unscaled, with the mean first
        actual, expected = output[:, :16] * 0.9152, encode(vae, (x[0].movedim(0, -1).float() + 1) / 2)
    else:
        actual, expected = ((output[0].movedim(0, -1) + 1) / 2).clamp(0, 1), decode(vae, x.float() * 0.9152)
    assert vae_error(actual.float().cpu(), expected) < max(TOLERANCE_OF_FP16_ENDS, TOLERANCE[vae.vae_dtype])
    engine.close()


@pytest.mark.full_on_gpu
def test_short_clips_are_padded_and_long_ones_restart_with_a_warning(vae, backend, log):
    names = {direction: small_one_pass(vae, backend, direction, 13) for direction in ("encoder", "decoder")}
    fast, tolerance = run_node("AnvilLoadVAE", vae=vae, **names), max(TOLERANCE_OF_FP16_ENDS, TOLERANCE[vae.vae_dtype])
    for frames in (1, 7, 13):
        samples = assert_on_engine_and_same(encode, fast, vae, pictures(frames, 16, 16), tolerance)
        assert_on_engine_and_same(decode, fast, vae, samples, tolerance)
    assert "join" not in log.text and "PyTorch's speed" not in log.text
    clip, samples = pictures(21, 16, 16), latents(vae, 6, 16, 16)
    expected = torch.cat([encode(vae, clip[:13]), encode(vae, clip[8:])[:, :, 2:]], dim=2)
    assert vae_error(encode(fast, clip), expected) < tolerance
    expected = torch.cat([decode(vae, samples[:, :, :4]), decode(vae, samples[:, :, 2:])[5:]])
    assert vae_error(decode(fast, samples), expected) < tolerance < VISIBLE < vae_error(decode(vae, samples), expected)
    assert "takes 13 frames and the clip has 21" in log.text


@pytest.mark.full_on_gpu
def test_a_one_pass_plan_tiles_large_pictures_and_leaves_small_ones_to_pytorch(vae, backend, log):
    fast = run_node("AnvilLoadVAE", vae=vae, decoder=small_one_pass(vae, backend, "decoder", 1, tile=64))
    tolerance = max(TOLERANCE_OF_FP16_ENDS, TOLERANCE[vae.vae_dtype])
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 1, 64, 112), tolerance, tile_size=64, overlap=16)
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 1, 64, 64), tolerance, tile_size=512, overlap=64)
    samples = latents(vae, 1, 64, 104)  # the last tile moves back
    assert vae_error(decode(fast, samples)[:, :, -40:], decode(vae, samples[..., -8:])[:, :, -40:]) < tolerance
    for samples in (latents(vae, 1, 56, 64), latents(vae, 2, 64, 64)):
        assert torch.equal(decode(fast, samples), decode(vae, samples))
    assert (
        "64x56, and padding it" in log.text and "takes one frame" in log.text and vae_calls(fast, "decoder") == (3, 2)
    )


@pytest.mark.full_on_gpu
def test_auto_picks_the_length_for_each_clip(vae, backend, log):
    for frames in (5, 13):
        small_one_pass(vae, backend, "encoder", frames)
    fast = run_node("AnvilLoadVAE", vae=vae)
    for frames, chosen in ((6, 5), (9, 13)):
        log.clear()
        encode(fast, pictures(frames, 16, 16))
        assert f"On the engine: encoder for {chosen} frames" in log.text


@pytest.mark.full_on_gpu
def test_auto_takes_no_file_that_would_join_or_tile_and_the_same_file_by_name_does(vae, backend, log):
    one_pass, streamed = (
        small_one_pass(vae, backend, "decoder", 5),
        export_vae(vae, backend, "a", target="encoder", tile="256"),
    )
    fast = run_node("AnvilLoadVAE", vae=vae)
    by_name = run_node("AnvilLoadVAE", vae=vae, encoder=streamed, decoder=one_pass)
    for run, samples, reason in (
        (decode, latents(vae, 4, 16, 16), "It takes 5 frames, not 13. Choose it by name"),
        (decode, latents(vae, 2, 16, 32), "tiles of 16 are not ComfyUI's, which takes 32x16 whole"),
        (encode, pictures(1, 16, 512), "tiles of 256 are not ComfyUI's"),
    ):
        expected = run(vae, samples)
        assert torch.equal(run(fast, samples), expected) and reason in log.text
        assert vae_error(run(by_name, samples), expected) > 0.03
    assert_on_engine_and_same(encode, fast, vae, pictures(1, 16, 512), tile_size=256, overlap=64)


def test_auto_does_not_tile_a_picture_because_a_file_was_exported_with_a_tile():
    vae = load_vae("wan")
    export_vae(vae, "onnxruntime", "tiled", target="decoder", tile="256")
    assert_on_engine_and_same(decode, run_node("AnvilLoadVAE", vae=vae), vae, latents(vae, 1, 32, 512))


def test_the_order_in_which_auto_prefers_engines():
    stems = [f"vae_decoder_tile_{tile}_{frames}f" for tile, frames in ((512, 17), (256, 21), (512, 21), (256, 29))]
    layouts = [VaeLayout("decoder", STREAMED, 256), VaeLayout("decoder", STREAMED, 512), *map(layout_of_plan, stems)]
    assert sorted(random.Random(0).sample(layouts, len(layouts)), key=rank) == layouts
    assert layout_of_plan("vae_encoder_21f_tile512") == VaeLayout("encoder", ONE_PASS, 512, 21)


def test_a_plan_that_cannot_run_here_says_why(vae):
    folder = folders.export_folder() / "seedvr2"
    folder.mkdir(parents=True)
    cases = {
        "vae_decoder_tile_256_21f": (b"plan", "built with TensorRT-RTX, but this machine runs on the CPU"),
        "vae_decoder_tile_256_5f": (b"", "is empty"),
        "vae_decoder_tile_256_20f": (b"plan", "does not say what it holds"),
    }
    for stem, (content, message) in cases.items():
        (folder / f"{stem}.rtxplan").write_bytes(content)
        assert f"seedvr2/{stem}.rtxplan" in listed("decoder") and len(listed("encoder")) == 2
        with pytest.raises(BundleError, match=message):
            run_node("AnvilLoadVAE", vae=vae, decoder=f"seedvr2\\{stem}.rtxplan")


@pytest.mark.gpu
@pytest.mark.full_on_gpu
def test_a_bare_plan_of_another_version_length_or_vae_is_refused(vae):
    def use(vae, name):
        decode(run_node("AnvilLoadVAE", vae=vae, decoder=name), latents(vae, 1, 16, 16))

    name = small_one_pass(vae, RTX, "decoder", 5)
    path, content = folders.engine_path(name), bytearray(folders.engine_path(name).read_bytes())
    other = load_vae("seedvr2", seed=1)
    with pytest.raises(BackendError, match="made from another VAE"):
        use(other, name)
    path.with_name("vae_decoder_tile_16_9f.rtxplan").write_bytes(content)
    with pytest.raises(BackendError, match="original name"):
        use(vae, "seedvr2/vae_decoder_tile_16_9f.rtxplan")
    content[25] += 1  # the minor version
    path.write_bytes(content)
    with pytest.raises(BackendError, match="another version"):
        use(vae, name)
    small_one_pass(vae, RTX, "decoder", 13)
    fast = run_node("AnvilLoadVAE", vae=vae)  # auto passes over the other two
    assert_on_engine_and_same(decode, fast, vae, latents(vae, 2, 16, 16))


def test_the_fp32_copy_for_a_check_is_unloaded_at_once_even_if_it_fails(vae):
    source, frames = VaeSource(vae), latents(vae, 1, 32, 32)[0].movedim(0, 1)
    decode(vae, latents(vae, 1, 32, 32))
    gc.collect()
    loaded = comfy.model_management.current_loaded_models
    before = list(map(id, loaded))
    assert source.in_fp32("decoder", frames).shape == (1, 3, 32, 32) and list(map(id, loaded)) == before
    with pytest.raises(RuntimeError, match="channels"):
        source.in_fp32("decoder", frames[:, :3])
    assert list(map(id, loaded)) == before


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("seedvr2", {"frames": 20}, "Set it to 17 or 21"),
        ("wan", {"frames": 5}, "take stills"),
        ("wan", {"tile": "300"}, "auto, 256, 512"),
        ("wan", {"target": "all"}, "both, encoder, decoder"),
        ("wan", {"filename_prefix": "../out"}, "leaves the tensorrt folder"),
    ],
)
def test_wrong_settings_are_refused(kind, settings, message):
    with pytest.raises(AnvilError, match=message):
        export_vae(load_vae(kind), "onnxruntime", **{"filename_prefix": "wrong", **settings})


@pytest.mark.full_on_gpu
def test_a_wrong_or_cancelled_build_leaves_no_file(vae, backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Graph, "frame_attention", lambda graph, query, key, value, *rest: value)
        with pytest.raises(BackendError, match=r"does not match this VAE in PyTorch.*not kept"):
            export_vae(vae, backend, "bad/", target="encoder", tile="256")
    monkeypatch.setattr(
        comfy.utils,
        "PROGRESS_BAR_HOOK",
        lambda value, total, *rest, **details: comfy.model_management.interrupt_current_processing(value > total / 8),
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        export_vae(vae, backend, "bad/", target="encoder", tile="256")
    assert not files_under("bad")


@pytest.mark.parametrize(
    ("kind", "dtype", "layout"),
    [
        ("wan", torch.bfloat16, VaeLayout("decoder", STILL)),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in (
                ("seedvr2", torch.float16, VaeLayout("decoder", STREAMED, 512)),
                ("seedvr2", torch.float16, VaeLayout("encoder", STREAMED, 512)),
                ("seedvr2", torch.bfloat16, VaeLayout("decoder", STREAMED, 256)),
                ("seedvr2", torch.float16, VaeLayout("encoder", ONE_PASS, 512, 21)),
                ("seedvr2", torch.float16, VaeLayout("decoder", ONE_PASS, 512, 21)),
                ("sd", torch.bfloat16, VaeLayout("encoder", STILL)),
                ("sd", torch.bfloat16, VaeLayout("decoder", STILL)),
                ("flux", torch.float32, VaeLayout("decoder", STILL)),
                ("wan", torch.bfloat16, VaeLayout("encoder", STILL)),
            )
        ),
    ],
    ids=str,
)
def test_tensorrt_rtx_builds_the_graphs_without_a_gpu(kind, dtype, layout):
    source = VaeSource(comfy.sd.VAE(sd=random_vae(kind), dtype=dtype))
    backend = TensorRTBackend(load_library(RTX), torch.device("cpu"), folders.cache())
    build = VaeBuild(source, layout, backend)
    plans = build.plans(ignore_progress)
    assert build.dtype == dtype and tuple(plans) == layout.engines
    for engine, plan in plans.items():
        constants = write_graph(source.family, layout, engine, source.weights(), dtype, backend).constants
        assert plan["engine"].nbytes > sum(weight.nbytes for weight in constants.values())
