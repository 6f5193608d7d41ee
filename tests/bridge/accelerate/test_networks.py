"""Networks for which nothing is written in arch/."""

from types import SimpleNamespace

import comfy.model_management
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.quantized_weights import FORMS
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.accelerate import accelerator
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX, TURING, load_library
from comfyui_tensorrt_anvil.runtime.errors import BackendError

from support import accelerate, load, reasons, sample, slow, slow_except
from support.networks import NETWORKS, load_quantized, on_engines, small

CARDS = {"sm_75": TURING, "sm_86": (8, 6), "sm_89": (8, 9), "sm_120": (12, 0)}
# Its attention's windows depend on the values of a tensor.
LEAST_SHARE = {"seedvr2": 0.85}


@pytest.mark.parametrize(
    "name", slow_except(NETWORKS, "h3", "ltxv", "krea2", "chroma", "hunyuan_video15", "hidream", "seedvr2")
)
def test_each_network_runs_on_engines_and_matches(name, backend):
    network = NETWORKS[name]
    if not network.available():
        pytest.skip("needs a newer ComfyUI")
    model = network.load()
    fast = accelerate(model, backend, on_unsupported="error")
    on_engines(fast, model, LEAST_SHARE.get(name, 1), steps=2, **network.inputs(model))
    assert bool(reasons(fast)) == (name in LEAST_SHARE)


def cannot_run(*tensors):
    raise BackendError("There is no GPU.")


@pytest.mark.cards
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "name", ["sd15", "int8_convrot", slow("fp8_scaled"), slow("fp8_mixed"), slow("h3"), slow("ltxv")]
)
def test_the_subgraphs_build_for_each_series_of_rtx_cards(comfyui, empty_cache, monkeypatch, log, name, card):
    """With the layers inside them and between them. The quantized forms are Flux's."""
    pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no build for this platform")
    rtx = TensorRTBackend(load_library(RTX), torch.device("cpu"), folders.cache(), CARDS[card])
    rtx.is_capturable = False
    rtx.load = lambda *plan: SimpleNamespace(launcher=lambda *shapes: cannot_run, save_kernels=lambda: None)
    monkeypatch.setattr(accelerator, "backend_for", lambda *given: rtx)
    monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda device: rtx.takes_fp8)
    network = NETWORKS.get(name)
    if network and not network.available():
        pytest.skip("needs a newer ComfyUI")
    model = load_quantized("flux", name) if name in FORMS else load(network.kind if network else name)
    fast = accelerate(model, RTX, precision="fp16" if card == "sm_75" or name == "sd15" else "bf16")
    sample(fast, **(network.inputs(model) if network else small(model)) | {"steps": 1})
    failures = [said for said in log.messages if "cannot run with" in said or "runs in PyTorch" in said]
    assert failures and all(said.endswith("There is no GPU.") for said in failures), failures
    assert any(empty_cache.glob("*.plan"))
