"""Changes made directly to a network's layers and weights, around ComfyUI's patch lists, are noticed."""

import contextlib

import comfy.model_management
import pytest
import torch

from comfyui_tensorrt_anvil.bridge.guards import ModuleWatch
from comfyui_tensorrt_anvil.export.meta_model import blueprint_of, borrowing, weights_of
from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import (
    accelerate,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    load,
    sample,
    share,
    slow,
)


def test_a_replaced_method_is_noticed_if_its_class_inherits_it_or_gained_it_lately():
    class Layer(torch.nn.SiLU):
        pass

    network = torch.nn.Sequential(Layer())
    watch = ModuleWatch(blueprint_of(network))
    assert not watch.changes(network)
    Layer.late = lambda layer: 1
    network[0].forward = network[0].late = lambda *inputs: 2
    assert watch.changes(network) == ["the replaced method 'forward' of '0'", "the replaced method 'late' of '0'"]


@pytest.mark.parametrize("key", ["weight", "running_mean"])
def test_an_attribute_that_hides_a_weight_is_noticed(key):
    network = torch.nn.Sequential(torch.nn.BatchNorm2d(2))
    watch, found = ModuleWatch(blueprint_of(network)), []
    assert not watch.changes(network)
    with watch.checked_after(network, found.extend):
        vars(network[0])[key] = torch.zeros(2)
    assert found == [f"the attribute that hides '{key}' of '0'"]


@pytest.mark.parametrize(
    ("layer", "key", "value", "expected"),
    [
        (0, "bias", torch.nn.Parameter(torch.ones(2)), ["the added weight 'bias' of '0'"]),
        (1, "running_mean", torch.ones(2), ["the added weight 'running_mean' of '1'"]),
        (2, "size", torch.nn.Parameter(torch.ones(2)), ["the added weight 'size' of '2'"]),
        (2, "align_corners", True, ["the setting align_corners = True of '2'"]),
        (2, "size", abs, ["the setting size = <built-in function abs> of '2'"]),
        (2, "bias", torch.ones(2), ["the setting bias = tensor([1., 1.]) of '2'"]),
        (2, "size", torch.ones(2), []),  # as a cache is filled
    ],
)
def test_what_a_layer_gains_where_it_had_none_is_noticed(layer, key, value, expected):
    network = torch.nn.Sequential(
        torch.nn.Linear(2, 2, bias=False), torch.nn.InstanceNorm2d(2), torch.nn.Upsample(scale_factor=2)
    )
    network[2].bias = None  # a plain attribute, as under dynamic VRAM
    watch, found = ModuleWatch(blueprint_of(network)), []
    assert not watch.changes(network)
    with watch.checked_after(network, found.extend):
        setattr(network[layer], key, value)
    assert found == expected


@pytest.mark.parametrize(
    ("layer", "change"), [("to_v", "added weight 'bias'"), ("to_out.0", r"(removal of|calls for a weight) '\S+bias'")]
)
def test_a_bias_that_was_added_or_removed_is_not_lost(layer, change, comfyui):
    model = load("sd15")
    fast = accelerate(model, "onnxruntime", on_unsupported="error")
    sample(fast)
    layer = model.model.diffusion_model.get_submodule(f"input_blocks.1.1.transformer_blocks.0.attn1.{layer}")
    layer.bias = torch.nn.Parameter(torch.linspace(-5, 5, layer.out_features)) if layer.bias is None else None
    assert_same_picture(fast, model)
    assert share(fast) == 1
    with pytest.raises(UnsupportedError, match=change):
        export(model, "onnxruntime")


@pytest.mark.parametrize("bias", [None, torch.nn.Parameter(torch.ones(4))])
def test_load_stops_at_a_weight_that_was_removed_or_replaced(bias, comfyui):
    fast = engine("sd15", "onnxruntime")
    layer = fast.model.diffusion_model.out[2]
    own, layer.bias = layer.bias, bias
    with pytest.raises(UnsupportedError, match=r"the change to 'out\.2\.bias'"):
        sample(fast)
    comfy.model_management.unload_all_models()
    layer.bias = own
    assert_same_picture(fast, load("sd15"))


each_change_to_a_layer = pytest.mark.parametrize(
    ("kind", "path", "key", "value", "change"),
    [
        ("sd15", "out.2", "bias", torch.nn.Parameter(torch.ones(4)), r"the change to 'out\.2\.bias'"),
        ("sd15", "out.2", "weight_function", [torch.neg], r"the weight_function of 'out\.2'"),
        ("sd3", "", "pos_embed", torch.ones(4), "the change to 'pos_embed'"),  # a buffer
    ],
)


@each_change_to_a_layer
@pytest.mark.parametrize("first_call", [0, 1])
def test_load_stops_at_a_change_that_lasts_for_one_call(comfyui, kind, path, key, value, change, first_call):
    def wrapper(apply_model, args):
        with pytest.MonkeyPatch.context() as patch:
            if len(done) >= first_call:
                patch.setattr(layer, key, value)
            done.append(apply_model(args["input"], args["timestep"], **args["c"]))
        return done[-1]

    fast, done = engine(kind, "onnxruntime"), []
    layer = fast.model.diffusion_model.get_submodule(path)
    fast.set_model_unet_function_wrapper(wrapper)
    with pytest.raises(UnsupportedError, match=change):
        sample(fast)
    assert len(done) == first_call


@pytest.mark.parametrize("change", ["appended", "reloaded and replaced", "deleted"])
def test_placeholders_are_watched_at_each_call(change):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2))
    network[0].bias_function = []
    watch, found = ModuleWatch(blueprint_of(network), weights_of(network).items()), []
    assert not watch.changes(network)
    with contextlib.ExitStack() as loaded, watch.checked_after(network, found.extend):
        if change == "appended":
            network[0].bias_function.append(torch.neg)
        elif change == "deleted":
            del network[0].bias
        else:
            loaded.enter_context(borrowing(network, lambda name: torch.ones(2)))
            network[0].bias = torch.nn.Parameter(torch.ones(2))
    assert found == ["the bias_function of '0'" if change == "appended" else "the change to '0.bias'"]


@each_change_to_a_layer
def test_load_stops_at_a_change_to_a_loaded_engines_layer_even_after_unloading(comfyui, kind, path, key, value, change):
    fast = engine(kind, "onnxruntime")
    sample(fast)
    setattr(fast.model.diffusion_model.get_submodule(path), key, value)
    comfy.model_management.unload_all_models()
    with pytest.raises(UnsupportedError, match=change):
        sample(fast)


def test_a_method_is_noticed_after_the_modules_were_compared_anew_during_a_call(comfyui):
    def wrapper(apply_model, args):
        seen.append(args)
        if len(seen) == 2:
            network.img_in._harmless = True  # as dynamic VRAM's own attributes are
        if len(seen) == 3:
            network.forward_orig = lambda *inputs, **named: -type(network).forward_orig(network, *inputs, **named)
        try:
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            vars(network).pop("forward_orig", None)

    model, seen = load("flux"), []
    network = model.model.diffusion_model
    model.set_model_unet_function_wrapper(wrapper)
    fast = accelerate(model, "onnxruntime")
    actual = sample(fast)
    seen.clear()
    assert_matches(actual, sample(model), model)
    assert share(fast) == 1

    loaded = engine("flux", "onnxruntime")
    network = loaded.model.diffusion_model
    loaded.set_model_unet_function_wrapper(wrapper)
    seen.clear()
    with pytest.raises(UnsupportedError, match="the replaced method 'forward_orig'"):
        sample(loaded)
    assert len(seen) == 3


@pytest.mark.parametrize("unloads", [False, True])
@pytest.mark.parametrize(("kind", "section"), [("sd3", "bound"), slow("anima", "bound"), slow("anima", "outside")])
def test_load_runs_again_once_a_replaced_weight_is_put_back(comfyui, kind, section, unloads):
    fast = engine(kind, "onnxruntime")
    expected = sample(fast)
    path, _, key = next(iter(fast.engine.bundle.section(section))).rpartition(".")
    layer = fast.model.diffusion_model.get_submodule(path)
    own = getattr(layer, key)
    setattr(layer, key, torch.nn.Parameter(torch.ones(4)) if key in layer._parameters else torch.ones(4))
    with pytest.raises(UnsupportedError, match=f"the change to '{path}.?{key}'"):
        sample(fast)
    if unloads:
        comfy.model_management.unload_all_models()
    setattr(layer, key, own)
    assert torch.equal(sample(fast), expected)
