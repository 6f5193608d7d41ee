"""ComfyUI's --use-sage-attention. Without that package, ComfyUI logs each attempt and uses PyTorch's attention."""

import pytest
import torch
from comfy.cli_args import args
from comfy.ldm.modules.attention import attention_sage

from comfyui_tensorrt_anvil.export.validate import relative_error

from support import accelerate, assert_matches, assert_same_picture, engine, export, load, run_node, sample, share, slow

ATTEMPT, NOTICE = "Error running sage attention", "this engine has its own, exact attention"


def with_sage(model):
    """ComfyUI chose its attention at import, before the flag could be set."""
    model = model.clone()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda chosen, *given, **named: attention_sage(*given, **named)
    return model


@pytest.mark.skipif(torch.cuda.is_available(), reason="SageAttention may run here")
@pytest.mark.parametrize("kind", ["flux", slow("sd15")])
def test_an_export_under_the_flag_calls_it_as_often_as_pytorch_does_and_only_under_the_flag(
    comfyui, kind, monkeypatch, log
):
    model = load(kind)
    expected, attempts = sample(with_sage(model)), log.text.count(ATTEMPT)
    with monkeypatch.context() as flag:
        flag.setattr(args, "use_sage_attention", True)
        name = export(model, "onnxruntime")
        log.clear()
        assert_matches(sample(run_node("AnvilLoad", engine_name=name)), expected, model)
    assert log.text.count(ATTEMPT) == attempts > 0 and NOTICE not in log.text
    log.clear()
    assert_same_picture(run_node("AnvilLoad", engine_name=name), model)
    assert ATTEMPT not in log.text and export(model, "onnxruntime") != name


@pytest.mark.skipif(torch.cuda.is_available(), reason="SageAttention may run here")
@pytest.mark.parametrize(("kind", "module"), [("flux", "flux.math"), slow("sd15", "modules.attention")])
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


def test_an_engine_from_before_the_flag_says_once_that_it_goes_without(comfyui, monkeypatch, log):
    fast = engine("sd15", "onnxruntime")
    monkeypatch.setattr(args, "use_sage_attention", True)
    sample(fast)
    assert log.text.count(NOTICE) == 1 and ATTEMPT not in log.text


@pytest.mark.gpu
def test_under_the_flag_attention_is_sages_and_outside_any_cuda_graph(comfyui, monkeypatch, log):
    pytest.importorskip("sageattention")

    def picture_and_replaying():
        fast, seen = run_node("AnvilLoad", engine_name=name), []
        fast.set_model_sampler_post_cfg_function(
            lambda given: seen.append(fast.engine.runner.is_replaying) or given["denoised"]
        )
        return sample(fast), any(seen)

    model = load("flux")
    with monkeypatch.context() as flag:
        flag.setattr(args, "use_sage_attention", True)
        name = export(model, "tensorrt_rtx")
        rounded, is_replaying = picture_and_replaying()
    assert not is_replaying and ATTEMPT not in log.text and NOTICE not in log.text
    assert_matches(rounded, sample(with_sage(model)), model)
    exact, is_replaying = picture_and_replaying()
    assert is_replaying and relative_error(rounded, exact) > 0
