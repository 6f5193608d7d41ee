"""An engine's NaN never becomes a picture."""

import pytest
import torch
from comfy.patcher_extension import WrappersMP

from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeEngine
from comfyui_tensorrt_anvil.runtime.errors import NotFiniteError, UnsupportedError

from support import accelerate, assert_same_picture, engine, load, prompt, reasons, run_node, sample, share
from support.adapters import kohya, lora_file
from support.legacy_plans import installed, onnx_plan, original_loader
from support.tiny import picture_of, tiny_vae
from support.vaes import accelerate_vae, vae_calls


@pytest.fixture
def overflow(comfyui, monkeypatch):
    """From then on, one value of each of an engine's results is infinite."""
    run = OnnxRuntimeEngine.run

    def overflowing(running, inputs):
        results = run(running, inputs)
        next(iter(results.values())).view(-1)[-1] = torch.inf
        return results

    return lambda: monkeypatch.setattr(OnnxRuntimeEngine, "run", overflowing)


def test_accelerate_repeats_the_call_in_pytorch_and_says_so(overflow):
    model, vae = load("sd15"), tiny_vae()
    fast, fast_vae = accelerate(model, "onnxruntime"), accelerate_vae(vae, "onnxruntime")
    strict = accelerate(model, "onnxruntime", on_unsupported="error")
    sample(fast), sample(strict), picture_of(fast_vae)
    overflow()
    assert_same_picture(fast, model)
    assert share(fast) == 0 and "NaN or infinite values" in reasons(fast)
    with pytest.raises(UnsupportedError, match="NaN or infinite values"):
        sample(strict)
    assert torch.equal(picture_of(fast_vae), picture_of(vae)) and vae_calls(fast_vae, "decoder") == (1, 1)


def test_after_nan_the_rest_of_that_sampler_runs_once_for_each_call(overflow):
    model, calls = load("flux").clone(), []
    model.add_wrapper_with_key(
        WrappersMP.DIFFUSION_MODEL, "count", lambda run, *given, **named: calls.append(1) or run(*given, **named)
    )
    fast = accelerate(model, "onnxruntime")
    sample(fast, steps=1, cfg=1.0)
    overflow()
    calls.clear()
    actual = sample(fast, steps=4, cfg=1.0)
    assert len(calls) == 4 + 1 and "The rest of this sampler" in reasons(fast)
    assert torch.equal(actual, sample(model, steps=4, cfg=1.0))


def test_a_loader_stops_the_prompt(overflow):
    model = load("sd15")
    loaded = (engine("sd15", "onnxruntime"), original_loader(installed(onnx_plan("sd15")), "sd1.x"))
    overflow()
    for fast in loaded:
        with pytest.raises(NotFiniteError, match=r"NaN or infinite values.*followed by Accelerate Model"):
            sample(fast, positive=prompt(model, 1), negative=prompt(model, 2))


def test_nan_that_comes_from_an_earlier_node_is_named(backend):
    fast = engine("sd15", backend)
    ((context, extras),) = prompt(fast, 1)
    with pytest.raises(NotFiniteError, match="input 'context' holds NaN"):
        sample(fast, positive=[[context * torch.nan, extras]])


@pytest.mark.gpu
def test_a_lora_at_strength_50_overflows_in_fp16_and_that_is_said(comfyui):
    def strong(model):
        return run_node("LoraLoaderModelOnly", model=model, lora_name=lora, strength_model=50.0)

    # Otherwise so narrow a model may stay in PyTorch for its speed.
    lora, fast = lora_file(kohya("sd15")), accelerate(load("sd15"), "tensorrt_rtx", on_unsupported="error")
    sample(fast)
    with pytest.raises(UnsupportedError, match=r"NaN or infinite values.*Lower a LoRA's strength"):
        sample(strong(fast))
    sample(fast)
    assert share(fast) == 1
    with pytest.raises(NotFiniteError, match="very strong LoRA"):
        sample(strong(engine("sd15", "tensorrt_rtx")))
