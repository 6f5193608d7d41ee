"""Each test does what a message says, as a user would, and must get PyTorch's picture."""

import re

import comfy.controlnet
import nodes
import pytest
import torch

from comfyui_tensorrt_anvil.runtime.errors import AnvilError

from support import (
    SIDE,
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    load,
    node_outputs,
    prompt,
    run_node,
    sample,
    share,
    slow,
)
from support.adapters import kohya, lora_file, with_lora
from support.controls import controlled, controlnet_for
from support.legacy_plans import installed, onnx_plan, original_loader

pytestmark = pytest.mark.usefixtures("comfyui")

BACKEND = "onnxruntime"
REPLACE = "replace Load Engine with the checkpoint's loader followed by Accelerate Model"


def message_of(action, *args, **kwargs):
    with pytest.raises(AnvilError) as raised:
        action(*args, **kwargs)
    return str(raised.value)


def settings_in(message):
    listed = re.search(r"Give Export Engine (.*?), run it, and choose its new file in Load Engine\.", message)[1]
    return {name: value == "on" or int(value) for name, value in re.findall(r"(\w+) = (\w+)", listed)}


def new_export_node(model, **settings):
    """With the defaults that it has when it is added to a workflow."""
    inputs = nodes.NODE_CLASS_MAPPINGS["AnvilExport"].GET_SCHEMA().inputs
    defaults = {each.id: each.default for each in inputs if each.id != "model"}
    return node_outputs("AnvilExport", model=model, **defaults | settings)[1]


def loaded(name):
    return run_node("AnvilLoad", engine_name=name)


def freeu(model):
    return run_node("FreeU", model=model, b1=1.6, b2=1.9, s1=0.2, s2=0.1)


def assert_accelerate_takes(patch=lambda model: model, **settings):
    fast = patch(accelerate(model := load("sd15"), BACKEND))
    assert_same_picture(fast, patch(model), **settings)
    assert share(fast) == 1


CALLS = {
    "wider": lambda model: {"width": 192},
    "lower": lambda model: {"height": 64},
    "longer prompt": lambda model: {"positive": prompt(model, 1, 1078), "negative": prompt(model, 2, 1078)},
    "controlnet": lambda model: controlled(model, controlnet_for(model)),
}


@pytest.mark.parametrize("case", ["wider", *map(slow, list(CALLS)[1:])])
def test_a_call_outside_the_engines_range(case):
    call = CALLS[case](model := load("sd15"))
    message = message_of(sample, engine("sd15", BACKEND), **call)
    for export_node in (new_export_node, lambda model, **settings: export(model, BACKEND, **settings)):
        assert_same_picture(loaded(export_node(model, **settings_in(message))), model, **call)
    assert REPLACE in message
    assert_accelerate_takes(**call)


@pytest.mark.full
def test_an_earlier_packs_loader_is_sent_to_a_node_that_has_the_settings():
    message = message_of(sample, original_loader(installed(onnx_plan("sd15", cells=16)), "sd1.x"), width=192)
    name = new_export_node(model := load("sd15"), **settings_in(message))
    assert_same_picture(original_loader(name, "sd1.x"), model, width=192)


def test_an_earlier_packs_exporter_is_not_told_to_set_what_it_lacks():
    broken = with_lora(load("sd15"), lora_file(kohya("sd15")), 1e30)
    sizes = {"batch_size_opt": 1, "height_opt": SIDE, "width_opt": SIDE, "context_opt": 1, "num_video_frames": 1}
    message = message_of(node_outputs, "STATIC_TRT_MODEL_CONVERSION", model=broken, filename_prefix="a", **sizes)
    assert re.search(r"precision.*This node lacks that setting, so use Export Engine in its place\.$", message)


def test_a_patch_behind_load():
    fast = engine("sd15", BACKEND)
    assert f"Remove it, or {REPLACE}" in message_of(sample, freeu(fast))
    assert_same_picture(fast, load("sd15"))
    assert_accelerate_takes(freeu)


@pytest.mark.full
def test_a_patch_before_export():
    message = message_of(export, freeu(model := load("sd15")), BACKEND)
    assert "Take it out of the MODEL that goes to this node, or put Accelerate Model in this node's place" in message
    assert_same_picture(engine("sd15", BACKEND), model)
    assert_same_picture(accelerate(freeu(model), BACKEND), freeu(model))


@pytest.mark.full
def test_accelerate_that_was_told_to_stop():
    model = load("sd15")
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: None):
        message = message_of(sample, accelerate(model, BACKEND, on_unsupported="error"))
        assert message.endswith("Set on_unsupported to pytorch to run it in PyTorch.")
        assert_same_picture(accelerate(model, BACKEND, on_unsupported="pytorch"), model)


def test_accelerate_behind_load_says_where_it_belongs(log):
    accelerate(engine("sd15", BACKEND), BACKEND)
    assert REPLACE in log.text


@pytest.mark.full
def test_a_control_lora_behind_load():
    fast, model = engine("sd15", BACKEND, controlnet=True), load("sd15")
    message = message_of(sample, fast, **controlled(fast, comfy.controlnet.ControlLora({})))
    assert f"Use a full ControlNet, or {REPLACE}" in message
    assert_same_picture(fast, model, **controlled(model, controlnet_for(model)))


@pytest.mark.full
def test_a_lora_behind_an_engine_that_takes_none():
    name, model = lora_file(kohya("sd15")), load("sd15")
    message = message_of(with_lora, engine("sd15", BACKEND, lora=False), name)
    assert "Turn lora on in Export Engine, or put the LoRA before that node" in message
    expected = sample(with_lora(model, name))
    assert_matches(sample(with_lora(engine("sd15", BACKEND, lora=True), name)), expected, model)
    assert_matches(sample(loaded(export(with_lora(model, name), BACKEND, lora=False))), expected, model)


@pytest.mark.full
def test_a_node_that_no_file_can_hold(log):
    def rescaled(model):
        return run_node("RescaleCFG", model=model, multiplier=1.0)

    fast = loaded(export(rescaled(model := load("sd15")), BACKEND))
    assert "add that node again after the loader" in log.text
    assert_differs(assert_same_picture(rescaled(fast), rescaled(model), cfg=9.0), sample(fast, cfg=9.0))
