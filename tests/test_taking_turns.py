"""An engine keeps no working memory where a ControlNet or calls in PyTorch need it in between."""

import itertools

import comfy.model_management
import pytest

from comfyui_tensorrt_anvil.bridge import live_engines
from comfyui_tensorrt_anvil.export import cutting

from support import (
    RANGED,
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    calls,
    engine,
    load,
    run_node,
    sample,
)
from support.controls import controlled, controlnet_for


@pytest.fixture(params=["whole", "even", "attention"])
def form(request, backend, monkeypatch):
    if request.param == "whole" and backend == "onnxruntime":
        pytest.skip("ONNX Runtime does not tell what it holds")
    if request.param == "even":
        request.getfixturevalue("in_three_pieces")
    if request.param == "attention":
        monkeypatch.setenv("ANVIL_ATTENTION", "pytorch")
        monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)
    if request.param != "whole":
        request.getfixturevalue("empty_cache")


@pytest.mark.full_on_gpu
@pytest.mark.parametrize("route", ["load", "accelerate"])
def test_an_engine_leaves_its_memory_to_a_controlnet(route, form, backend, request):
    model, held = load("sdxl"), []
    comfy.model_management.unload_all_models()
    live_engines.unload_live_engines()
    if route == "load":
        fast = engine("sdxl", backend, filename_prefix=f"turns-{request.node.callspec.id}", **RANGED)
    else:
        fast = accelerate(model, backend, on_unsupported="error")

    def note(args):
        (running,) = [fast.engine.resident] if route == "load" else live_engines._loaded.values()
        held.append(running.engine.working_bytes() > 0)
        return args["denoised"]

    def holds_memory(side, **control):
        held.clear()
        pictures.append(assert_same_picture(fast, model, width=side, height=side, **control))
        return held

    sample(fast, **controlled(model, controlnet_for(model)))
    fast.set_model_sampler_post_cfg_function(note)
    control, pictures = controlnet_for(model), []
    assert holds_memory(64, **controlled(model, control)) == [False] * 3
    assert holds_memory(328, **controlled(model, control)) == [False] * 3
    assert holds_memory(328) == [True] * 3
    # Only Accelerate knows of a ControlNet that has not started yet.
    assert holds_memory(328, **controlled(model, control, start=0.2)) == [route == "load", False, False]
    assert_differs(pictures[1], pictures[2])


@pytest.mark.full_on_gpu
def test_an_engine_leaves_its_memory_to_calls_in_pytorch_until_they_end(form, backend):
    model, held = load("sdxl"), []
    comfy.model_management.unload_all_models()
    live_engines.unload_live_engines()
    fast = accelerate(model, backend)

    def with_pag_in_the_third_and_fourth_step(model, note):
        guided = run_node("PerturbedAttentionGuidance", model=model, scale=3.0)
        (pag,), steps = guided.model_options["sampler_post_cfg_function"], itertools.count()

        def after_cfg(args):
            note()
            denoised = pag(args) if next(steps) in (2, 3) else args["denoised"]
            note()
            return denoised

        guided.model_options["sampler_post_cfg_function"] = [after_cfg]
        return guided

    def note():
        (running,) = live_engines._loaded.values()
        held.append(running.engine.working_bytes() > 0)

    size = {"width": 128, "height": 128, "steps": 9}
    actual = sample(with_pag_in_the_third_and_fourth_step(fast, note), **size)
    assert calls(fast) == (9, 2)
    assert held[::2] == [True] * 3 + [False] * 5 + [True]  # after each call on the engine
    assert held[1::2] == [True] * 2 + [False] * 6 + [True]  # after each step
    assert_matches(actual, sample(with_pag_in_the_third_and_fourth_step(model, lambda: None), **size), model)
