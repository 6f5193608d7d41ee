"""Group norms without TensorRT-RTX's own kernel for them."""

import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from comfyui_tensorrt_anvil.arch.vae import family_of, write_graph
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.tracing import obtain_graph
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_graph import for_tensorrt
from comfyui_tensorrt_anvil.runtime.engine import ShapeRange
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress
from comfyui_tensorrt_anvil.runtime.vae.layout import STILL, VaeLayout

from support import load
from support.graphs import spec_for


def norm_graph(shape, element_type):
    shapes = {"x": shape, "scale": shape[1:2], "bias": shape[1:2], "y": shape}
    *inputs, output = (helper.make_tensor_value_info(name, element_type, each) for name, each in shapes.items())
    norm = helper.make_node("GroupNormalization", ["x", "scale", "bias"], ["y"], num_groups=32, epsilon=0.1)
    graph = helper.make_graph([norm], "norm", inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10).SerializeToString()


def drawn(shape):
    values = {"x": torch.randn(shape) + 3, "scale": torch.randn(shape[1]), "bias": torch.randn(shape[1])}
    return values, torch.nn.functional.group_norm(values["x"], 32, values["scale"], values["bias"], eps=0.1)


def norms_in(graph):
    return [node for node in onnx.load_from_string(graph).graph.node if node.op_type == "GroupNormalization"]


@pytest.mark.parametrize("shape", [(2, 96, 7, 5), (1, 32, 1, 3), (2, 64, 3, 4, 5), (2, 64, 9)], ids=str)
def test_the_spelled_out_form_is_equal_and_only_for_tensorrt_rtx(shape):
    graph, (values, expected) = norm_graph(shape, TensorProto.FLOAT), drawn(shape)
    changed = for_tensorrt(graph, {}, is_rtx=True)
    (actual,) = onnxruntime.InferenceSession(changed).run(None, {name: each.numpy() for name, each in values.items()})
    torch.testing.assert_close(torch.from_numpy(actual), expected)
    assert not norms_in(changed) and norms_in(for_tensorrt(graph, {}, is_rtx=False))


@pytest.mark.parametrize(("kind", "settings"), [("sdxl", {}), ("svd", {"frames": 14, "batch_size": 1})])
@pytest.mark.parametrize("target", ["SM86"])
def test_a_unets_plan_has_no_such_kernel(builder_log, kind, settings):
    spec = spec_for(load(kind), torch.float16, min_width=64, **settings)
    graph = obtain_graph(spec, 23, folders.cache(), ignore_progress).onnx
    log = builder_log((graph, spec.shape_ranges()))
    assert norms_in(graph) and "TacticName: __myl_" in log and "Gnor" not in log and "Inor" not in log


@pytest.mark.parametrize("direction", ["encoder", "decoder"])
def test_a_vae_keeps_the_fast_kernel_only_where_it_is_narrow_and_so_has_many_pixels(comfyui, direction):
    weights, layout = random_vae("sd", full_size=True), VaeLayout(direction, STILL)
    backend = OnnxRuntimeBackend(torch.device("cpu"))
    graph = write_graph(family_of(weights), layout, layout.engines[0], weights, torch.float16, backend)
    kept = norms_in(for_tensorrt(graph.serialize(), graph.constants, is_rtx=True))
    assert {len(graph.constants[norm.input[1]]) for norm in kept} == {128, 256}


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [128, 320])
def test_tensorrt_rtx_is_right_at_any_number_of_pixels(comfyui, channels):
    backend = open_backend("tensorrt_rtx", torch.device("cuda", 0), folders.cache())
    graph = norm_graph((2, channels, "height", "width"), TensorProto.FLOAT16)
    sides = {"x": ShapeRange(*((2, channels, side, side) for side in (2, 16, 64)))}
    engine = backend.load(backend.build(graph, sides, {}, (), ignore_progress), f"norm{channels}")
    for side in (7, 13, 33):
        values, expected = drawn((2, channels, side, side))
        assert relative_error(engine.run({name: each.cuda().half() for name, each in values.items()}), expected) < 0.002
    engine.close()
