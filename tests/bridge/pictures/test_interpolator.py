"""AnvilAccelerateInterpolator, in ComfyUI's own interpolation node."""

import pytest
import torch

from comfyui_tensorrt_anvil.bridge.pictures import interpolator
from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError
from comfyui_tensorrt_anvil.runtime.program.program import Program

from support import restart, run_node, slow
from support.pictures import interpolate, load_interpolator, photos


def accelerated(model, backend, on_unsupported="error"):
    return run_node("AnvilAccelerateInterpolator", interp_model=model, backend=backend, on_unsupported=on_unsupported)


def assert_same_clip(fast, model, images, multiplier):
    actual, expected = interpolate(fast, images, multiplier), interpolate(model, images, multiplier)
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
    assert torch.equal(actual[::multiplier], expected[::multiplier])
    assert (actual - expected).abs().max() < (1e-4 if model.model_dtype() == torch.float32 else 2 / 255)
    assert fast.get_attachment("anvil").report.share == 1


@pytest.mark.parametrize("kind", ["rife", slow("film")])
def test_any_size_and_multiplier_matches_and_multipliers_share_their_engines(kind, backend, empty_cache):
    restart()
    model = load_interpolator(kind)
    fast = accelerated(model, backend)
    assert_same_clip(fast, model, photos(3, 66, 70) * 1.2 - 0.1, 2)
    built = sorted(empty_cache.glob("*.plan"))
    assert_same_clip(fast, model, photos(3, 66, 70), 3)
    assert built and sorted(empty_cache.glob("*.plan")) == built
    assert_same_clip(fast, model, photos(2, 64, 100), 4)
    assert torch.equal(interpolate(fast, photos(1, 64, 64)), photos(1, 64, 64))


def test_a_clip_in_which_the_engines_give_nan_is_made_again_in_pytorch(backend, monkeypatch):
    model, images = load_interpolator("rife"), photos(2, 66, 70)
    fast, strict = accelerated(model, backend, "pytorch"), accelerated(model, backend)
    run = Program.__call__
    for each in (fast, strict):
        interpolate(each, images)  # so that the check has passed
    monkeypatch.setattr(Program, "__call__", lambda *given: run(*given) * torch.nan)
    with pytest.raises(UnsupportedError, match="NaN"):
        interpolate(strict, images)
    assert torch.equal(interpolate(fast, images), interpolate(model, images))


def test_comfyuis_own_loop_takes_over_when_vram_runs_out(backend, monkeypatch):
    def short_of_memory(*given):
        raise torch.OutOfMemoryError
        yield

    monkeypatch.setattr(interpolator, "_new_frames", short_of_memory)
    model, images = load_interpolator("rife"), photos(2, 64, 64)
    fast = accelerated(model, backend, "pytorch")
    assert torch.equal(interpolate(fast, images), interpolate(model, images))
    assert "too little memory" in fast.get_attachment("anvil").report.reasons()


def test_another_packs_model_passes_through(comfyui, log):
    model = object()
    assert accelerated(model, "auto") is model and "passes through" in log.text
