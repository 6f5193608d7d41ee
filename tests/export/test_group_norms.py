"""Group norms without TensorRT-RTX's own kernel for them."""

import onnx
import onnxruntime
import pytest
import torch

from comfyui_tensorrt_anvil.arch.vae import family_of, write_graph
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.passes.onnx_graph import OnnxGraph
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX, load_library
from comfyui_tensorrt_anvil.runtime.engine import ShapeRange
from comfyui_tensorrt_anvil.runtime.onnx_writer import OnnxWriter
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress
from comfyui_tensorrt_anvil.runtime.vae.layout import STILL, VaeLayout

from support import load
from support.graphs import assert_builds, spec_for
from support.tiny import tiny_model


def norm_graph(shape, dtype, silu_in=None):
    """`silu_in` is the layout of an activation's result, as a residual block's convolution would take it."""
    writer = OnnxGraph([]) if silu_in else OnnxWriter()
    x, scale, bias = (
        writer.input(name, shape if name == "x" else shape[1:2], dtype) for name in ("x", "scale", "bias")
    )
    made = writer.cast(writer.group_norm(x, len(shape), shape[1], 32, 0.1, {"Mul": scale, "Add": bias}), dtype)
    if silu_in:
        stored = writer.channels_last(made, len(shape))
        made = writer.op("Mul", stored, writer.op("Sigmoid", stored))
        made = writer.channels_first(made) if silu_in == "channels first" else made
    writer.output("y", made, [None] * len(shape), dtype)
    return writer.serialized()


def rtx_without_a_gpu():
    pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no build for this platform")
    return TensorRTBackend(load_library(RTX), torch.device("cpu"), folders.cache(), (8, 6))


@pytest.fixture
def builder_log(comfyui, monkeypatch):
    """What TensorRT-RTX says as it builds, with the names of its kernels."""
    library, said = rtx_without_a_gpu().library, []
    configure = library.configure

    def list_kernels(config, *others):
        configure(config, *others)
        config.profiling_verbosity = library.trt.ProfilingVerbosity.DETAILED

    monkeypatch.setattr(library, "configure", list_kernels)
    monkeypatch.setattr(type(library.logger), "log", lambda own, severity, message: said.append(message))
    return said


def drawn(shape):
    values = {"x": torch.randn(shape) + 3, "scale": torch.randn(shape[1]), "bias": torch.randn(shape[1])}
    return values, torch.nn.functional.group_norm(values["x"], 32, values["scale"], values["bias"], eps=0.1)


def norms_in(graph):
    return [node for node in onnx.load_from_string(graph).graph.node if node.op_type == "GroupNormalization"]


@pytest.mark.parametrize("shape", [(2, 96, 7, 5), (1, 32, 1, 3), (2, 64, 3, 4, 5), (2, 64, 9), (3, 128)], ids=str)
def test_the_spelled_out_form_is_equal(shape):
    session, (values, expected) = onnxruntime.InferenceSession(norm_graph(shape, torch.float32)), drawn(shape)
    (actual,) = session.run(None, {name: each.numpy() for name, each in values.items()})
    torch.testing.assert_close(torch.from_numpy(actual), expected)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        pytest.param(tiny_model, {}, id="tiny"),
        pytest.param(lambda: load("sdxl"), {}, id="sdxl", marks=pytest.mark.full),
        pytest.param(lambda: load("svd"), {"frames": 14, "batch_size": 1}, id="svd", marks=pytest.mark.full),
    ],
)
def test_a_unets_plan_has_no_such_kernel(builder_log, make, settings):
    model = make()
    assert_builds(model, spec_for(model, torch.float16, min_width=64, **settings), rtx_without_a_gpu())
    log = "".join(builder_log)
    assert "TacticName: __myl_" in log and "Gnor" not in log and "Inor" not in log


@pytest.mark.parametrize("direction", ["encoder", "decoder"])
def test_a_vae_keeps_the_fast_kernel_only_where_it_is_narrow_and_so_has_many_pixels(comfyui, direction):
    weights, layout = random_vae("sd", full_size=True), VaeLayout(direction, STILL)
    backend = rtx_without_a_gpu()
    graph = write_graph(family_of(weights), layout, layout.engines[0], weights, torch.float16, backend)
    kept = norms_in(graph.serialized())
    assert {len(graph.constants[norm.input[1]]) for norm in kept} == {128, 256}


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [128, 320, 640])
@pytest.mark.parametrize("silu_in", [None, "channels first", "channels last"])
def test_tensorrt_rtx_is_right_at_any_number_of_pixels(comfyui, channels, silu_in):
    backend = open_backend("tensorrt_rtx", torch.device("cuda", 0), folders.cache())
    graph = norm_graph((2, channels, "height", "width"), torch.float16, silu_in)
    sides = {"x": ShapeRange(*((2, channels, side, side) for side in (2, 16, 64)))}
    engine = backend.load(backend.build(graph, sides, {}, (), ignore_progress), f"norm{channels} {silu_in}")
    for side in (2, 7, 13, 33, 48, 64):
        values, expected = drawn((2, channels, side, side))
        expected = torch.nn.functional.silu(expected) if silu_in else expected
        actual = engine.run(values)["y"]
        assert relative_error(actual.movedim(-1, 1) if silu_in == "channels last" else actual, expected) < 0.002
    engine.close()
