"""Engines that are also cut at their matmuls. Narrow models are too small, so the limit is lowered."""

import json

import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export import cutting
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime import cut_engine
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.cut_program import Attend, json_tensor
from comfyui_tensorrt_anvil.runtime.errors import AnvilError
from comfyui_tensorrt_anvil.runtime.pytorch_steps import multiply

from support import (
    RANGED,
    accelerate,
    assert_differs,
    assert_same_picture,
    engine,
    load,
    prompt,
    run_node,
    sample,
    share,
    unique,
)
from support.adapters import kohya, lora_file, with_lora
from support.controls import controlled, controlnet_for
from support.graphs import products_of, program_of
from support.table import CASES

TRANSFORMERS = ("flux", "sd35_medium", "anima", "wan21_i2v", "auraflow", "qwen_image", "z_image")


@pytest.fixture(autouse=True)
def always_cut(comfyui, monkeypatch):
    monkeypatch.setenv("ANVIL_ATTENTION", "pytorch")
    monkeypatch.setenv("ANVIL_PRODUCTS", "pytorch")
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)


@pytest.mark.full
@pytest.mark.parametrize("case", [pytest.param(case, id=case.id) for case in CASES if case.id in TRANSFORMERS])
def test_each_transformer_is_cut_and_matches_pytorch(case, backend):
    model, fast = load(case.kind), engine(case.kind, backend, **case.export)
    assert products_of(fast)
    assert_same_picture(fast, model, **case.inputs(model))


def test_a_split_result_and_joined_factors_take_a_lora(backend):
    model, fast = load("flux"), engine("flux", backend)
    single = [step for step in products_of(fast) if "single_blocks.0.linear" in step.inputs[step.factors]]
    assert [(step.channels[0] > 0, step.gelu, step.factors) for step in single] == [
        (False, None, 1),
        (True, "tanh", 1),
        (False, None, 2),
    ]
    steps = program_of(fast).steps
    assert isinstance(steps[steps.index(single[1]) - 1], Attend)  # so the MLP's values need no memory during it
    base, lora = assert_same_picture(fast, model), lora_file(kohya("flux"))
    assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora)), base)
    assert torch.equal(sample(fast), base)


@pytest.mark.full
def test_fixed_weights(backend):
    fast = engine("flux", backend, lora=False)
    assert products_of(fast)
    assert_same_picture(fast, load("flux"))


@pytest.mark.full
def test_both_routes_at_several_sizes_with_a_lora_and_a_controlnet(backend):
    lora = lora_file(kohya("flux"))
    model, loaded = with_lora(load("flux"), lora), with_lora(engine("flux", backend, **RANGED), lora)
    accelerated, control = accelerate(model, backend, on_unsupported="error"), controlled(model, controlnet_for(model))
    for fast in (loaded, accelerated):
        assert_differs(assert_same_picture(fast, model, **control), assert_same_picture(fast, model))
        assert_same_picture(fast, model, width=104, height=136, batch=3, positive=prompt(model, 3, tokens=154))
    assert products_of(loaded) and share(accelerated) == 1


@pytest.mark.full
def test_fp8_products_and_a_unets_stay_in_the_engine():
    fp8 = engine("flux", "onnxruntime", precision="fp8")
    assert not products_of(fp8) and not products_of(engine("sdxl", "onnxruntime"))
    assert relative_error(sample(fp8), sample(load("flux"))) < 0.1


def test_if_the_products_are_wrong_the_cut_at_attention_is_kept(monkeypatch, log):
    monkeypatch.setattr(cut_engine, "multiply", lambda *given: multiply(*given).neg_())
    fast = engine("flux", "onnxruntime", filename_prefix=unique("attention"))
    assert "cut at its products, the engine failed, so it is built without" in log.text
    assert not products_of(fast)
    assert_same_picture(fast, load("flux"))


def test_autocast_does_not_reach_the_steps():
    loaded = engine("flux", "onnxruntime")
    expected = sample(loaded)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(sample(loaded), expected) < 0.05


@pytest.mark.parametrize(
    "change",
    [{"channels": [0, 10**6]}, {"factors": 9}, {"gelu": "fast"}, {"dtype": "int8"}, {"shape": [10**6, 3]}, {"axes": 2}],
)
def test_a_damaged_product_is_refused(change):
    bundle = open_bundle(engine("flux", "onnxruntime").engine.bundle.path)
    sections = {name: bundle.section(name) for name in ("plan", "bound", "model")}
    program = json.loads(sections["plan"]["program"].numpy().tobytes())
    next(step for step in program["steps"] if "factors" in step).update(change)
    sections["plan"]["program"] = json_tensor(program)
    path = write_bundle(bundle.path.with_name(unique("damaged") + ".bundle"), bundle.manifest, sections).path
    with pytest.raises(AnvilError, match=r"is damaged|product with a matrix of"):
        sample(run_node("AnvilLoad", engine_name=folders.engine_name(path)))
    path.unlink()
