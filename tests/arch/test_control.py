"""ControlNet and T2I-Adapter residuals, on both routes."""

import comfy.controlnet
import comfy.model_management
import pytest
import torch

from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import (
    RANGED,
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    engine,
    load,
    sample,
    share,
)
from support.adapters import lora_file, with_lora
from support.controls import Residuals, controlled, controlnet_for, sd35_controlnet_for, t2i_adapter_for


@pytest.fixture(params=["load", "accelerate"])
def speed_up(request, backend):
    if request.param == "load":
        return lambda kind, model: engine(kind, backend, **RANGED)
    return lambda kind, model: accelerate(model, backend, on_unsupported="error")


@pytest.mark.parametrize(
    "kind", ["sd15", pytest.param("sdxl", marks=pytest.mark.full), pytest.param("flux", marks=pytest.mark.full)]
)
def test_a_controlnet_for_all_or_some_of_the_steps(kind, speed_up):
    model = load(kind)
    fast, control, plain = speed_up(kind, model), controlnet_for(model), sample(model)
    always = assert_same_picture(fast, model, **controlled(model, control))
    late = assert_same_picture(fast, model, **controlled(model, control, start=0.2))
    assert_differs(always, late)
    assert_differs(late, plain)
    assert not fast.get_attachment("anvil") or share(fast) == 1


@pytest.mark.parametrize("layer", ["x_embedder.proj", "y_embedder.mlp.2"])
@pytest.mark.full_on_gpu
def test_an_sd35_controlnet_gets_the_embedder_that_it_copies(layer, backend):
    model, fast = load("sd35_medium"), engine("sd35_medium", backend, controlnet=True)
    lora = lora_file({f"diffusion_model.{layer}.diff_b": torch.linspace(-2, 2, 128)})
    pictures = []
    for ours, theirs in ((fast, model), (with_lora(fast, lora), with_lora(model, lora))):
        # One each, so that neither finds the other's copy.
        controls = [controlled(model, sd35_controlnet_for(model, layer.startswith("y"))) for _ in range(2)]
        pictures.append(sample(ours, **controls[0]))
        assert_matches(pictures[-1], sample(theirs, **controls[1]), model)
    assert_differs(*pictures)
    assert_differs(pictures[0], sample(model))


def test_a_t2i_adapter(speed_up):
    model = load("sd15")
    picture = assert_same_picture(speed_up("sd15", model), model, **controlled(model, t2i_adapter_for(model)))
    assert_differs(picture, sample(model))


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("sd15", {"input": [None, (128, 13, 17), None]}),
        ("sd15", {"middle": [(256, 7, 9)], "output": [(128, 7, 9), None]}),
        pytest.param("flux", {"input": [None, (63, 256)]}, marks=pytest.mark.full_on_gpu),
        pytest.param("flux", {"output": [(40, 256)]}, marks=pytest.mark.full_on_gpu),
    ],
)
def test_partial_lists_at_an_odd_size_in_a_split_batch(kind, shapes, speed_up):
    model, size = load(kind), {"width": 136, "height": 104, "batch": 3, "steps": 2}
    picture = assert_same_picture(speed_up(kind, model), model, **size, **controlled(model, Residuals(shapes)))
    assert_differs(picture, sample(model, **size))


@pytest.mark.full_on_gpu
def test_a_controlnet_needs_no_other_engines(backend, empty_cache, log):
    model = load("flux")
    fast = accelerate(model, backend, on_unsupported="error")
    sample(fast)
    log.clear()
    assert_same_picture(fast, model, **controlled(model, controlnet_for(model), start=0.5))
    assert share(fast) == 1 and "Building" not in log.text  # its own blocks run on the model's engines


def test_an_engine_without_control_inputs_names_the_setting(backend):
    model = load("sd15")
    with pytest.raises(UnsupportedError, match=r"ControlNet.*controlnet = on"):
        sample(engine("sd15", backend), **controlled(model, controlnet_for(model)))


def test_a_residual_for_another_model_is_refused_by_name(backend):
    model = load("sd15")
    with pytest.raises(UnsupportedError, match=r"control_middle_0' has shape \[1, 99, 8, 8\].*\[2, 256, 8, 8\]"):
        sample(engine("sd15", backend, **RANGED), **controlled(model, Residuals({"middle": [(99, 8, 8)]})))


def test_a_control_lora_is_refused_by_an_engine_that_has_no_weights_to_lend(comfyui):
    fast = engine("sd15", "onnxruntime", **RANGED)
    with pytest.raises(UnsupportedError, match="Control-LoRA"):
        sample(fast, **controlled(fast, comfy.controlnet.ControlLora({})))
