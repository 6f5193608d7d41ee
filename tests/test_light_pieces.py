"""Pieces of a cut that PyTorch runs in place of an engine."""

import json

import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from comfyui_tensorrt_anvil.bridge import folders, live_engines
from comfyui_tensorrt_anvil.export import cutting, light_pieces
from comfyui_tensorrt_anvil.export.cutting import Piece
from comfyui_tensorrt_anvil.export.light_pieces import plan_for_pytorch
from comfyui_tensorrt_anvil.export.planning import Recipe
from comfyui_tensorrt_anvil.runtime.arena import Arena
from comfyui_tensorrt_anvil.runtime.bundle import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.cut_program import json_tensor
from comfyui_tensorrt_anvil.runtime.dtypes import ONNX_TYPES
from comfyui_tensorrt_anvil.runtime.errors import BackendError
from comfyui_tensorrt_anvil.runtime.torch_operators import OPERATORS
from comfyui_tensorrt_anvil.runtime.torch_piece import TorchPiece

from support import accelerate, assert_differs, assert_same_picture, engine, load, prompt, run_node, sample, unique
from support.adapters import kohya, lora_file, with_lora
from support.controls import controlled, controlnet_for
from support.graphs import program_of
from support.streaming import no_vram_to_spare
from support.table import CASES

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
    """With the values of its inputs."""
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
    return Piece(model.SerializeToString(), {}), inputs


@pytest.fixture
def engines_at_most(comfyui, monkeypatch):
    """Narrow models have so few blocks that none of their pieces is light, so all count as light."""
    monkeypatch.setenv("ANVIL_ATTENTION", "pytorch")
    monkeypatch.setenv("ANVIL_PRODUCTS", "pytorch")
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)
    monkeypatch.setattr(light_pieces, "_MOST_SHARE", 1)
    return lambda count: monkeypatch.setattr(Recipe, "most_profiles", count)


def listings_of(fast):
    return [name for name in fast.engine.bundle.section("plan") if name.endswith("/listing")]


@pytest.mark.parametrize("node", NODES, ids=lambda node: node[0])
def test_an_operator_gives_what_onnx_runtime_gives(node, monkeypatch):
    monkeypatch.setattr(light_pieces, "META", CPU)  # where a result may be a length
    piece, inputs = piece_of(*node)
    results = TorchPiece(plan_for_pytorch(piece), CPU).run_within(inputs, Arena(CPU))
    expected = onnxruntime.InferenceSession(piece.onnx).run(None, {name: it.numpy() for name, it in inputs.items()})
    torch.testing.assert_close(list(results.values()), list(map(torch.from_numpy, expected)))


def test_every_operator_is_compared():
    assert {operator for operator, _, _ in NODES} == OPERATORS.keys()


@pytest.mark.parametrize(
    "node",
    [
        ("Erf", [X], {}),
        ("Shape", [X], {}),
        ("Gather", [X, [0, 1]], {}),
        ("Concat", [(2,), [1]], {"axis": 0}),
        ("Mul", [(2,), [1, 2]], {}),
        ("Mul", [X, True], {}),
        ("Cast", [X], {"to": onnx.TensorProto.FLOAT, "saturate": 0}),
        ("Conv", [(1, 1, 4), (1, 1, 2)], {"strides": [1], "pads": [0, 1], "dilations": [1]}),
    ],
    ids=lambda node: node[0],
)
def test_a_piece_stays_an_engine_for_an_unknown_operator_or_setting_or_data_on_the_host(node):
    assert plan_for_pytorch(piece_of(*node)[0]) is None


def test_a_result_does_not_share_an_inputs_memory_and_a_wrong_shape_is_refused():
    piece, inputs = piece_of("Slice", [X, [1], [2]], {})
    running = TorchPiece(plan_for_pytorch(piece), CPU)
    result = running.run_within(inputs, Arena(CPU))["first"]
    inputs["argument0"].zero_()
    assert result.all()
    with pytest.raises(BackendError, match=r"'argument0' with shape \[2, 3, 1\]"):
        running.run_within({"argument0": torch.ones(2, 3, 1)}, Arena(CPU))


@pytest.mark.full
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.id in ("sd35_medium", "anima", "wan21_i2v")], ids=lambda case: case.id
)
def test_each_transformer_matches_pytorch_with_two_engines(case, engines_at_most, backend):
    engines_at_most(2)
    model, fast = load(case.kind), engine(case.kind, backend, filename_prefix=unique("light"), **case.export)
    assert len(listings_of(fast)) == len(program_of(fast).pieces) - 2 > 3
    assert_same_picture(fast, model, **case.inputs(model))


def test_a_lora_reaches_the_constants_of_such_pieces(engines_at_most, backend):
    engines_at_most(2)
    model, fast = load("flux"), engine("flux", backend, filename_prefix=unique("light"))
    assert len(listings_of(fast)) == 6
    base = assert_same_picture(fast, model)
    diffs = {"diffusion_model.img_in.diff_b": torch.linspace(-3, 3, len(model.model.diffusion_model.img_in.bias))}
    for lora in map(lora_file, (kohya("flux"), diffs)):
        assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora)), base)
    assert torch.equal(sample(fast), base)


@pytest.mark.full
def test_accelerate_at_several_sizes_and_with_a_controlnet(engines_at_most, backend, empty_cache, log):
    engines_at_most(2)
    live_engines.unload_live_engines()
    model = load("flux")
    fast, control = accelerate(model, backend, on_unsupported="error"), controlled(model, controlnet_for(model))
    assert_differs(assert_same_picture(fast, model, **control), assert_same_picture(fast, model))
    assert_same_picture(fast, model, width=104, height=136, batch=3, positive=prompt(model, 3, tokens=154))
    (live,) = live_engines._loaded.values()
    assert live.engine.profile_count == (0 if backend == "onnxruntime" else 2) and "engine failed" not in log.text


@pytest.mark.gpu
@pytest.mark.full
def test_such_pieces_read_streamed_matrices(engines_at_most, log):
    engines_at_most(2)
    fast = engine("flux", "tensorrt_rtx", filename_prefix=unique("streamed"))
    expected = assert_same_picture(fast, load("flux"))
    with no_vram_to_spare():
        assert torch.equal(sample(fast), expected)
    assert listings_of(fast) and "are streamed from RAM" in log.text


@pytest.mark.parametrize(
    "change", [{"nodes": [{"operator": "system", "inputs": [], "outputs": [], "settings": {}}]}, {"outputs": 3}]
)
def test_a_damaged_listing_is_refused(change, engines_at_most):
    engines_at_most(1)
    fast = engine("flux", "onnxruntime", filename_prefix="light-and-whole")
    bundle, name = open_bundle(fast.engine.bundle.path), listings_of(fast)[0]
    sections = {section: bundle.section(section) for section in ("plan", "bound", "model")}
    sections["plan"][name] = json_tensor(json.loads(sections["plan"][name].numpy().tobytes()) | change)
    path = write_bundle(bundle.path.with_name(unique("damaged") + ".bundle"), bundle.manifest, sections).path
    with pytest.raises(BackendError, match=r"A piece of the engine (cannot be read|failed in PyTorch).*Export"):
        sample(run_node("AnvilLoad", engine_name=folders.engine_name(path)))
    path.unlink()
