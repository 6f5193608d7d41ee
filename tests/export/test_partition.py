"""Attention and matmuls run inside the engines or between them, and the picture is the same."""

import json

import comfy.model_management
import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.passes import kernel_choice
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.errors import AnvilError

from support import RANGED, assert_differs, assert_same_picture, engine, load, prompt, sample
from support.adapters import convolutions, kohya, lora_file, norm_diffs, with_lora
from support.controls import controlled, controlnet_for
from support.graphs import PARTITIONS, choose_partition, holes_of, program_of
from support.table import BY_ID, CASES

WITH_HOLES = ["attention", "matmuls"]


@pytest.fixture(params=PARTITIONS)
def partition(request, comfyui, monkeypatch):
    choose_partition(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("kind", ["flux", pytest.param("sd15", marks=pytest.mark.full_on_gpu)])
def test_each_partition_matches_at_two_sizes_with_a_lora_and_a_controlnet(partition, kind, backend):
    model, fast = load(kind), engine(kind, backend, **RANGED)
    assert holes_of(fast) == PARTITIONS[partition]
    lora = lora_file({**kohya(kind), **norm_diffs(kind), **convolutions(kind)})
    base, patched = assert_same_picture(fast, model), (with_lora(fast, lora), with_lora(model, lora))
    assert_differs(assert_same_picture(*patched), base)
    assert_same_picture(*patched, width=104, height=136, batch=2, positive=prompt(model, 3, tokens=154), steps=2)
    assert_differs(assert_same_picture(fast, model, **controlled(model, controlnet_for(model))), base)
    assert torch.equal(sample(fast), base)


@pytest.mark.full
@pytest.mark.parametrize("partition", WITH_HOLES, indirect=True)
@pytest.mark.parametrize("case", [pytest.param(case, id=case.id) for case in CASES if case.quick])
def test_each_architecture_matches_pytorch(partition, case, backend):
    model, fast = load(case.kind), engine(case.kind, backend, **case.export)
    assert holes_of(fast) == PARTITIONS[partition]
    assert_same_picture(fast, model, **case.inputs(model))


@pytest.mark.parametrize("partition", ["attention"], indirect=True)
def test_equal_blocks_share_their_engines(partition):
    program = program_of(engine("sd15", "onnxruntime", **RANGED))
    assert len(program.subgraphs) < sum(isinstance(step.op, int) for step in program.steps)


@pytest.mark.parametrize("partition", ["matmuls"], indirect=True)
@pytest.mark.parametrize("kind", ["flux", pytest.param("anima", marks=pytest.mark.full)])
@pytest.mark.full_on_gpu
def test_fp8_matmuls_stay_inside_the_engines(partition, kind, backend):
    case = BY_ID[kind]
    model, fast = load(kind), engine(kind, backend, precision="fp8", **case.export)
    assert holes_of(fast) == PARTITIONS[partition]  # the layers before and after the blocks are not in fp8
    assert relative_error(sample(fast, **case.inputs(model)), sample(model, **case.inputs(model))) < 0.1


@pytest.mark.parametrize("partition", ["matmuls"], indirect=True)
def test_autocast_does_not_reach_the_steps(partition):
    loaded = engine("flux", "onnxruntime", **RANGED)
    expected = sample(loaded)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(sample(loaded), expected) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("work", [kernel_choice.ATTENTION, kernel_choice.MATMULS], ids=["attention", "matmuls"])
def test_the_choice_is_measured_once(comfyui, monkeypatch, empty_cache, work):
    monkeypatch.delenv(work.variable, raising=False)
    opened = open_backend("tensorrt_rtx", comfy.model_management.get_torch_device(), folders.cache())
    choice = kernel_choice.pytorch_is_faster(work, opened, torch.float16, folders.cache())
    (file,) = empty_cache.glob("*.timings")
    assert all(0 < each < 1000 for each in json.loads(folders.cache().read(file.name)).values())
    folders.cache().write(file.name, json.dumps({"engine": 1 if choice else 3, "pytorch": 2}).encode())
    assert kernel_choice.pytorch_is_faster(work, opened, torch.float16, folders.cache()) != choice


@pytest.mark.parametrize("variable", ["ANVIL_ATTENTION", "ANVIL_PRODUCTS"])
def test_a_wrong_setting_is_named(comfyui, monkeypatch, variable):
    monkeypatch.setenv(variable, "sage")
    with pytest.raises(AnvilError, match=rf"{variable} is 'sage'.*auto, engine or pytorch"):
        engine("flux", "onnxruntime")
