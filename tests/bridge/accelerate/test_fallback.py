"""The first-use check, what the node says, and living beside other nodes."""

import copy
import re
import time

import comfy.samplers
import onnx
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.accelerate.timings import Timings
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, UnsupportedError

from support import (
    accelerate,
    assert_matches,
    assert_same_picture,
    engine,
    load,
    prompt,
    reasons,
    restart,
    sample,
    share,
    slow,
)
from support.networks import on_engines, traces_and_builds

HOUR = 3600
FAILED_CHECK, MEASURED = "cannot run with its", " ms with pytorch"


def at_one_size(model, backend, **settings):
    """These tests start from nothing, and static shapes are quicker to trace."""
    return accelerate(model, backend, shapes="exact", **settings)


@pytest.fixture
def spoil(backend, empty_cache, log, monkeypatch):
    """Leaves valid engines in the cache that subtract where they should add, for one class of block."""

    def run(model, block):
        builder = OnnxRuntimeBackend if backend == "onnxruntime" else TensorRTBackend
        build = builder.build

        def build_wrongly(own, graph, *others):
            parsed = onnx.load_from_string(graph)
            if re.findall(r"Tracing ([\w ]+)", log.text)[-1] == block:
                for node in [node for node in parsed.graph.node if node.op_type == "Add"][-1:]:
                    node.op_type = "Sub"
            return build(own, parsed.SerializeToString(), *others)

        with monkeypatch.context() as patch:
            patch.setattr(builder, "build", build_wrongly)
            sample(at_one_size(model, backend), steps=1)
        restart()
        log.clear()

    monkeypatch.setenv("ANVIL_PRODUCTS", "engine")
    return run


def test_a_wrong_engine_is_caught_once_and_only_its_block_runs_in_pytorch(backend, spoil, log):
    model = load("flux")
    spoil(model, "the single stream block")
    fast = at_one_size(model, backend)
    for seed, is_checked in ((1, True), (3, False)):
        assert_same_picture(fast, model, positive=prompt(model, seed))
        assert re.search(r"single stream block\. Its engines differ from PyTorch by .*Try another", reasons(fast))
        assert share(fast) < 1 and (FAILED_CHECK in log.text) == is_checked
        assert log.text.count("single stream block runs in PyTorch") == 1
        if backend == "onnxruntime":  # on a GPU, a narrow block's engines may be slower
            assert "double stream block" not in reasons(fast)
            assert f"{share(fast):.0%} of the blocks' work ran on engines" in log.text
        assert any(reasons(fast) in said and "on engines" in said for said in log.messages)
        log.clear()
        fast = at_one_size(model, backend)  # as when ComfyUI runs the node again


def test_a_wrong_engine_stops_the_prompt_if_asked_and_leaves_the_model_whole(backend, spoil):
    model = load("flux")
    expected = sample(model)
    spoil(model, "the single stream block")
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=r"single stream block.*differ from PyTorch.*on_unsupported"):
            sample(at_one_size(model, backend, on_unsupported="error"))
    assert not any("forward" in vars(module) for module in model.model.modules())
    assert_matches(sample(model), expected, model)


def test_a_damaged_plan_is_built_again(backend, empty_cache, log):
    model = load("flux")
    sample(at_one_size(model, backend, on_unsupported="error"), steps=1)
    for plan in empty_cache.glob("*.plan"):
        plan.write_bytes(plan.read_bytes()[:-100])
    restart()
    log.clear()
    on_engines(at_one_size(model, backend, on_unsupported="error"), model)
    assert "is damaged" in log.text and traces_and_builds(log)[1] > 0


def test_another_version_of_the_backend_builds_again(comfyui, empty_cache, log, monkeypatch):
    model = load("flux")
    sample(at_one_size(model, "onnxruntime"), steps=1)
    _, builds = traces_and_builds(log)
    restart()
    monkeypatch.setattr("onnxruntime.__version__", "99.0.0")
    on_engines(at_one_size(model, "onnxruntime"), model)
    assert traces_and_builds(log)[1] == builds > 0


def test_a_lora_that_overflows_is_named_and_not_held_against_the_engines(backend, empty_cache):
    model = load("flux")
    fast = at_one_size(model, backend)
    spoiled, key = fast.clone(), "diffusion_model.double_blocks.0.img_mlp.2.bias"
    spoiled.add_patches({key: (torch.full(model.model_state_dict()[key].shape, torch.nan),)})
    sample(spoiled, steps=1)
    assert re.search(r"NaN or infinite values in PyTorch too.*LoRA", reasons(spoiled))
    assert_same_picture(fast, model)
    assert "NaN" not in reasons(fast) and (share(fast) == 1 or "times as long" in reasons(fast))


def test_the_report_has_the_share_the_speed_up_and_the_backend(backend, log):
    model = load("flux")
    fast = accelerate(model, backend, on_unsupported="error")
    on_engines(fast, model)
    (said,) = [each for each in log.messages if "of the blocks' work" in each]
    found = re.search(r"100% of the blocks' work ran on engines, which measured ([\d.]+)x PyTorch's speed, (.+)", said)
    assert float(found[1]) > 0 and not reasons(fast)
    assert ("TensorRT" in found[2]) == (backend != "onnxruntime")


@pytest.mark.parametrize("kind", [slow("sd15"), "flux"])
def test_by_default_only_speed_keeps_a_block_in_pytorch_and_the_source_is_untouched(kind, backend, log):
    model = load(kind)
    before, attributes = sample(model), [set(vars(module)) for module in model.model.modules()]
    fast = accelerate(model, backend)
    assert_matches(sample(fast), before, model)
    others = re.sub(r"In PyTorch: [\w, ]+\. PyTorch is faster.*?times as long\.", "", reasons(fast))
    assert not others.strip() and (share(fast) == 1) == (not reasons(fast))
    assert share(fast) == 1 or backend != "onnxruntime"
    log.clear()
    assert_matches(sample(model), before, model)  # on a GPU, PyTorch's first run differs from later ones
    assert "Anvil" not in log.text and (model.wrappers, model.callbacks) == ({}, {})
    assert [set(vars(module)) for module in model.model.modules()] == attributes


@pytest.fixture
def wait(monkeypatch):
    """Moves the date on by some seconds."""
    now, waited = time.time, []
    monkeypatch.setattr(time, "time", lambda: now() + sum(waited))
    return waited.append


def test_timings_outlast_a_restart_but_not_a_month(backend, empty_cache, log, wait):
    model = load("flux")
    for seconds, measures in ((0, True), (0, False), (30 * 24 * HOUR, True)):
        wait(seconds)
        restart()
        log.clear()
        on_engines(at_one_size(model, backend, on_unsupported="error"), model, steps=1)
        assert (MEASURED in log.text) == measures


@pytest.mark.parametrize(("samples", "is_trusted"), [([1.01, 1.0, 1.5], True), ([3.0, 1.0, 2.0], False)])
def test_timings_from_a_busy_gpu_are_soon_forgotten(comfyui, empty_cache, wait, samples, is_trusted):
    Timings("0" * 20, folders.cache()).record({"pytorch": [2.0, 2.0, 2.0], "engines": samples})
    assert Timings("0" * 20, folders.cache()).seconds == {"pytorch": 2.0, "engines": 1.0}
    wait(HOUR)
    assert bool(Timings("0" * 20, folders.cache()).seconds) == is_trusted


def test_an_engine_passes_through(comfyui):
    loaded = engine("sd15", "onnxruntime")
    assert accelerate(loaded, "auto") is loaded


def test_a_second_node_replaces_the_first(comfyui):
    model = load("flux")
    first = accelerate(model, "onnxruntime")
    on_engines(accelerate(first, "onnxruntime"), model)
    assert share(first) == 0


@pytest.mark.parametrize("setting", ["on_unsupported", "shapes"])
def test_an_unknown_setting_is_refused_with_the_choices(comfyui, setting):
    with pytest.raises(AnvilError, match=rf"{setting} is 'other'. Choose (pytorch or error|any or exact)"):
        accelerate(load("flux"), "onnxruntime", **{setting: "other"})


def copying_the_options(model):
    def after_cfg(args):
        options = copy.deepcopy(args["model_options"])
        return comfy.samplers.calc_cond_batch(args["model"], [args["cond"]], args["input"], args["sigma"], options)[0]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(after_cfg)
    return model


def test_a_pack_may_copy_the_samplers_options_whole(backend):
    model = load("flux")
    on_engines(copying_the_options(accelerate(model, backend, on_unsupported="error")), copying_the_options(model))


def test_an_earlier_wrapper_may_name_its_arguments(backend):
    def by_name(executor, x, t, c_concat, c_crossattn, control, transformer_options, **others):
        return executor(x=x, t=t, c_crossattn=c_crossattn, transformer_options=transformer_options, **others)

    model = load("flux").clone()
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "mine", by_name)
    on_engines(accelerate(model, backend, on_unsupported="error"), model)
