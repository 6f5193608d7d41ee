"""How finely a graph is cut, which pieces get tuned kernels, and building them side by side."""

import dataclasses
import threading
import time

import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export import cutting, planning
from comfyui_tensorrt_anvil.export.graph import GraphSpec
from comfyui_tensorrt_anvil.export.planning import Recipe, affordable_cut, pieces_to_tune
from comfyui_tensorrt_anvil.export.tracing import obtain_graph
from comfyui_tensorrt_anvil.runtime.ort_backend import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.profile import Profile
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress, side_by_side

from support import RANGED, assert_same_picture, engine, load, unique
from support.graphs import spec_for
from support.vaes import accelerate_vae, assert_on_engine_and_same, encode, load_vae, pictures


def recipe_for(kind):
    spec = spec_for(load(kind), torch.float32)
    return Recipe(spec, obtain_graph(spec, 23, folders.cache(), ignore_progress).onnx, {}, ())


@pytest.fixture
def allow(comfyui, monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)
    monkeypatch.setattr(planning, "_LEAST_TUNED_PIXELS", 0)
    return lambda profiles: monkeypatch.setattr(Recipe, "most_profiles", profiles)


def test_a_cut_leaves_out_the_smallest_attentions_until_its_pieces_fit(allow):
    recipe = recipe_for("sd15")
    counts = [len(cut.pieces) for cut in cutting.cuts_at_attention(recipe.graph, recipe.spec.shape_ranges())]
    assert counts[0] > counts[-1] > 1
    for profiles in (counts[0], counts[-1]):
        allow(profiles)
        assert len(affordable_cut(recipe, can_tune=False).pieces) == profiles
    allow(counts[-1] - 1)
    assert affordable_cut(recipe, can_tune=False) is None


def test_tuned_profiles_count_against_the_same_vram(allow):
    recipe = recipe_for("flux")
    allow(99)
    cut = affordable_cut(recipe, can_tune=True)
    assert sorted(pieces_to_tune(recipe, cut)) == list(range(len(cut.pieces)))
    for spare in (0, 1):
        allow(len(cut.pieces) + spare)
        assert len(pieces_to_tune(recipe, cut)) == spare


def test_a_unet_is_tuned_only_for_a_range_of_more_than_prompts(allow):
    recipe = recipe_for("sdxl")
    tuned = recipe.spec.profile.opt
    for low, wanted in ((tuned._replace(tokens=1), False), (tuned._replace(width=64), True), (tuned, False)):
        spec = dataclasses.replace(recipe.spec, profile=Profile(low, tuned, tuned))
        assert dataclasses.replace(recipe, spec=spec).wants_tuning == wanted


def test_a_unet_on_comfyuis_weights_leaves_room_for_its_scratch(comfyui, monkeypatch):
    monkeypatch.setattr(GraphSpec, "total_bytes", 5135 * 10**6)  # SDXL's, whose coarsest cut has seven pieces
    for kind, expected in (("sdxl", [7, 4]), ("flux", [7, 7])):
        spec = spec_for(load(kind), torch.float32)
        assert [Recipe(spec, b"", {}, (), is_live).most_profiles for is_live in (False, True)] == expected


@pytest.fixture
def wrong_when_tuned(allow, monkeypatch):
    build = OnnxRuntimeBackend.build

    def spoiled(backend, graph, shapes, constants, refittable, on_progress, tuned=()):
        constants = {name: -weight for name, weight in constants.items()} if tuned else constants
        return build(backend, graph, shapes, constants, refittable, on_progress)

    monkeypatch.setattr(OnnxRuntimeBackend, "favours_fixed_shapes", True)
    monkeypatch.setattr(OnnxRuntimeBackend, "build", spoiled)


def test_a_model_whose_tuned_kernels_are_wrong_is_built_untuned(wrong_when_tuned, log):
    fast = engine("sdxl", "onnxruntime", **RANGED, filename_prefix=unique("untuned"))
    assert "so it is built untuned. The new engine does not match PyTorch" in log.text
    assert_same_picture(fast, load("sdxl"))


def test_a_vae_whose_tuned_kernels_are_wrong_is_built_untuned(wrong_when_tuned, empty_cache, log):
    vae = load_vae("wan")
    assert_on_engine_and_same(encode, accelerate_vae(vae, "onnxruntime"), vae, pictures(1, 32, 32))
    assert "so it is built untuned. The new encoder does not match this VAE" in log.text


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kind", ["sd15", "flux"])
def test_an_engine_goes_back_and_forth_between_its_tuned_size_and_others(comfyui, kind):
    model, fast = load(kind), engine(kind, "tensorrt_rtx", **RANGED, width=256, height=256)
    for side, batch in ((256, 1), (136, 1), (256, 1), (256, 2)):
        assert_same_picture(fast, model, width=side, height=side, batch=batch)


@pytest.mark.parametrize("workers", [1, 3])
def test_jobs_give_their_results_in_order_and_report_from_the_calling_thread(workers):
    seen = []
    jobs = [lambda report, value=value: report(1) or value for value in range(5)]
    results = side_by_side(jobs, workers, lambda fraction: seen.append((fraction, threading.current_thread())))
    assert results == list(range(5)) and seen[-1][0] == 1
    assert {thread for _, thread in seen} == {threading.current_thread()}


def test_cancel_or_a_failure_stops_the_other_jobs():
    def endless(report):
        while True:
            report(0.5)
            time.sleep(0.01)

    def fail(given):
        raise KeyError

    for jobs, on_progress in (([endless] * 3, fail), ([endless, fail, endless], ignore_progress)):
        with pytest.raises(KeyError):
            side_by_side(jobs, 2, on_progress)
