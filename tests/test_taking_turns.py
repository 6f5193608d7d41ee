"""An engine keeps no working memory where a ControlNet needs it in between."""

import comfy.model_management
import pytest

from comfyui_tensorrt_anvil.export import cutting

from support import (
    RANGED,
    assert_differs,
    assert_same_picture,
    engine,
    load,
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
def test_an_engine_leaves_its_memory_to_a_controlnet(form, backend, request):
    model, held = load("sdxl"), []
    comfy.model_management.unload_all_models()
    fast = engine("sdxl", backend, filename_prefix=f"turns-{request.node.callspec.id}", **RANGED)

    def note(args):
        held.append(fast.engine.resident.engine.working_bytes() > 0)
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
    assert holds_memory(328, **controlled(model, control, start=0.2)) == [True, False, False]
    assert_differs(pictures[1], pictures[2])
