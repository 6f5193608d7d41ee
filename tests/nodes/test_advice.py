"""Each test does what a message says, as a user would, and must get PyTorch's picture."""

import re

import comfy.controlnet
import comfy.model_sampling
import comfy.utils
import nodes
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export import validate
from comfyui_tensorrt_anvil.export.passes import lowering
from comfyui_tensorrt_anvil.export.trace import network
from comfyui_tensorrt_anvil.runtime.program import stored

from support import (
    RANGED,
    SIDE,
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    checkpoint,
    engine,
    export,
    legacy_plans,
    load,
    load_file,
    message_of,
    model_folder,
    node_outputs,
    prompt,
    run_node,
    sample,
    share,
    slow,
    unique,
)
from support.adapters import convolutions, kohya, lora_file, with_lora
from support.controls import controlled, controlnet_for
from support.legacy_plans import installed, onnx_plan, original_loader, reforge_loader
from support.limits import linux_only, ram_left
from support.table import noise, svd_clip

pytestmark = pytest.mark.usefixtures("comfyui")

BACKEND = "onnxruntime"
IN_ITS_PLACE = "put Accelerate Model in this node's place"
REPLACE = "replace Load Engine with the checkpoint's loader followed by Accelerate Model"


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


@pytest.mark.full
def test_export_engine_in_the_place_of_an_earlier_packs_exporter(monkeypatch):
    """As on a machine where the backend that auto chooses cannot build this model."""
    model, sizes = load("sd15"), {"batch_size_opt": 1, "height_opt": 64, "width_opt": 64, "context_opt": 1}
    with monkeypatch.context() as patch:
        patch.setitem(validate._ALLOWANCE, torch.float32, 0)
        inputs = {"model": model, "filename_prefix": "a", "num_video_frames": 1, **sizes}
        message = message_of(node_outputs, "STATIC_TRT_MODEL_CONVERSION", **inputs)
    assert re.search(r"another backend.*use Export Engine in its place\.$", message)
    name = new_export_node(model, width=64, height=64, backend=BACKEND, precision="fp32")
    assert_same_picture(original_loader(name, "sd1.x"), model, width=64, height=64)


@pytest.mark.full
def test_a_network_that_export_does_not_know():
    message = message_of(export, model := load("pixart"), BACKEND)
    assert IN_ITS_PLACE in message and "comfy." not in message and "PixArtMS" not in message
    assert_same_picture(accelerate(model, BACKEND, on_unsupported="error"), model, width=320, height=256)


@pytest.mark.full
@pytest.mark.parametrize(
    ("owner", "name", "lacking", "cause"),
    [
        (network._NetworkTracer, "run", lambda tracer: 1 / 0, "could not be exported"),
        (lowering, "_FORMS", {}, "which a bundle cannot hold"),
    ],
    ids=["tracing fails", "an unknown operation"],
)
def test_a_network_that_no_bundle_can_hold(owner, name, lacking, cause, monkeypatch, empty_cache):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lacking)
        patch.setattr(stored, "_OF_ATEN", ())
        message = message_of(export, load("sd15"), BACKEND, width=80)
    assert cause in message and IN_ITS_PLACE in message
    assert_accelerate_takes()


@pytest.mark.full
def test_a_checkpoint_that_an_earlier_packs_loader_cannot_find():
    path = save(random_checkpoint("sd15", 31), model_folder("diffusion_models") / f"{unique('gone')}.safetensors")
    model, lora = load_file(path), lora_file(convolutions("sd15"))
    name, expected = export(model, BACKEND), sample(with_lora(model, lora))
    path.rename(path.with_suffix(".away"))
    message = message_of(sample, with_lora(original_loader(name, "sd1.x"), lora))
    assert "load the engine with Load Engine, and give its model input that model" in message
    assert_matches(sample(with_lora(run_node("AnvilLoad", engine_name=name, model=model), lora)), expected, model)


@pytest.mark.full
def test_a_lora_that_overflows():
    fast, model, lora = engine("sd15", BACKEND), load("sd15"), lora_file(kohya("sd15"))
    assert "Lower the strength" in message_of(sample, with_lora(fast, lora, 1e30))
    assert_same_picture(with_lora(fast, lora), with_lora(model, lora))


@pytest.mark.parametrize(
    ("kind", "wrong", "advice", "right"),
    [
        ("sd15", {"min_width": 256}, "Set min_width so that the range includes 128", {"min_width": 128}),
        ("sd15", {"backend": "tensorrt_rtx"}, "export with backend 'onnxruntime'", {"backend": "onnxruntime"}),
        slow("sd15", {"frames": 5}, "Set it to 1.", {"frames": 1}),
        slow("sd15", {"max_batch_size": 1}, "or tune for a value within it", {"batch_size": 1}),
        slow("sd15", {"precision": "bf16"}, "Set precision to auto", {"precision": "auto"}),
        slow("sd15", {"precision": "fp8"}, "Set precision to auto", {"precision": "auto"}),
        slow("flux", {"precision": "int8"}, "Set it to auto", {"precision": "auto"}),
        slow("auraflow", {"controlnet": True}, "Turn controlnet off", {"controlnet": False}),
        slow("sd15", {"filename_prefix": "a?"}, "Remove it", {"filename_prefix": "a"}),
        slow("sd15", {"filename_prefix": "../a"}, "such as 'sdxl/portraits'", {"filename_prefix": "sdxl/portraits"}),
        slow("sd15", {"width": 8192, "height": 8192}, "Choose a smaller size", {"width": SIDE, "height": SIDE}),
    ],
)
def test_a_setting_of_export(kind, wrong, advice, right):
    model, settings = load(kind), {"backend": BACKEND, **wrong}
    assert advice in message_of(export, model, **settings)
    assert_same_picture(loaded(export(model, **settings | right)), model)


@linux_only
@pytest.mark.full
def test_a_size_at_which_ram_runs_out():
    fast, model = engine("sd15", BACKEND, **RANGED), load("sd15")
    expected = assert_same_picture(fast, model)
    with ram_left(2**29):
        assert "use a smaller size or batch" in message_of(sample, fast, 1280, 1280)
        assert_matches(sample(fast), expected, model)


@pytest.mark.full
@pytest.mark.parametrize("node", ["AnvilExport", "AnvilLoad"])
def test_an_engine_where_the_checkpoint_belongs(node):
    def use(given):
        return (
            loaded(export(given, BACKEND)) if node == "AnvilExport" else run_node(node, engine_name=name, model=given)
        )

    name = export(model := load("sd15"), BACKEND)
    assert "Connect the checkpoint's loader" in message_of(use, loaded(name))
    assert_same_picture(use(model), model)


@pytest.mark.full
def test_a_lora_or_another_checkpoint_on_loads_model_input(log):
    name, lora = export(model := load("sd15"), BACKEND), lora_file(kohya("sd15"))
    message = message_of(run_node, "AnvilLoad", engine_name=name, model=load("sd15", seed=1))
    assert f"give its model input {checkpoint('sd15').name}" in message
    fast = run_node("AnvilLoad", engine_name=name, model=with_lora(model, lora))
    assert "belong after Load Engine" in log.text
    assert_same_picture(with_lora(fast, lora), with_lora(model, lora))


@pytest.mark.full
def test_another_packs_sampling_class_before_export():
    class Halved(comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.EPS):
        def calculate_input(self, sigma, noise):
            return noise / 2

    def halved(model):
        (model := model.clone()).add_object_patch("model_sampling", Halved())
        return model

    message = message_of(export, halved(load("sd15")), BACKEND)
    assert f"Move the node that sets it to after Load Engine, or {IN_ITS_PLACE}" in message
    assert_same_picture(halved(engine("sd15", BACKEND)), halved(load("sd15")))
    assert_same_picture(accelerate(halved(load("sd15")), BACKEND), halved(load("sd15")))


@pytest.mark.full
def test_a_node_that_writes_to_a_weight_behind_load():
    def brightened(model):
        comfy.utils.copy_to_param(model.model.diffusion_model, "out.2.bias", torch.ones(4))
        return model

    assert "put that node before Export Engine or Accelerate Model" in message_of(brightened, engine("sd15", BACKEND))
    model = brightened(load("sd15"))
    assert_same_picture(loaded(export(model, BACKEND)), model)
    assert_same_picture(accelerate(model, BACKEND), model)


@pytest.mark.full
def test_a_merge_that_reads_a_weight_which_the_file_did_not_keep():
    def merged(model):
        return run_node("ModelMergeSimple", model1=load("sd15", seed=1), model2=model, ratio=0.5)

    model = with_lora(load("sd15"), lora_file(convolutions("sd15")))
    assert "Export again with lora on" in message_of(merged, loaded(export(model, BACKEND, lora=False)))
    assert_same_picture(merged(loaded(export(model, BACKEND, lora=True))), merged(model))


@pytest.mark.full
def test_a_reference_method_that_no_engine_contains():
    def call(method):
        values = {"reference_latents": [noise(1, 16, 8, 8)], "reference_latents_method": method}
        return {"positive": prompt(model, 1, **values), "negative": prompt(model, 2, **values)}

    fast, model = engine("flux", BACKEND), load("flux")
    assert "Choose another method" in message_of(sample, fast, **call("index_timestep_zero"))
    assert_same_picture(fast, model, **call("index"))


@pytest.mark.full
def test_an_earlier_packs_file_as_the_wrong_type():
    name, model = installed(onnx_plan("sd15", cells=16)), legacy_plans.load("sd15")
    assert "Choose the model_type that it was exported from" in message_of(original_loader, name, "sdxl_base")
    for fast in (original_loader(name, "sd1.x"), reforge_loader(name, "SD15")):
        assert_same_picture(fast, model, positive=prompt(model, 1), negative=prompt(model, 2))


@pytest.mark.full
@pytest.mark.parametrize("lacking", ["a LoRA", "a shorter prompt"])
def test_what_an_earlier_packs_file_lacks_a_new_one_from_its_exporter_has(lacking):
    model, lora, folder = load("sd15"), lora_file(kohya("sd15")), unique("again")

    def picture(given):
        if lacking == "a LoRA":
            return sample(with_lora(given, lora))
        return sample(given, positive=prompt(model, 1, 100), cfg=1.0)

    old = installed(onnx_plan("sd15", rows=4, cells=16, tokens=154))
    assert "Export the checkpoint again" in message_of(picture, original_loader(old, "sd1.x"))
    sizes = {"batch_size_opt": 2, "height_opt": SIDE, "width_opt": SIDE, "context_opt": 1, "num_video_frames": 1}
    node_outputs("STATIC_TRT_MODEL_CONVERSION", model=model, filename_prefix=f"tensorrt/{folder}/a", **sizes)
    (new,) = (name for name in folders.engine_names((".engine",)) if folder in name)
    assert_matches(picture(original_loader(new, "sd1.x")), picture(model), model)


@pytest.mark.full
def test_a_clip_of_another_length():
    call = svd_clip(3)(model := load("svd"))
    message = message_of(sample, engine("svd", BACKEND, frames=2, batch_size=1), **call)
    assert_same_picture(loaded(new_export_node(model, **settings_in(message))), model, **call)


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
    assert "give it the checkpoint's loader in place of the engine" in log.text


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
