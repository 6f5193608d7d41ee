"""Engines that are cut at attention. Narrow models have too few tokens to be cut, so the limit is lowered."""

import json

import comfy.model_management
import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.load import bundle_engine
from comfyui_tensorrt_anvil.export import cutting
from comfyui_tensorrt_anvil.export.passes import kernel_choice
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime import cut_engine
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.cut_engine import CutEngine
from comfyui_tensorrt_anvil.runtime.cut_program import Attend, RunPiece
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, BundleError
from comfyui_tensorrt_anvil.runtime.program import cuda_graphs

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
from support.adapters import convolutions, kohya, lora_file, norm_diffs, with_lora
from support.controls import controlled, controlnet_for
from support.graphs import program_of
from support.table import BY_ID, CASES


@pytest.fixture(autouse=True)
def always_cut(comfyui, monkeypatch):
    monkeypatch.setenv("ANVIL_ATTENTION", "pytorch")
    monkeypatch.setenv("ANVIL_PRODUCTS", "engine")
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)


@pytest.mark.full
@pytest.mark.parametrize("case", [pytest.param(case, id=case.id) for case in CASES if case.quick])
def test_each_architecture_is_cut_and_matches_pytorch(case, backend):
    model, fast = load(case.kind), engine(case.kind, backend, **case.export)
    assert any(isinstance(step, Attend) for step in program_of(fast).steps)
    assert_same_picture(fast, model, **case.inputs(model))


def test_blocks_share_pieces_and_every_kind_of_weight_takes_a_lora(backend):
    model, fast = load("sdxl"), engine("sdxl", backend)
    program, plan = program_of(fast), fast.engine.bundle.section("plan")
    assert len(program.pieces) < sum(isinstance(step, RunPiece) for step in program.steps)
    assert any(name.startswith("weight/") and "norm" in name for name in plan)
    base = assert_same_picture(fast, model)
    lora = lora_file({**kohya("sdxl"), **convolutions("sdxl"), **norm_diffs("sdxl")})
    assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora)), base)
    assert torch.equal(sample(fast), base)


@pytest.mark.full_on_gpu
@pytest.mark.parametrize("kind", ["flux", pytest.param("sd15", marks=pytest.mark.full)])
def test_both_routes_at_several_sizes_with_a_lora(kind, backend):
    lora = lora_file(kohya(kind))
    model, loaded = with_lora(load(kind), lora), with_lora(engine(kind, backend, **RANGED), lora)
    accelerated = accelerate(model, backend, on_unsupported="error")
    for fast in (loaded, accelerated):
        assert_same_picture(fast, model)
        assert_same_picture(fast, model, width=104, height=136, batch=3, positive=prompt(model, 3, tokens=154))
    assert any(isinstance(step, Attend) for step in program_of(loaded).steps) and share(accelerated) == 1


@pytest.mark.full
def test_a_range_with_and_without_a_controlnet(backend):
    model, fast = load("sd15"), engine("sd15", backend, **RANGED)
    plain = assert_same_picture(fast, model, width=104, height=136)
    assert_differs(
        assert_same_picture(fast, model, width=104, height=136, **controlled(model, controlnet_for(model))), plain
    )


@pytest.mark.full
@pytest.mark.parametrize(("kind", "lora"), [("flux", True), ("flux", False), ("anima", True)])
def test_fp8(backend, kind, lora):
    case = BY_ID[kind]
    model, fast = load(kind), engine(kind, backend, precision="fp8", lora=lora, **case.export)
    assert "program" in fast.engine.bundle.section("plan")
    assert relative_error(sample(fast, **case.inputs(model)), sample(model, **case.inputs(model))) < 0.1


@pytest.mark.gpu
def test_a_sampler_replays_one_cuda_graph_and_gives_its_memory_back(monkeypatch):
    fast, run, seen = engine("sdxl", "tensorrt_rtx"), CutEngine.run, []

    def noting(running, inputs):
        output = run(running, inputs)
        seen.append((running.replays_cuda_graph, running.working_bytes()))
        return output

    sample(fast)
    before = torch.cuda.memory_allocated()
    monkeypatch.setattr(CutEngine, "run", noting)
    sample(fast)
    assert [replays for replays, _ in seen] == [False, True, True] and len({size for _, size in seen}) == 1
    assert torch.cuda.memory_allocated() <= before

    in_a_graph = sample(fast)
    monkeypatch.setattr(cuda_graphs, "_AMPLE_VRAM", 2**50)
    assert torch.equal(sample(fast), in_a_graph) and not any(replays for replays, _ in seen[-3:])


@pytest.mark.gpu
def test_the_halves_of_a_split_batch_take_turns_on_two_cuda_graphs(monkeypatch):
    model, fast, launched = load("sdxl"), engine("sdxl", "tensorrt_rtx"), []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: launched.append(id(graph)) or replay(graph))
    assert_same_picture(fast, model, batch=2, steps=4)
    first, second = launched[0], launched[2]
    assert first != second and launched == [first, first, second, second, first, first, second]


@pytest.mark.gpu
@pytest.mark.parametrize("work", [kernel_choice.ATTENTION, kernel_choice.MATMULS], ids=["attention", "products"])
def test_the_choice_is_measured_once(monkeypatch, empty_cache, work):
    monkeypatch.delenv(work.variable)
    opened = open_backend("tensorrt_rtx", comfy.model_management.get_torch_device(), folders.cache())
    choice = kernel_choice.pytorch_is_faster(work, opened, torch.float16, folders.cache())
    (file,) = empty_cache.glob("*.timings")
    assert all(0 < each < 1000 for each in json.loads(folders.cache().read(file.name)).values())
    folders.cache().write(file.name, json.dumps({"engine": 1 if choice else 3, "pytorch": 2}).encode())
    assert kernel_choice.pytorch_is_faster(work, opened, torch.float16, folders.cache()) != choice


def test_an_engine_that_must_stream_leaves_room_for_its_copies_and_grows_when_it_can(monkeypatch):
    monkeypatch.setattr(bundle_engine, "_WAVERING_BYTES", 2**10)
    fast = engine("flux", "onnxruntime")
    sample(fast)
    loaded = fast.engine
    size, least, staging = loaded.size_bytes, loaded._least_bytes, loaded._staging_bytes
    assert max(each.nbytes for each in loaded.bundle.section("bound").values()) < staging < size - least - 2**12
    assert [loaded._bytes_within(room) for room in (size, size - 1, 0)] == [size, size - 1 - staging, least]
    monkeypatch.setattr(loaded.resident, "streamed_bytes", size - least)
    rooms = (0, least + staging + 2**9, least + staging + 2**11, size)
    assert list(map(loaded._is_worth_placing_again, rooms)) == [False, False, True, True]


def test_a_cut_engine_that_does_not_match_pytorch_is_built_whole(monkeypatch, log):
    monkeypatch.setattr(cut_engine, "attend", lambda query, *others: query)
    fast = engine("sdxl", "onnxruntime", filename_prefix=unique("whole"))
    assert "program" not in fast.engine.bundle.section("plan")
    assert (
        "cut at attention, the engine failed, so it is built without. The new engine does not match PyTorch" in log.text
    )
    assert_same_picture(fast, load("sdxl"))


def test_the_setting_keeps_an_engine_whole_and_a_wrong_one_is_named(monkeypatch):
    monkeypatch.setenv("ANVIL_ATTENTION", "engine")
    assert "program" not in engine("sdxl", "onnxruntime").engine.bundle.section("plan")
    monkeypatch.setenv("ANVIL_ATTENTION", "sage")
    with pytest.raises(AnvilError, match=r"ANVIL_ATTENTION is 'sage'.*auto, engine or pytorch"):
        engine("sdxl", "onnxruntime")


@pytest.mark.parametrize(
    "text",
    [
        "[",
        '{"inputs": [], "steps": []}',
        '{"inputs": [], "steps": [{"piece": 0, "inputs": ["x"], "outputs": ["y"]}]}',
        '{"inputs": ["x"], "steps": [{"piece": 99, "inputs": ["x"], "outputs": ["y"]}]}',
        '{"inputs": ["x"], "steps": [{"inputs": ["x"], "outputs": ["y"], "scale": null}]}',
    ],
)
def test_a_damaged_program_is_refused(text):
    bundle = open_bundle(engine("sdxl", "onnxruntime").engine.bundle.path)
    sections = {name: bundle.section(name) for name in ("plan", "bound", "model")}
    sections["plan"]["program"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    path = write_bundle(bundle.path.with_name(unique("damaged") + ".bundle"), bundle.manifest, sections).path
    with pytest.raises(BundleError, match="damaged"):
        run_node("AnvilLoad", engine_name=folders.engine_name(path))
    path.unlink()
