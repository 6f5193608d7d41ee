"""ComfyUI's --use-sage-attention. Without that package, ComfyUI logs each attempt and uses PyTorch's attention."""

import pytest
import torch
from comfy.cli_args import args
from comfy.ldm.modules.attention import attention_sage

from comfyui_tensorrt_anvil.export import cutting
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.cut_program import Attend

from support import (
    accelerate,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    load,
    sample,
    share,
    unique,
)
from support.graphs import program_of

ATTEMPT, NOTICE = "Error running sage attention", "this engine has its own, exact attention"


@pytest.fixture
def cut(comfyui, monkeypatch):
    monkeypatch.setenv("ANVIL_ATTENTION", "pytorch")
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="SageAttention may run here")
def test_a_cut_engine_calls_it_at_each_attention_only_under_the_flag(cut, monkeypatch, log):
    model, fast = load("flux"), engine("flux", "onnxruntime")
    assert_same_picture(fast, model)
    assert ATTEMPT not in log.text
    monkeypatch.setattr(args, "use_sage_attention", True)
    assert_same_picture(fast, model, steps=2, cfg=1.0)
    attentions = sum(isinstance(step, Attend) for step in program_of(fast).steps)
    assert log.text.count(ATTEMPT) == 2 * attentions > 0 and NOTICE not in log.text
    assert log.text.count("uses the attention of ComfyUI's flags") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="SageAttention may run here")
@pytest.mark.parametrize(("kind", "module"), [("flux", "flux.math"), ("sd15", "modules.attention")])
def test_accelerate_calls_it_as_often_as_pytorch_does(comfyui, monkeypatch, log, kind, module):
    # ComfyUI chose its attention at import, before the flag could be set.
    monkeypatch.setattr(f"comfy.ldm.{module}.optimized_attention", attention_sage)
    model = load(kind)
    expected, attempts = sample(model), log.text.count(ATTEMPT)
    fast = accelerate(model, "onnxruntime", on_unsupported="error")
    sample(fast)  # its trials make calls of their own
    log.clear()
    assert_matches(sample(fast), expected, model)
    assert log.text.count(ATTEMPT) == attempts > 0 and share(fast) == 1


def test_a_unet_keeps_its_engine_and_says_once_that_it_goes_without(comfyui, monkeypatch, log):
    model = load("sd15")
    name = export(model, "onnxruntime")
    monkeypatch.setattr(args, "use_sage_attention", True)
    assert export(model, "onnxruntime") == name
    sample(engine("sd15", "onnxruntime"))
    assert log.text.count(NOTICE) == 1 and ATTEMPT not in log.text


@pytest.mark.gpu
def test_the_flag_asks_for_a_cut_whose_attention_is_sages_outside_any_cuda_graph(
    comfyui, monkeypatch, empty_cache, log
):
    pytest.importorskip("sageattention")
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)
    monkeypatch.setenv("ANVIL_PRODUCTS", "engine")
    monkeypatch.setattr(args, "use_sage_attention", True)
    fast = engine("flux", "tensorrt_rtx", filename_prefix=unique("sage"))
    assert not list(empty_cache.glob("*.timings"))

    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    with_sage = sample(fast)
    assert not replays and ATTEMPT not in log.text and NOTICE not in log.text
    # PyTorch chose its attention at import, before the flag was set.
    model = load("flux").clone()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda chosen, *given, **named: attention_sage(*given, **named)
    assert_matches(with_sage, sample(model), model)

    monkeypatch.setattr(args, "use_sage_attention", False)
    exact = sample(engine("flux", "tensorrt_rtx", filename_prefix=unique("exact")))
    assert relative_error(with_sage, exact) > 0
