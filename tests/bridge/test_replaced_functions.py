"""Another pack's replacement of a plain function is neither ignored by an engine nor built into one."""

import functools
import pkgutil

import pytest

from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import (
    TOLERANCE,
    VISIBLE,
    assert_differs,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    load,
    run_node,
    sample,
)
from support.vaes import accelerate_vae, assert_on_engine_and_same, decode, export_vae, latents, load_vae, vae_error

APPLY_CONTROL = "comfy.ldm.modules.diffusionmodules.openaimodel.apply_control"
TRACED = [
    ("sd15", APPLY_CONTROL),
    ("sd15", "comfy.ldm.modules.attention.optimized_attention"),
    ("sd15", "torch.nn.functional.scaled_dot_product_attention"),
    ("flux", "comfy.ldm.flux.layers.apply_mod"),
]


def halve(monkeypatch, path):
    original = pkgutil.resolve_name(path)
    monkeypatch.setattr(path, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs) / 2))


def refusal(path):
    return pytest.raises(UnsupportedError, match=f"{path} as replaced by {__name__}.*restart ComfyUI")


@pytest.mark.parametrize(("kind", "path"), TRACED)
def test_a_replacement_after_the_export_stops_the_engine_until_it_is_undone(kind, path, backend, monkeypatch):
    fast = engine(kind, backend)
    sample(fast)
    with monkeypatch.context() as pack, refusal(path):
        halve(pack, path)
        sample(fast)
    assert_same_picture(fast, load(kind))


@pytest.mark.full_on_gpu
def test_a_replacement_before_the_export_is_refused_and_leaves_nothing_behind(backend, monkeypatch, empty_cache):
    model = load("sd15")
    with monkeypatch.context() as pack, refusal(APPLY_CONTROL):
        halve(pack, APPLY_CONTROL)
        export(model, backend)
    assert_same_picture(engine("sd15", backend), model)


def test_a_replacement_in_the_middle_of_a_sampler_stops_it(backend, monkeypatch):
    def replace(given):
        halve(monkeypatch, APPLY_CONTROL)
        return given["denoised"]

    fast = engine("sd15", backend).clone()
    fast.set_model_sampler_post_cfg_function(replace)
    with refusal(APPLY_CONTROL):
        sample(fast)


def test_a_replacement_that_runs_outside_the_engine_is_followed(backend, monkeypatch):
    model = load("flux")
    plain = sample(model)
    with monkeypatch.context() as pack:
        rope = pkgutil.resolve_name("comfy.ldm.flux.layers.rope")
        pack.setattr("comfy.ldm.flux.layers.rope", lambda *args: rope(*args) * 2)
        fast = run_node("AnvilLoad", engine_name=export(model, backend))
        assert_differs(assert_same_picture(fast, model), plain)
    assert_matches(sample(fast), plain, model)


def test_a_replacement_that_the_network_never_reaches_is_allowed(backend, monkeypatch):
    for path in ("comfy.samplers.sampling_function", "comfy.ldm.flux.layers.apply_mod"):
        halve(monkeypatch, path)
    assert_same_picture(engine("sd15", backend), load("sd15"))


def test_a_vae_calls_the_replacement_and_is_not_exported(backend, monkeypatch, log):
    vae, path = load_vae("sd"), "torch.nn.functional.interpolate"
    fast, samples = accelerate_vae(vae, backend), latents(vae, 1, 64, 64)
    with monkeypatch.context() as pack:
        halve(pack, path)
        replaced = decode(fast, samples)
        assert vae_error(replaced, decode(vae, samples)) < TOLERANCE[vae.vae_dtype] and "block by block" in log.text
        with refusal(path):
            export_vae(vae, backend, "replaced")
    assert vae_error(assert_on_engine_and_same(decode, fast, vae, samples), replaced) > VISIBLE
