"""TensorRT itself: plans without a GPU, and streams, graphs, memory and caches with one."""

import gc
from concurrent.futures import ThreadPoolExecutor

import comfy.model_management
import pytest
import torch
from onnx import TensorProto, helper

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.runtime.backends.choice import flavours_for, install_command, open_backend
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_library import load_library
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.cache import DiskCache
from comfyui_tensorrt_anvil.runtime.engine import ShapeRange, Zeros
from comfyui_tensorrt_anvil.runtime.errors import BackendError
from comfyui_tensorrt_anvil.runtime.program import cuda_graphs
from comfyui_tensorrt_anvil.runtime.program.runner import Runner
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import RANGED, assert_same_picture, engine, export, load, run_node, sample
from support.graphs import assert_builds, choose_partition, spec_for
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


def small_runner(rtx, operator="Relu", key="small", tuned=()):
    plan = rtx.build(small_graph(operator), SHAPES, {"weight": WEIGHT}, ["weight"], ignore_progress, tuned)
    return Runner.load(rtx, plan, key)


@pytest.fixture
def small_engine(rtx):
    loaded = small_runner(rtx)
    yield loaded
    loaded.close()


def assert_computes(loaded, rows, weight=WEIGHT, extra=True):
    x, more = torch.randn(2, rows, 256, device="cuda").half()
    output = loaded.run({"x": x, "extra": more if extra else Zeros((rows, 256))})
    torch.testing.assert_close(output, (x @ weight.cuda() + more * extra).relu(), atol=0.02, rtol=0.01)
    return output


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id, marks=() if case.kind == "flux" else pytest.mark.full)
        for case in CASES
        if case.quick
    ],
)
def test_a_real_plan_builds_for_each_architecture(comfyui, rtx, case):
    model, seen = load(case.kind), []
    spec = spec_for(model, model.model.model_config.supported_inference_dtypes[0], **case.export)
    assert_builds(model, spec, rtx, seen.append)
    assert seen == sorted(seen) and 0 < seen[-1] <= 1


def test_a_failed_parse_and_a_failed_build_show_tensorrts_own_words(rtx):
    with pytest.raises(BackendError, match=r"(?s)could not read the ONNX graph.*NoSuchOperator"):
        rtx.build(small_graph("NoSuchOperator"), SHAPES, {"weight": WEIGHT}, (), ignore_progress)
    with pytest.raises(BackendError, match=r"(?s)could not build the engine.*Error Code.*extra"):
        rtx.build(small_graph(), {"x": SHAPES["x"]}, {"weight": WEIGHT}, (), ignore_progress)


def test_a_success_on_another_thread_leaves_a_failure_its_message(rtx):
    library = rtx.library
    library.logger.log(library.trt.ILogger.ERROR, "the cause")
    with ThreadPoolExecutor() as pool:
        pool.submit(library.check, True, "succeed").result()
    with pytest.raises(BackendError, match="Its message: the cause"):
        library.check(None, "build")


@pytest.mark.gpu
def test_tuned_shapes_run_on_their_own_profile_and_refit_with_the_rest(rtx):
    loaded = small_runner(rtx, key="tuned", tuned=[dict.fromkeys(SHAPES, (rows, 256)) for rows in (4, 8)])
    (inner,) = loaded.engines.values()
    assert inner.input_shapes == SHAPES
    for rows, profile in ((4, 0), (5, 2), (8, 1)):
        assert (
            inner.launcher(dict.fromkeys(SHAPES, (rows, 256)), ["output"]).context.active_optimization_profile
            == profile
        )
    for weight in (WEIGHT, -WEIGHT):
        loaded.refit({"weight": weight})
        for rows in (4, 4, 5, 8, 8, 1, 4):
            assert_computes(loaded, rows, weight)
            x = WEIGHT[:rows].cuda()  # as a VAE runs it, with one context for all sizes
            torch.testing.assert_close(
                inner.run({"x": x, "extra": x})["output"], (x @ weight.cuda() + x).relu(), atol=0.02, rtol=0.01
            )
    loaded.close()


@pytest.mark.gpu
def test_an_engine_outlives_the_one_whose_kernels_it_shares_and_runs_no_host_code(rtx, small_engine):
    second = small_runner(rtx)
    assert not second.engines[0]._runtime.engine_host_code_allowed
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


def test_an_older_release_is_refused_as_a_builder(rtx, monkeypatch):
    monkeypatch.setattr(rtx.library, "release", (1, 5))
    with pytest.raises(BackendError, match=r"Building needs TensorRT-RTX 1\.6 or later"):
        rtx.library.require_builder()


@pytest.mark.gpu
def test_an_older_release_runs_its_bundles_and_an_export_gets_the_command_that_upgrades_it(comfyui, rtx, monkeypatch):
    name, model = export(load("flux"), "tensorrt_rtx"), load("flux")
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
        assert small_engine.is_replaying == replays
    kept = output.clone()
    assert_computes(small_engine, 9, extra=False)
    assert small_engine.is_replaying and torch.equal(output, kept)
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
def test_caches_are_saved_and_read_back_and_a_damaged_one_is_replaced(rtx, monkeypatch):
    monkeypatch.setattr(rtx.library, "times_kernels", True)  # classic TensorRT's path, which RTX also has

    def start(operator="Relu", key="small"):
        """As a new process would. Returns the size of each kernel cache."""
        loaded = small_runner(TensorRTBackend(rtx.library, rtx.device, rtx.cache), operator, key)
        loaded.run({"x": WEIGHT[:4].cuda(), "extra": Zeros((4, 256))})
        loaded.close()
        return {path: path.stat().st_size for path in rtx.cache.folder.glob("*.kernels")}

    (shared,) = start()
    assert sorted(path.suffix for path in rtx.cache.folder.iterdir()) == [".kernels", ".timings"]
    start("Tanh")
    sizes = start("Tanh", key="cold")
    # Under the same key, another graph's cache also holds the first one's kernels.
    assert sizes.pop(shared) > max(sizes.values())
    for path in rtx.cache.folder.iterdir():
        path.write_bytes(b"damaged" * 100)
    start()
    start(key="cold")
    assert all(not path.read_bytes().startswith(b"damaged") for path in rtx.cache.folder.iterdir())


def vram_in_use():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize("partition", ["inside", "matmuls"])
def test_a_sampler_replays_a_cuda_graph_if_there_is_room_and_all_vram_is_given_back(comfyui, monkeypatch, partition):
    choose_partition(monkeypatch, partition)
    fast, replays = engine("flux", "tensorrt_rtx", **RANGED), []

    def note(args):
        replays.append(fast.engine.runner.is_replaying)
        return args["denoised"]

    fast.set_model_sampler_post_cfg_function(note)
    comfy.model_management.unload_all_models()
    idle, in_a_graph = vram_in_use(), sample(fast)
    assert replays == [False, True, True] and not fast.engine.runner.is_replaying
    monkeypatch.setattr(cuda_graphs, "_SPARE_VRAM", 2**50)
    assert torch.equal(sample(fast), in_a_graph) and replays[3:] == [False] * 3
    comfy.model_management.unload_all_models()
    assert vram_in_use() - idle < 2**16
