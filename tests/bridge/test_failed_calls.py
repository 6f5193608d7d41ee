"""A build that fails, and a call that an engine's profile covers but that it fails to run."""

import contextlib

import pytest
import torch

from comfyui_tensorrt_anvil.bridge.accelerate.fp8 import in_fp8
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend, OnnxRuntimeEngine
from comfyui_tensorrt_anvil.runtime.errors import BackendError, UnsupportedError

from support import RANGED, accelerate, assert_same_picture, engine, format_1, load, reasons, sample, share


@contextlib.contextmanager
def failing_engines():
    attempts = []

    def faulty(running, inputs):
        attempts.append(running)
        raise BackendError("A kernel is too large.")

    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(OnnxRuntimeEngine, "run", faulty)
        yield attempts


def test_it_runs_in_pytorch_or_stops_and_the_next_sampler_tries_again(comfyui, empty_cache):
    model = load("flux")
    fast, strict = (accelerate(model, "onnxruntime", on_unsupported=each) for each in ("pytorch", "error"))
    sample(fast), sample(strict)
    with failing_engines():
        assert_same_picture(fast, model)
        assert share(fast) == 0 and "A kernel is too large." in reasons(fast)
        with pytest.raises(UnsupportedError, match="A kernel is too large"):
            sample(strict)
    sample(fast), sample(strict)
    assert share(fast) == share(strict) == 1


def test_a_fault_that_lasts_is_met_once_in_each_of_two_samplers_and_then_no_more(comfyui, empty_cache):
    fast, counts = accelerate(load("flux"), "onnxruntime"), []
    sample(fast)
    for steps in (3, 1, 1):
        with failing_engines() as attempts:
            sample(fast, steps=steps)
        counts.append(len(attempts))
        assert share(fast) == 0 and "A kernel is too large." in reasons(fast)
    assert counts == [2, 4, 0]  # for two kinds of block. The second sampler tries both partitions of each.


def test_load_stops_with_the_backends_words(comfyui):
    loaded = engine("sd15", "onnxruntime", **RANGED)
    with failing_engines(), pytest.raises(BackendError, match="A kernel is too large"):
        sample(loaded)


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
    with pytest.raises(UnsupportedError, match=r"No kernel.*on_unsupported"):
        format_1.flux_latent(accelerate(model, "onnxruntime", precision=precision, on_unsupported="error"))
