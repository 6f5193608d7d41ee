"""Pieces that PyTorch runs in place of an engine, as bundles from TensorRT-RTX 1.4 hold them."""

import json

import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.runtime.arena import Arena
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.cut_program import json_tensor
from comfyui_tensorrt_anvil.runtime.dtypes import ONNX_TYPES
from comfyui_tensorrt_anvil.runtime.errors import BackendError
from comfyui_tensorrt_anvil.runtime.torch_operators import OPERATORS
from comfyui_tensorrt_anvil.runtime.torch_piece import TorchPiece

from support import run_node, unique
from support.format_1 import flux_latent, unpacked

CPU = torch.device("cpu")
X = (2, 3, 4)  # a tuple is a random input's shape, and anything else a constant
NODES = [
    *((name, [X, (4,)], {}) for name in ("Add", "Sub", "Mul", "Div")),
    *((name, [X], {}) for name in ("Cos", "Sin", "Sigmoid", "Sqrt", "Reciprocal", "Shape")),
    *((name, [X, [-1, 0]], {"keepdims": keeps}) for name in ("ReduceMean", "ReduceSum") for keeps in (0, 1)),
    ("Cast", [X], {"to": onnx.TensorProto.FLOAT16}),
    ("Concat", [X, (2, 1, 4)], {"axis": -2}),
    (
        "Conv",
        [(1, 4, 7, 8), (6, 2, 2, 3), (6,)],
        {"strides": [2, 1], "pads": [0, 1] * 2, "dilations": [1, 2], "group": 2},
    ),
    ("Div", [[-7, 7], [2, 2]], {}),
    ("Expand", [(3, 1), [2, 1, 4]], {}),
    ("Gather", [X, -2], {"axis": 1}),
    ("Gemm", [(3, 2), (4, 3), (4,)], {"transA": 1, "transB": 1, "alpha": 2.0, "beta": 0.5}),
    ("Gemm", [(2, 3), (3, 4)], {"alpha": 2.0}),
    ("LayerNormalization", [X, (3, 4), (3, 4)], {"axis": 1, "epsilon": 0.1}),
    ("MatMul", [X, (4, 5)], {}),
    ("Reshape", [X, [0, -1]], {}),
    ("Shape", [X], {"start": 1, "end": -1}),
    ("Slice", [X, [1, -3], [2**63 - 1, 4], [1, -1], [1, 2]], {}),
    ("Slice", [X, [1], [2]], {}),
    ("Split", [X, [1, 3]], {"axis": -1}),
    ("Split", [X], {"axis": 1, "num_outputs": 2}),
    ("Squeeze", [(1, 3, 1), [-1]], {}),
    ("Squeeze", [(1, 3, 1)], {}),
    ("Tile", [X, [1, 2, 3]], {}),
    ("Transpose", [X], {"perm": [2, 0, 1]}),
    ("Unsqueeze", [X, [-1, 0, -3]], {}),
]


def piece_of(operator, arguments, settings):
    """With the same as an ONNX graph, and the values of its inputs."""
    named = {f"argument{at}": each for at, each in enumerate(arguments)}
    inputs = {name: torch.rand(each) + 0.5 for name, each in named.items() if type(each) is tuple}
    outputs = ["first", "second"][: 1 + (operator == "Split")]
    graph = helper.make_graph(
        [helper.make_node(operator, named, outputs, **settings)],
        "piece",
        [helper.make_tensor_value_info(name, ONNX_TYPES[each.dtype], each.shape) for name, each in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(torch.tensor(it).numpy(), name) for name, it in named.items() if name not in inputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    listing = {
        "inputs": {name: {"dtype": "float32", "shapes": [each.shape] * 3} for name, each in inputs.items()},
        "nodes": [{"operator": operator, "inputs": list(named), "outputs": outputs, "settings": settings}],
        "outputs": outputs,
    }
    constants = {f"constant/{name}": torch.tensor(each) for name, each in named.items() if name not in inputs}
    return TorchPiece({"listing": json_tensor(listing), **constants}, CPU), model.SerializeToString(), inputs


@pytest.mark.parametrize("node", NODES, ids=lambda node: node[0])
def test_an_operator_gives_what_onnx_runtime_gives(node):
    piece, graph, inputs = piece_of(*node)
    results = piece.run_within(inputs, Arena(CPU))
    expected = onnxruntime.InferenceSession(graph).run(None, {name: it.numpy() for name, it in inputs.items()})
    torch.testing.assert_close(list(results.values()), list(map(torch.from_numpy, expected)))


def test_every_operator_is_compared():
    assert {operator for operator, _, _ in NODES} == OPERATORS.keys()


def test_a_result_does_not_share_an_inputs_memory_and_a_wrong_shape_is_refused():
    running, _, inputs = piece_of("Slice", [X, [1], [2]], {})
    result = running.run_within(inputs, Arena(CPU))["first"]
    inputs["argument0"].zero_()
    assert result.all()
    with pytest.raises(BackendError, match=r"'argument0' with shape \[2, 3, 1\]"):
        running.run_within({"argument0": torch.ones(2, 3, 1)}, Arena(CPU))


@pytest.mark.parametrize(
    "change", [{"nodes": [{"operator": "system", "inputs": [], "outputs": [], "settings": {}}]}, {"outputs": 3}]
)
def test_a_damaged_listing_is_refused(comfyui, change):
    bundle, name = open_bundle(folders.engine_path(unpacked("pytorch_pieces.bundle"))), "piece0/listing"
    sections = {section: bundle.section(section) for section in ("plan", "bound", "model")}
    sections["plan"][name] = json_tensor(json.loads(sections["plan"][name].numpy().tobytes()) | change)
    path = write_bundle(bundle.path.with_name(unique("damaged") + ".bundle"), bundle.manifest, sections).path
    with pytest.raises(BackendError, match=r"A piece of the engine (cannot be read|failed in PyTorch).*Export"):
        flux_latent(run_node("AnvilLoad", engine_name=folders.engine_name(path)))
    path.unlink()
