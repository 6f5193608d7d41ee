"""Plans for each series of RTX cards, built without a GPU."""

from types import SimpleNamespace

import comfy.sd
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.image_weights import INTERPOLATORS, UPSCALERS
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae, vae_metadata
from comfyui_tensorrt_anvil.bridge import folders, settings
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX, TURING, load_library
from comfyui_tensorrt_anvil.runtime.errors import BackendError

from support import run_node, slow, slow_except
from support.pictures import interpolate, load_interpolator, load_upscaler, photos, upscale
from support.vaes import accelerate_vae, decode, latents, narrow  # noqa: F401

pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no build for this platform")
pytestmark = pytest.mark.cards

CARDS = {"sm_75": TURING, "sm_86": (8, 6), "sm_89": (8, 9), "sm_120": (12, 0)}


def cannot_run(*tensors):
    raise BackendError("There is no GPU.")


@pytest.fixture(params=["sm_86", slow("sm_75"), slow("sm_89"), slow("sm_120")])
def card(request, comfyui, empty_cache, monkeypatch, log):
    rtx = TensorRTBackend(load_library(RTX), torch.device("cpu"), folders.cache(), CARDS[request.param])
    rtx.is_capturable = False
    rtx.load = lambda *plan: SimpleNamespace(launcher=lambda *shapes: cannot_run, save_kernels=lambda: None)
    monkeypatch.setattr(settings, "open_backend", lambda *given, **named: rtx)
    yield request.param
    said = [record.getMessage() for record in log.get_records("call")]
    failures = [each for each in said if "cannot run with" in each or "runs in PyTorch" in each]
    assert failures and all(each.endswith("There is no GPU.") for each in failures), failures
    assert any(empty_cache.glob("*.plan"))


@pytest.mark.parametrize("kind", slow_except(UPSCALERS, "esrgan", "compact"))
def test_upscalers_build(card, kind):
    fast = run_node("AnvilAccelerateUpscaler", upscale_model=load_upscaler(kind), precision="fp16")
    upscale(fast, photos(1, 32, 48))


@pytest.mark.parametrize("kind", slow_except(INTERPOLATORS, "rife"))
def test_interpolators_build(card, kind):
    model = load_interpolator(kind)
    if kind == "rife":  # FILM in 16 bits takes a CPU minutes
        torch.inference_mode()(model.model.half)()
    interpolate(run_node("AnvilAccelerateInterpolator", interp_model=model), photos(2, 64, 64))


@pytest.mark.parametrize("kind", slow_except(["wan", "wan22", "flux2", "ltx2", "h3"], "wan"))
def test_the_blocks_of_vaes_build(card, kind):
    dtype = torch.float16 if card == "sm_75" or kind == "h3" else torch.bfloat16
    vae = comfy.sd.VAE(sd=random_vae(kind), metadata=vae_metadata(kind), dtype=dtype)
    decode(accelerate_vae(vae, RTX), latents(vae, 1 if kind == "flux2" else 2, *[64 if kind == "ltx2" else 32] * 2))
