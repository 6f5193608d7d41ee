"""Which engines get static-shape kernels."""

import types

import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.vae_weights import narrow_seedvr2
from comfyui_tensorrt_anvil.bridge.load import dynamic_kernels
from comfyui_tensorrt_anvil.export.passes import planning
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size

from support import (
    RANGED,
    TOLERANCE,
    assert_differs,
    assert_same_picture,
    engine,
    export,
    load,
    prompt,
    run_node,
    sample,
    unique,
)
from support.adapters import convolutions, lora_file, with_lora
from support.graphs import spec_for
from support.tiny import latent_of, tiny_model
from support.vaes import accelerate_vae, assert_on_engine_and_same, encode, load_vae, pictures


@pytest.fixture
def wrong_when_static(comfyui, monkeypatch):
    """A backend with such a fault. The list gets each build's tuned shapes."""
    monkeypatch.setattr(planning, "_LEAST_TUNED_PIXELS", 0)
    build, asked = OnnxRuntimeBackend.build, []

    def spoiled(backend, graph, shapes, constants, refittable, on_progress, tuned=()):
        asked.append(tuned)
        constants = {name: -weight for name, weight in constants.items()} if tuned else constants
        return build(backend, graph, shapes, constants, refittable, on_progress)

    monkeypatch.setattr(OnnxRuntimeBackend, "has_static_kernels", True)
    monkeypatch.setattr(OnnxRuntimeBackend, "build", spoiled)
    return asked


@pytest.mark.gpu
@pytest.mark.full
def test_convolutions_take_a_lora_in_an_engine_for_a_range(comfyui, log):
    model, lora = load("sd15"), lora_file(convolutions("sd15"))
    fast = engine("sd15", "tensorrt_rtx", **RANGED, width=256, height=256)
    base = assert_same_picture(fast, model)
    for tokens in (154, 77):
        changed = assert_same_picture(with_lora(fast, lora), with_lora(model, lora), positive=prompt(model, 1, tokens))
        assert_differs(changed, base)
    assert "builds without them" not in log.text


def test_a_model_whose_static_shape_kernels_are_wrong_is_built_without_them(wrong_when_static, log):
    fast = run_node(
        "AnvilLoad",
        engine_name=export(
            tiny_model(), "onnxruntime", filename_prefix=unique("dynamic"), width=64, height=64, lora=False
        ),
    )
    assert log.text.count("so it builds without them. The new engine does not match PyTorch") == 1
    assert any(wrong_when_static)
    assert relative_error(latent_of(fast), latent_of(tiny_model())) < TOLERANCE[torch.float32]


def test_refittable_subgraphs_get_no_second_profile(wrong_when_static, log):
    """TensorRT-RTX 1.6 fails to refit one whose sides have a range."""
    export(tiny_model(), "onnxruntime", filename_prefix=unique("refit"), width=64, height=64, max_width=128)
    assert wrong_when_static and "builds without them" not in log.text


@pytest.mark.full
def test_a_vae_is_tuned_for_its_tile_and_a_first_clips_edge_or_else_not_at_all(wrong_when_static, empty_cache, log):
    with narrow_seedvr2():
        vae = load_vae("seedvr2")
        assert_on_engine_and_same(encode, accelerate_vae(vae, "onnxruntime", tile="256"), vae, pictures(5, 32, 48))
    sizes = [[point["input"][2:] for point in tuned] for tuned in wrong_when_static]
    assert sizes == [[(256, 256)], [(256, 256), (32, 48)], [], []]
    assert "so it builds without them. The new encoder does not match this VAE" in log.text


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [pytest.param("sd15", marks=pytest.mark.full), "flux"])
def test_an_engine_goes_back_and_forth_between_its_tuned_size_and_others(comfyui, log, kind):
    model, fast = load(kind), engine(kind, "tensorrt_rtx", **RANGED, width=256, height=256)
    for side, batch in ((256, 1), (136, 1), (256, 1), (256, 2)):
        assert_same_picture(fast, model, width=side, height=side, batch=batch)
    assert "builds without them" not in log.text


def test_a_large_call_on_dynamic_shape_kernels_says_so_once(comfyui, log, monkeypatch):
    fast = engine("sd15", "onnxruntime", **RANGED)
    sample(fast)
    monkeypatch.setattr(dynamic_kernels, "_MOST_PIXELS", 2 * 96 * 96)
    sample(fast, width=136)
    monkeypatch.setattr(OnnxRuntimeBackend, "has_static_kernels", True)
    sample(fast)
    sample(fast, width=96, height=96)
    assert "dynamic-shape kernels" not in log.text
    sample(fast, width=136)
    assert log.text.count("at 128x128 with a batch of 2, so a call at 136x128 with a batch of 2 runs on dynamic") == 1


@pytest.mark.parametrize(
    ("least", "tuned", "rows", "says"), [(1, 6, 12, False), (1, 8, 12, True), (1, 8, 16, False), (8, 8, 12, False)]
)
def test_a_split_batch_is_tuned_if_all_its_chunks_are(comfyui, least, tuned, rows, says):
    size, architecture = Size(rows, 1024, 1024, 77), spec_for(load("sd15"), torch.float32).architecture
    profile = Profile(*(size._replace(rows=end) for end in (least, tuned, 8)))
    backend = types.SimpleNamespace(has_static_kernels=True)
    assert bool(dynamic_kernels.dynamic_kernels_notice(architecture, backend, profile, size)) == says
