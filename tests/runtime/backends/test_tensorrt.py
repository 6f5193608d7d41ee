"""TensorRT itself: plans without a GPU, and streams, graphs, memory and caches with one."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import comfy.model_management
import onnx
import psutil
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.build import FIXED, REFIT, input_weights
from comfyui_tensorrt_anvil.export.tracing import obtain_graph
from comfyui_tensorrt_anvil.runtime import build_apart
from comfyui_tensorrt_anvil.runtime.backends.choice import flavours_for, install_command, open_backend
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_graph import for_tensorrt
from comfyui_tensorrt_anvil.runtime.backends.trt_library import load_library
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.cache import DiskCache
from comfyui_tensorrt_anvil.runtime.engine import PieceJob, ShapeRange, Zeros
from comfyui_tensorrt_anvil.runtime.errors import BackendError
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import assert_same_picture, engine, export, load, run_node, sample
from support.graphs import spec_for, true_weights
from support.table import CASES

pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no build for this platform")

SHAPES = {name: ShapeRange((1, 256), (4, 256), (64, 256)) for name in ("x", "extra")}


def small_graph(operator="Relu"):
    """operator(x @ weight + extra)"""
    shapes = {"x": ["rows", 256], "extra": ["rows", 256], "weight": [256, 256], "output": ["rows", 256]}
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name, shape in shapes.items()
    )
    steps = [
        ("MatMul", ["x", "weight"], "product"),
        ("Add", ["product", "extra"], "sum"),
        (operator, ["sum"], "output"),
    ]
    graph = helper.make_graph(
        [helper.make_node(op, given, [made]) for op, given, made in steps], "small", inputs, [output]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10).SerializeToString()


WEIGHT = (torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) / 16).half()


@pytest.fixture
def rtx(tmp_path):
    return TensorRTBackend(
        load_library("tensorrt_rtx"), comfy.model_management.get_torch_device(), DiskCache(tmp_path, 10**9)
    )


@pytest.fixture
def small_engine(rtx):
    loaded = rtx.load(rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, ["weight"], ignore_progress), "small")
    yield loaded
    loaded.close()


def assert_computes(loaded, rows, weight=WEIGHT, extra=True):
    x, more = torch.randn(2, rows, 256, device="cuda").half()
    output = loaded.run({"x": x, "extra": more if extra else Zeros((rows, 256))})
    torch.testing.assert_close(output, (x @ weight.cuda() + more * extra).relu(), atol=0.02, rtol=0.01)
    return output


@pytest.mark.parametrize("case", [pytest.param(case, id=case.id) for case in CASES if case.quick])
def test_a_real_plan_builds_for_each_architecture(comfyui, rtx, case):
    model = load(case.kind)
    dtype = model.model.model_config.supported_inference_dtypes[0]
    spec = spec_for(model, dtype, **case.export)
    graph, weights, seen = (
        obtain_graph(spec, rtx.max_opset, folders.cache(), ignore_progress),
        true_weights(model, spec),
        [],
    )
    # As AnvilExport places them, though without a GPU none can be marked refittable.
    in_plan = (graph.input_names() & weights.keys()) - input_weights(spec, REFIT, rtx)
    constants = {name: weights[name] for name in in_plan}
    plan = rtx.build(graph.onnx, spec.shape_ranges(), constants, (), seen.append)
    assert plan["engine"].nbytes > sum(constants[name].nbytes for name in constants if name.endswith("weight")) + 2**14
    assert seen == sorted(seen) and 0 < seen[-1] <= 1


def test_with_lora_off_a_gated_layers_matrix_stays_out_of_the_plan(comfyui, rtx):
    spec = spec_for(load("sd15"), torch.float16)
    gated = {name for name in spec.weights if name.endswith("ff.net.0.proj.weight")}
    assert gated and gated <= input_weights(spec, FIXED, rtx)


def test_a_failed_parse_and_a_failed_build_show_tensorrts_own_words(rtx):
    with pytest.raises(BackendError, match=r"(?s)could not read the ONNX graph.*NoSuchOperator"):
        rtx.build(small_graph("NoSuchOperator"), SHAPES, {"weight": WEIGHT}, (), ignore_progress)
    with pytest.raises(BackendError, match=r"(?s)could not build the engine.*Error Code.*extra"):
        rtx.build(small_graph(), {"x": SHAPES["x"]}, {"weight": WEIGHT}, (), ignore_progress)


@pytest.fixture
def with_room(monkeypatch):
    monkeypatch.setattr(build_apart, "processes_that_fit", lambda *given: 2)
    children = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) == children


def pieces_of(*operators, constants=None):
    tuned = [dict.fromkeys(SHAPES, (4, 256))]
    return [PieceJob(small_graph(each), SHAPES, constants or {}, (), tuned, each) for each in operators]


def test_pieces_are_built_in_as_many_processes_as_fit_and_come_back_in_order(rtx, with_room, monkeypatch):
    seen, at_once, before = [], set(), set(psutil.Process().children())

    def note(fraction):
        seen.append(fraction)
        at_once.add(len(set(psutil.Process().children()) - before))

    plans = rtx.build_pieces(pieces_of("Relu", "Tanh", "Relu"), note)
    found = [[name in plan["engine"].numpy().tobytes() for name in (b"Relu", b"Tanh")] for plan in plans]
    assert found == [[True, False], [False, True], [True, False]]
    assert seen == sorted(seen) and 0 < seen[-1] <= 1 and max(at_once) == 2
    monkeypatch.setattr(build_apart, "processes_that_fit", lambda *given: 1)
    assert rtx.build_pieces(pieces_of("Relu", "Tanh"), ignore_progress) is None


def test_a_pieces_constants_reach_its_process(rtx, with_room):
    (weightless,) = rtx.build_pieces(pieces_of("Relu"), ignore_progress)
    constants = {"weight": torch.cat([WEIGHT, WEIGHT])[256:].T}
    for plan in rtx.build_pieces(pieces_of("Relu", "Tanh", constants=constants), ignore_progress):
        assert plan["engine"].nbytes > weightless["engine"].nbytes + WEIGHT.nbytes / 2


def test_a_process_ends_when_comfyui_is_killed(rtx):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stand_in:
        common = {**build_apart._common_settings("tensorrt_rtx", rtx.device, rtx.cache), "parent": stand_in.pid}
        with build_apart._started(*pieces_of("Relu"), common, rtx.cache.folder) as (folder, process):
            stand_in.kill()
            assert process.wait() == 1 and not (folder / build_apart.PLAN).exists()
            assert b"Traceback" not in (folder / "log").read_bytes()  # a crash has that exit code too


def test_a_piece_that_fails_in_its_process_is_left_to_this_one_with_the_cause(rtx, with_room, log):
    assert rtx.build_pieces(pieces_of("Relu", "NoSuchOperator"), ignore_progress) is None
    assert re.search(r"(?s)one after another.*ended with code 1.*NoSuchOperator", log.text)


def test_cancel_ends_the_processes_and_leaves_no_file(rtx, with_room, tmp_path):
    def cancel(fraction):
        assert len(list(tmp_path.glob("*.partial"))) == 2
        raise comfy.model_management.InterruptProcessingException

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        rtx.build_pieces(pieces_of("Relu", "Tanh"), cancel)
    assert not list(tmp_path.iterdir())


def test_a_success_on_another_thread_leaves_a_failure_its_message(rtx):
    library = rtx.library
    library.logger.log(library.trt.ILogger.ERROR, "the cause")
    with ThreadPoolExecutor() as pool:
        pool.submit(library.check, True, "succeed").result()
    with pytest.raises(BackendError, match="Its message: the cause"):
        library.check(None, "build")


def test_a_transposed_matrix_is_read_in_place_unless_it_is_a_constant():
    values = {"x": torch.randn(1, 3, 8), "weight": torch.randn(5, 8)}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in values.items()]
    nodes = [
        helper.make_node("Transpose", ["weight"], ["matrix"], perm=[1, 0]),
        helper.make_node("MatMul", ["x", "matrix"], ["output"]),
    ]
    output = helper.make_tensor_value_info("output", TensorProto.FLOAT, [1, 3, 5])
    graph = helper.make_model(helper.make_graph(nodes, "linear", inputs, [output])).SerializeToString()
    changed, kept = (
        onnx.load_from_string(for_tensorrt(graph, each, is_rtx=True)) for each in ({}, {"weight": values["weight"]})
    )
    (result,) = ReferenceEvaluator(changed).run(None, {name: value.numpy() for name, value in values.items()})
    torch.testing.assert_close(torch.from_numpy(result), values["x"] @ values["weight"].T)
    classic = onnx.load_from_string(for_tensorrt(graph, {}, is_rtx=False))
    assert [each.graph.node[-1].op_type for each in (changed, kept, classic)] == ["Einsum", "MatMul", "MatMul"]


@pytest.mark.gpu
def test_tuned_shapes_run_on_their_own_profile_and_refit_with_the_rest(rtx):
    tuned = [dict.fromkeys(SHAPES, (rows, 256)) for rows in (4, 8)]
    loaded = rtx.load(rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, ["weight"], ignore_progress, tuned), "tuned")
    assert loaded.input_shapes() == SHAPES
    for weight in (WEIGHT, -WEIGHT):
        loaded.refit({"weight": weight})
        for rows, profile in ((4, 0), (4, 0), (5, 2), (8, 1), (8, 1), (1, 2), (4, 0)):
            assert_computes(loaded, rows, weight)
            assert loaded._context.active_optimization_profile == profile
    loaded.close()


@pytest.mark.gpu
def test_an_engine_outlives_the_one_whose_kernels_it_shares_and_runs_no_host_code(rtx, small_engine):
    second = rtx.load(rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, ["weight"], ignore_progress), "small")
    assert second._kernels is small_engine._kernels and not second._runtime.engine_host_code_allowed
    assert_computes(small_engine, 4)
    small_engine.close()
    for rows in (4, 9):
        assert_computes(second, rows)
    second.close()


def test_a_plan_of_another_version_is_refused_with_both_versions(rtx):
    plan = rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, (), ignore_progress)["engine"].clone()
    rtx.library.require_own_version(plan.numpy().data)
    plan[24:28] = torch.tensor([1, 2, 3, 45])
    with pytest.raises(BackendError, match=rf"RTX 1\.2\.3\.45, and this is {rtx.library.version}"):
        rtx.library.deserialize(plan.numpy().data, rtx.device)


@pytest.mark.gpu
def test_a_bare_plan_is_said_to_run_here_only_with_this_version(rtx, tmp_path):
    plan = rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, (), ignore_progress)["engine"].clone()
    file = tmp_path / "vae_decoder_tile_256_21f.rtxplan"
    file.write_bytes(plan.numpy().data)
    assert summarize(file, rtx.device, folders.cache()).runs_here
    plan[24:28] = torch.tensor([1, 2, 3, 45])
    file.write_bytes(plan.numpy().data)
    summary = summarize(file, rtx.device, folders.cache())
    assert not summary.runs_here and f"RTX 1.2.3.45, and this is {rtx.library.version}" in summary.reason


def test_cancel_comes_out_of_a_build(rtx):
    def cancel(fraction):
        raise comfy.model_management.InterruptProcessingException

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, (), cancel)
    assert rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, (), ignore_progress)["engine"].numel() > WEIGHT.nbytes


def test_an_older_release_builds_nothing(rtx, monkeypatch):
    monkeypatch.setattr(rtx.library, "release", (1, 5))
    with pytest.raises(BackendError, match=r"Building needs TensorRT-RTX 1\.6 or later"):
        rtx.build(small_graph(), SHAPES, {"weight": WEIGHT}, (), ignore_progress)


@pytest.mark.gpu
def test_an_older_release_runs_its_bundles_and_an_export_gets_the_command_that_upgrades_it(comfyui, rtx, monkeypatch):
    name, model = export(load("sd15"), "tensorrt_rtx"), load("sd15")
    monkeypatch.setattr(rtx.library, "release", (1, 5))
    assert_same_picture(run_node("AnvilLoad", engine_name=name), model)
    with pytest.raises(BackendError, match=r"(?s)needs TensorRT-RTX 1\.6.*pip install --upgrade .*-libs[>=]=1\.6"):
        export(model, "auto")


def test_auto_prefers_classic_tensorrt_only_on_an_rtx_20_card():
    assert [flavours_for(card)[0] for card in ((7, 5), (8, 6), (12, 0))] == ["tensorrt", "tensorrt_rtx", "tensorrt_rtx"]


def test_tensorrt_without_a_gpu_is_refused(rtx):
    with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
        open_backend("tensorrt_rtx", torch.device("cpu"), rtx.cache)


def test_gpus_that_a_release_cannot_run_are_refused_and_hopper_gets_the_release_that_can(rtx):
    rtx.library.require_support((8, 9))
    for capability in ((6, 1), (10, 0)):
        with pytest.raises(BackendError, match="does not support compute capability"):
            rtx.library.require_support(capability)
    assert install_command("tensorrt_rtx", (9, 0)).endswith('==1.6.*"')


@pytest.mark.gpu
def test_auto_takes_tensorrt_and_a_missing_flavour_prints_its_install_command(rtx):
    assert open_backend("auto", rtx.device, rtx.cache).built_with.backend == "tensorrt_rtx"
    with pytest.raises(BackendError, match=r'-m pip install --upgrade "tensorrt-cu12>=10.15"'):
        open_backend("tensorrt", rtx.device, rtx.cache)


@pytest.mark.gpu
def test_repeated_shapes_replay_a_cuda_graph_and_outputs_are_not_overwritten(small_engine):
    for rows, extra, replays in [
        (4, True, False),
        (4, True, True),
        (4, True, True),
        (9, True, False),
        (9, False, False),
    ]:
        output = assert_computes(small_engine, rows, extra=extra)
        assert small_engine.replays_cuda_graph == replays
    kept = output.clone()
    assert_computes(small_engine, 9, extra=False)
    assert small_engine.replays_cuda_graph and torch.equal(output, kept)
    small_engine.refit({"weight": -WEIGHT})
    for _ in range(3):
        assert_computes(small_engine, 9, -WEIGHT)


@pytest.mark.gpu
@pytest.mark.parametrize("make_stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_the_engine_keeps_the_order_of_the_current_stream(small_engine, make_stream):
    with torch.cuda.stream(make_stream()):
        x = torch.zeros(4, 256, device="cuda").half()
        for value in (1, 2, 3, 4):
            torch.cuda._sleep(200_000_000)  # an engine on another stream would now read x too early
            output = small_engine.run({"x": x.fill_(value), "extra": x}).clone()
            torch.testing.assert_close(output, (x @ WEIGHT.cuda() + x).relu(), atol=0.05, rtol=0.01)


@pytest.mark.gpu
def test_tensorrts_refusals_are_errors(rtx, small_engine):
    x = torch.zeros(65, 256, device="cuda").half()
    with pytest.raises(BackendError, match=r"(?s)could not take 'x' with shape \[65, 256\].*profile"):
        small_engine.run({"x": x, "extra": x})
    with pytest.raises(BackendError):
        small_engine.run({"x": x[:4], "extra": x[:3]})
    with pytest.raises(BackendError, match="could not take new values for 'weight'"):
        small_engine.refit({"weight": WEIGHT[:1]})
    with pytest.raises(BackendError, match="could not load the engine"):
        rtx.load({"engine": torch.zeros(4096, dtype=torch.uint8)}, "junk")
    assert_computes(small_engine, 4)


@pytest.mark.gpu
def test_caches_are_saved_and_read_back_and_a_damaged_one_is_replaced(rtx, monkeypatch, log):
    monkeypatch.setattr(rtx.library, "times_kernels", True)  # classic TensorRT's path, which RTX also has

    def start(operator="Relu", key="small"):
        """The size of the kernel cache once this graph is loaded."""
        loaded = rtx.load(rtx.build(small_graph(operator), SHAPES, {"weight": WEIGHT}, (), ignore_progress), key)
        size = loaded._kernels._compiled.serialize().nbytes
        loaded.run({"x": WEIGHT[:4].cuda(), "extra": Zeros((4, 256))})
        loaded.close()
        return size

    start()
    assert sorted(path.suffix for path in rtx.cache.folder.iterdir()) == [".kernels", ".timings"]
    # Under the same key, another graph's cache also holds the first one's kernels.
    assert start("Tanh") > start("Tanh", key="cold")
    for path in rtx.cache.folder.iterdir():
        path.write_bytes(b"damaged" * 100)
    start()
    start(key="cold")
    assert all(not path.read_bytes().startswith(b"damaged") for path in rtx.cache.folder.iterdir())


@pytest.mark.gpu
def test_scratch_comes_from_torch_and_all_is_given_back(comfyui):
    fast = engine("sd15", "tensorrt_rtx")
    comfy.model_management.unload_all_models()
    gc.collect()
    idle, during = torch.cuda.memory_allocated(), []

    def measure(args):
        running = fast.engine.resident.engine
        during.append((torch.cuda.memory_allocated(), running.working_bytes(), running.replays_cuda_graph))
        return args["denoised"]

    fast.set_model_sampler_post_cfg_function(measure)
    sample(fast)
    allocated, working, replays = during[-1]
    assert replays and working > 2**17 and torch.cuda.memory_allocated() <= allocated - working
    comfy.model_management.unload_all_models()
    assert torch.cuda.memory_allocated() - idle < 2**16
