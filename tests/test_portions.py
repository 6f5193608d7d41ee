"""Calls that an engine gets in smaller portions than its profile allows."""

import pytest

from comfyui_tensorrt_anvil.bridge import live_engines
from comfyui_tensorrt_anvil.runtime.errors import BackendError, LaunchError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.ort_backend import OnnxRuntimeEngine
from comfyui_tensorrt_anvil.runtime.portions import Portions
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size

from support import RANGED, accelerate, assert_same_picture, calls, engine, load, sample, unique


@pytest.mark.parametrize(("least", "expected"), [(1, [7, 4, 2, 1]), (3, [7, 4, 3])])
def test_rows_are_halved_down_to_the_profiles_fewest_and_only_at_that_size(least, expected):
    size, portions = Size(7, 512, 512, 77), Portions()
    profile, tried = Profile(*(size._replace(rows=end) for end in (least, 4, 7))), [7]
    while portions.reduce(profile, size, tried[-1]):
        tried.append(portions.most_rows(profile, size))
    assert tried == expected and portions.most_rows(profile, size._replace(width=256)) == 7


@pytest.fixture
def launching_at_most(monkeypatch):
    """A backend with such a fault. The list gets the rows of each attempt."""
    run, attempts = OnnxRuntimeEngine.run, []

    def limit(most, error=LaunchError):
        def faulty(running, inputs):
            attempts.append(len(inputs["x"]))
            if attempts[-1] > most:
                raise error("A kernel is too large.")
            return run(running, inputs)

        monkeypatch.setattr(OnnxRuntimeEngine, "run", faulty)
        return attempts

    return limit


@pytest.mark.parametrize("route", ["load", "accelerate"])
def test_a_batch_that_does_not_launch_runs_in_halves_and_is_not_tried_again(comfyui, route, launching_at_most, log):
    model = load("sd15")
    fast = engine("sd15", "onnxruntime", **RANGED) if route == "load" else accelerate(model, "onnxruntime")
    sample(fast)
    attempts = launching_at_most(3)
    for _ in range(2):
        assert_same_picture(fast, model, batch=2, steps=2)
    assert attempts == [4] + [2] * 8
    assert log.text.count("could not launch a batch at 128x128, so it takes at most 2 rows") == 1


@pytest.mark.parametrize("route", ["load", "accelerate"])
def test_an_engine_that_is_built_for_such_a_batch_is_kept(comfyui, route, launching_at_most, empty_cache):
    live_engines.unload_live_engines()
    model, attempts = load("sd15"), launching_at_most(3)
    if route == "load":
        fast = engine("sd15", "onnxruntime", filename_prefix=unique("batch"), min_batch_size=1, batch_size=4)
    else:
        fast = accelerate(model, "onnxruntime", on_unsupported="error")
    assert_same_picture(fast, model, batch=2, steps=2)
    assert attempts[-5:] == [4, 2, 2, 2, 2] and 4 in attempts[:-5]


def test_an_engine_that_cannot_start_in_a_call_leaves_that_size_to_pytorch(comfyui, launching_at_most):
    model = load("sd15")
    fast = accelerate(model, "onnxruntime")
    sample(fast)
    attempts = launching_at_most(0, BackendError)
    assert_same_picture(fast, model)
    assert attempts == [2] and calls(fast) == (0, 3)


def test_a_size_that_does_not_launch_at_all_runs_in_pytorch_or_stops(comfyui, launching_at_most, log):
    model, loaded = load("sd15"), engine("sd15", "onnxruntime", **RANGED)
    fast = accelerate(model, "onnxruntime")
    sample(fast)
    attempts = launching_at_most(0)
    assert_same_picture(fast, model)
    assert attempts == [2, 1] and calls(fast) == (0, 3)
    assert log.text.count("The engine failed at 128x128. A kernel is too large.") == 1
    with pytest.raises(UnsupportedError, match="A kernel is too large"):
        sample(accelerate(model, "onnxruntime", on_unsupported="error"))
    with pytest.raises(LaunchError):
        sample(loaded)
    launching_at_most(1)
    sample(fast)
    assert calls(fast) == (3, 0)
