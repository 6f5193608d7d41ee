"""Layers between the engines, whose operands the engines prepare."""

import comfy.model_management
import pytest
import torch

from comfyui_tensorrt_anvil.export.trace import decompositions, holes
from comfyui_tensorrt_anvil.export.validate import relative_error

from support import accelerate, assert_differs, load, reasons, restart, run_node, sample, share, slow
from support.adapters import convolutions, kohya, lora_file, with_lora
from support.networks import NETWORKS, flat, load_quantized, on_engines, small

FURTHER = 1.25  # times as far from the unrounded result as ComfyUI is


@pytest.fixture(autouse=True)
def between(comfyui, monkeypatch):
    monkeypatch.setenv("ANVIL_PRODUCTS", "pytorch")
    restart()
    yield
    restart()


def spy(monkeypatch, name):
    calls, hole = [], getattr(holes, name)
    monkeypatch.setattr(holes, name, lambda *args: calls.append(args[-1]) or hole(*args))
    return calls


def assert_as_near(backend, kind, model, change=lambda each: each, **settings):
    fast = change(accelerate(model, backend, on_unsupported="error"))
    exact = change(run_node("ModelComputeDtype", model=load(kind), dtype="fp32"))
    actual, own, expected = (flat(sample(each, **settings)) for each in (fast, change(model), exact))
    assert share(fast) == 1, reasons(fast)
    assert relative_error(actual, expected) <= FURTHER * relative_error(own, expected)
    return actual


@pytest.mark.parametrize("form", ["fp8_mixed", slow("fp8_scaled")])
def test_fp8_rows_come_rounded_also_with_input_scales_and_a_lora(form, backend, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda device: True)  # a CPU can, slowly
    model, calls, name = load_quantized("flux", form), spy(monkeypatch, "fp8_linear"), lora_file(kohya("flux"))
    plain = assert_as_near(backend, "flux", model, **small(model))
    assert calls
    assert_differs(assert_as_near(backend, "flux", model, lambda each: with_lora(each, name), **small(model)), plain)


@pytest.mark.parametrize(("kind", "activation"), [("flux", "gelu_tanh"), ("h3", "swiglu"), slow("wan", "gelu_tanh")])
def test_an_int8_layer_applies_the_activation_before_it(kind, activation, backend, monkeypatch):
    model, calls = load_quantized(kind, "int8_convrot"), spy(monkeypatch, "activated_linear")
    assert_as_near(backend, kind, model, **(NETWORKS[kind].inputs(model) if kind == "h3" else small(model)))
    assert set(calls) == {activation}


@pytest.mark.parametrize("kind", ["z_image", slow("flux"), slow("h3")])
def test_rope_may_be_left_to_comfy_kitchen(kind, backend, monkeypatch):
    asked = []
    monkeypatch.setattr(decompositions, "has_kitchen_kernels", lambda device: asked.append(device) or True)
    model = load(kind)
    inputs = NETWORKS[kind].inputs(model) if kind == "h3" else small(model)
    on_engines(accelerate(model, backend, on_unsupported="error"), model, **inputs)
    assert asked


def test_convolutions_get_their_channels_last_also_with_a_lora(backend):
    model, name = load("sd15"), lora_file(convolutions("sd15"))
    fast = accelerate(model, backend, on_unsupported="error")
    plain = on_engines(fast, model, **small(model))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        patched = on_engines(with_lora(fast, name), with_lora(model, name), **small(model))
    assert_differs(patched, plain)
    assert any(each.name == "aten::conv2d" and not each.input_shapes[2] for each in profile.events())  # without a bias
