"""Which pieces of a cut do so little that PyTorch can run them, where VRAM does not allow an engine for each."""

import json
import math
from typing import Any

import torch

from ..runtime.arena import Arena
from ..runtime.cut_program import CONSTANT, LISTING, json_tensor
from ..runtime.dtypes import DTYPES_OF_ONNX, dtype_name
from ..runtime.engine import Plan
from ..runtime.errors import BackendError
from ..runtime.torch_operators import VIEWS
from ..runtime.torch_piece import Node, TorchPiece
from .cutting import Cut, Piece
from .twin import META
from .value_shapes import ShapeFinder

# PyTorch writes every value that an engine fuses away. Beyond this share of them, the cut would lose its gain.
_MOST_SHARE = 0.2


def lightest_pieces(cut: Cut, count: int) -> dict[int, Plan]:
    """The plans of at most `count`, by their number."""
    if count <= 0:
        return {}
    uses = cut.program.uses
    written = {index: uses[index] * _values_written(piece) for index, piece in enumerate(cut.pieces)}
    left, plans = _MOST_SHARE * sum(written.values()), dict[int, Plan]()
    for index in sorted(written, key=written.__getitem__):
        if len(plans) < count and written[index] <= left and (plan := plan_for_pytorch(cut.pieces[index])):
            plans[index] = plan
            left -= written[index]
    return plans


def plan_for_pytorch(piece: Piece) -> Plan | None:
    """None if it needs another operator, or would copy between host and device. A run on `meta` shows that."""
    import onnx

    graph = onnx.load_from_string(piece.onnx).graph
    types = [*(value.type.tensor_type.elem_type for value in graph.input), *(it.data_type for it in graph.initializer)]
    if not DTYPES_OF_ONNX.keys() >= set(types):
        return None
    listing = {
        "inputs": {value.name: _declared(piece, value) for value in graph.input},
        "nodes": [_listed(node)._asdict() for node in graph.node],
        "outputs": [value.name for value in graph.output],
    }
    plan = {LISTING: json_tensor(listing), **{CONSTANT + each.name: _tensor(each) for each in graph.initializer}}
    trial = TorchPiece(plan, META)
    shapes, dtypes = trial.input_shapes(), trial.input_dtypes()
    inputs = {name: torch.empty(shapes[name].opt, dtype=dtypes[name], device=META) for name in shapes}
    try:
        trial.run_within(inputs, Arena(META))
    except BackendError:
        return None
    return plan


def _values_written(piece: Piece) -> int:
    import onnx

    model = onnx.load_from_string(piece.onnx)
    values = ShapeFinder(model).values({name: shape.opt for name, shape in piece.shapes.items()})
    return sum(math.prod(values[node.output[0]].shape) for node in model.graph.node if node.op_type not in VIEWS)


def _declared(piece: Piece, value: Any) -> dict[str, Any]:
    declared = value.type.tensor_type
    fixed = [side.dim_value for side in declared.shape.dim]
    return {
        "dtype": dtype_name(DTYPES_OF_ONNX[declared.elem_type]),
        "shapes": piece.shapes.get(value.name, [fixed] * 3),
    }


def _listed(node: Any) -> Node:
    """A setting that is a tensor or a graph becomes None. No operator that PyTorch runs has one."""
    from onnx import helper

    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    settings = json.loads(json.dumps(values, default=lambda value: value.decode() if type(value) is bytes else None))
    return Node(node.op_type, list(node.input), list(node.output), settings)


def _tensor(initializer: Any) -> torch.Tensor:
    """By way of its bytes, as NumPy has no bf16 that PyTorch knows."""
    import numpy
    from onnx import numpy_helper

    data = torch.tensor(numpy.frombuffer(numpy_helper.to_array(initializer).tobytes(), numpy.uint8))
    return data.view(DTYPES_OF_ONNX[initializer.data_type]).view(tuple(initializer.dims))
