"""A build that fails, and a call that an engine's profile covers but that it fails to run."""

import pytest
import torch

from comfyui_tensorrt_anvil.runtime.errors import BackendError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.ort_backend import OnnxRuntimeBackend, OnnxRuntimeEngine

from support import RANGED, accelerate, assert_same_picture, calls, engine, format_1, load, sample


def test_it_runs_in_pytorch_or_stops_and_the_next_sampler_tries_again(comfyui, monkeypatch, log):
    model, loaded, attempts = load("sd15"), engine("sd15", "onnxruntime", **RANGED), []
    fast = accelerate(model, "onnxruntime")
    sample(fast)

    def faulty(running, inputs):
        attempts.append(len(inputs["x"]))
        raise BackendError("A kernel is too large.")

    with monkeypatch.context() as patching:
        patching.setattr(OnnxRuntimeEngine, "run", faulty)
        assert_same_picture(fast, model)
        assert attempts == [2] and calls(fast) == (0, 3)
        assert log.text.count("The engine failed at 128x128. A kernel is too large.") == 1
        with pytest.raises(UnsupportedError, match="A kernel is too large"):
            sample(accelerate(model, "onnxruntime", on_unsupported="error"))
        with pytest.raises(BackendError, match="A kernel is too large"):
            sample(loaded)
    sample(fast)
    assert calls(fast) == (3, 0)


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_a_build_that_fails_in_any_way_means_pytorch_and_a_notice(comfyui, empty_cache, monkeypatch, log, precision):
    def broken(*given):
        raise RuntimeError("No kernel.")

    monkeypatch.setattr(OnnxRuntimeBackend, "build", broken)
    model = format_1.tiny_flux()
    fast = accelerate(model, "onnxruntime", shapes="exact", precision=precision)
    assert torch.equal(format_1.flux_latent(fast), format_1.flux_latent(model))
    assert "No engine could be built" in log.text and "RuntimeError: No kernel." in log.text
