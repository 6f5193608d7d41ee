"""A build that fails, and a call that an engine's profile covers but that it fails to run."""

import pytest
import torch

from comfyui_tensorrt_anvil.bridge.accelerate.fp8 import in_fp8
from comfyui_tensorrt_anvil.runtime.errors import BackendError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.ort_backend import OnnxRuntimeBackend, OnnxRuntimeEngine

from support import RANGED, accelerate, assert_same_picture, engine, format_1, load, reasons, sample, share


def test_it_runs_in_pytorch_or_stops_and_the_next_sampler_tries_again(comfyui, monkeypatch):
    model, loaded, attempts = load("sd15"), engine("sd15", "onnxruntime", **RANGED), []
    fast = accelerate(model, "onnxruntime")
    sample(fast)

    def faulty(running, inputs):
        attempts.append(running)
        raise BackendError("A kernel is too large.")

    with monkeypatch.context() as patching:
        for method in ("run", "run_all"):
            patching.setattr(OnnxRuntimeEngine, method, faulty)
        assert_same_picture(fast, model)
        assert share(fast) == 0 and "A kernel is too large." in reasons(fast)
        in_three_steps = len(attempts)
        sample(fast, steps=1)
        assert len(attempts) == 2 * in_three_steps > 0
        with pytest.raises(UnsupportedError, match="A kernel is too large"):
            sample(accelerate(model, "onnxruntime", on_unsupported="error"))
        with pytest.raises(BackendError, match="A kernel is too large"):
            sample(loaded)
    sample(fast)
    assert share(fast) == 1


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_a_build_that_fails_in_any_way_means_pytorch_and_a_notice(comfyui, empty_cache, monkeypatch, log, precision):
    def broken(*given):
        raise RuntimeError("No kernel.")

    monkeypatch.setattr(OnnxRuntimeBackend, "build", broken)
    model = format_1.tiny_flux()
    fast = accelerate(model, "onnxruntime", shapes="exact", precision=precision)
    plain = in_fp8(model) if precision == "fp8" else model
    assert torch.equal(format_1.flux_latent(fast), format_1.flux_latent(plain))
    assert share(fast) == 0 and "RuntimeError No kernel." in reasons(fast) and "Building" in log.text
    log.clear()
    format_1.flux_latent(fast)
    assert share(fast) == 0 and "Building" not in log.text
    with pytest.raises(UnsupportedError, match=r"No kernel.*`on_unsupported`"):
        format_1.flux_latent(accelerate(model, "onnxruntime", precision=precision, on_unsupported="error"))
