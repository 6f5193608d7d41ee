"""Cuts a graph evenly, or around the steps that PyTorch takes over. Pieces of one form come out as one."""

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..runtime.cut_program import Attend, Multiply, Program, RunPiece, Step, input_name, output_name
from ..runtime.engine import ShapeRange
from .outside_steps import ProductFinder, Products, take_out_attentions, tokens_if_plain
from .value_shapes import ShapeFinder, Value, values_at_ends

# Of queries and of keys, at the tuned size. Below it a cut costs more than a faster kernel saves.
LEAST_TOKENS = 512
# The time that TensorRT-RTX takes to build a graph grows much faster than its length.
ATTENTIONS_A_PIECE = 48
_FIRST = sys.maxsize  # the stage, before their number is known
_FUSED_WITH_THEIR_READER = ("Split", "QuantizeLinear", "DequantizeLinear")


class Piece(NamedTuple):
    onnx: bytes  # its inputs and outputs are numbered
    shapes: dict[str, ShapeRange]


class Cut(NamedTuple):
    pieces: list[Piece]
    program: Program

    @property
    def label(self) -> str:
        return "at its products" if self.has_products else "evenly" if self.program.is_even else "at attention"

    @property
    def has_products(self) -> bool:
        return any(isinstance(step, Multiply) for step in self.program.steps)


def cut_at_attention(graph: bytes, shapes: Mapping[str, ShapeRange], matrices: Collection[str] = ()) -> Cut | None:
    """At every attention that is worth it, and at the products with `matrices`. None without such an attention."""
    import onnx

    model = onnx.load_from_string(graph)
    tuned = ShapeFinder(model).values({name: shape.opt for name, shape in shapes.items()})
    cuts = {node.output[0] for node in model.graph.node if tokens_if_plain(node, tuned) >= LEAST_TOKENS}
    return _cut_around(model, cuts, shapes, matrices) if cuts else None


def cut_evenly(graph: bytes, shapes: Mapping[str, ShapeRange]) -> Cut | None:
    """With nothing between the pieces, and at a norm's input, where little is in flight. None for a short graph."""
    import onnx

    model = onnx.load_from_string(graph)
    nodes = list(model.graph.node)
    attentions = [index for index, node in enumerate(nodes) if node.op_type in ("Attention", "Softmax")]
    if (count := math.ceil(len(attentions) / ATTENTIONS_A_PIECE)) < 2:
        return None
    starts = [attentions[len(attentions) * piece // count] for piece in range(1, count)]
    norms = [node.input[0] for start in starts for node in _last_norm(nodes[:start])]
    if not norms:
        return None
    return _written(model, _stages(model.graph, [], Products([], (), []), norms), values_at_ends(model, shapes))


class _Stage(NamedTuple):
    nodes: list[Any]  # of one piece
    steps: list[Attend | Multiply]  # that follow it


def _last_norm(nodes: list[Any]) -> list[Any]:
    return [node for node in nodes if node.op_type == "LayerNormalization"][-1:]


def _cut_around(model: Any, cuts: Collection[str], shapes: Mapping[str, ShapeRange], matrices: Collection[str]) -> Cut:
    attentions = take_out_attentions(model.graph, cuts)
    values = values_at_ends(model, shapes)
    stages = _stages(model.graph, attentions, ProductFinder(model.graph, values, attentions).products(matrices))
    return _written(model, stages, values)


def _written(model: Any, stages: list[_Stage], values: list[dict[str, Value]]) -> Cut:
    graph = model.graph
    writer = _PieceWriter(model, values)
    reads = [_read_from_outside(stage.nodes, writer.initializers) for stage in stages]
    asked = {graph.output[0].name, *(name for names in reads for name in names)}
    asked |= {name for stage in stages for step in stage.steps for name in step.inputs}

    pieces: list[Piece] = []
    known: dict[Any, int] = {}
    steps: list[Step] = []
    for (nodes, outside), inputs in zip(stages, reads, strict=True):
        if nodes:
            outputs = [name for node in nodes for name in node.output if name in asked]
            piece = writer.piece(nodes, inputs, outputs)
            key = (piece.onnx, *piece.shapes.items())
            if known.setdefault(key, len(pieces)) == len(pieces):
                pieces.append(piece)
            steps.append(RunPiece(known[key], inputs, outputs))
        steps += outside
    return Cut(pieces, Program([value.name for value in graph.input], steps))


def _stages(
    graph: Any, attentions: list[Attend], products: Products, last_of_piece: Collection[str] = ()
) -> list[_Stage]:
    """All runs as late as it can. A node that costs nothing runs again wherever it is needed, to save a copy."""
    from_shapes = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if node.op_type == "Shape" or from_shapes.issuperset(node.input):
            from_shapes.update(node.output)
    outside: list[Attend | Multiply] = [*attentions, *products.steps]
    made_by = {step.outputs[0]: step for step in outside}
    # Stages are counted from the last. These are the ones whose pieces, and whose steps, read each value.
    in_pieces = defaultdict(set, {name: {_FIRST} for name in products.in_first} | {graph.output[0].name: {0}})
    in_steps: dict[str, set[int]] = defaultdict(set)
    stages: dict[int, _Stage] = defaultdict(lambda: _Stage([], []))
    placed: list[tuple[Any, Collection[int]]] = []
    for node in reversed(graph.node):
        for name in (name for name in node.output if name in made_by):
            if wanted := in_steps[name] | {place + 1 for place in in_pieces[name]}:
                stages[max(wanted)].steps.insert(0, made_by[name])
                for read in made_by[name].inputs:
                    in_steps[read].add(max(wanted))
        own = [name for name in node.output if name and name not in made_by]
        if places := {place for name in own for place in in_pieces[name] | in_steps[name]}:
            if node.output[0] not in from_shapes and node.op_type not in _FUSED_WITH_THEIR_READER:
                # Left to its first reader, a value that all blocks share would make that piece differ from the rest.
                places = {_FIRST if len(places) > 2 and own[0] in products.early else max(places)}
            if own[0] in last_of_piece:
                places = {max(places) + 1}
            placed.append((node, places))
            for name in node.input:
                in_pieces[name] |= places
    first = max(place for places in (stages, *(at for _, at in placed)) for place in places if place != _FIRST)
    for node, at in reversed(placed):
        for place in {min(place, first) for place in at}:
            stages[place].nodes.append(node)
    return [stages[place] for place in range(first, -1, -1)]


def _read_from_outside(nodes: list[Any], initializers: Collection[str]) -> list[str]:
    made = {"", *(name for node in nodes for name in node.output)}
    read = dict.fromkeys(name for node in nodes for name in node.input)
    return [name for name in read if name not in made and name not in initializers]


class _PieceWriter:
    """Names everything by its place in the piece, so that equal pieces have equal bytes."""

    def __init__(self, model: Any, ends: list[dict[str, Value]]) -> None:
        self._model, self._ends = model, ends
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def piece(self, nodes: Iterable[Any], inputs: list[str], outputs: list[str]) -> Piece:
        from onnx import helper

        names = {"": ""}
        names |= {name: input_name(index) for index, name in enumerate(inputs)}
        names |= {name: output_name(index) for index, name in enumerate(outputs)}
        taken, given = ([self._declared(name, names[name]) for name in side] for side in (inputs, outputs))
        graph = helper.make_graph([], "piece", taken, given)
        for node in nodes:
            for name in (name for name in (*node.input, *node.output) if name not in names):
                names[name] = f"value{len(names)}"
                if name in self.initializers:
                    tensor = graph.initializer.add()
                    tensor.CopyFrom(self.initializers[name])
                    tensor.name = names[name]
                    tensor.ClearField("metadata_props")
            renamed = {side: [names[name] for name in getattr(node, side)] for side in ("input", "output")}
            graph.node.add(op_type=node.op_type, domain=node.domain, attribute=node.attribute, **renamed)
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        ranges = {names[name]: self._range(name) for name in inputs}
        return Piece(model.SerializeToString(), {name: ends for name, ends in ranges.items() if len(set(ends)) > 1})

    def _range(self, name: str) -> ShapeRange:
        return ShapeRange(*(end[name].shape for end in self._ends))

    def _declared(self, name: str, new_name: str) -> Any:
        from onnx import helper

        shape = [sides[0] if len(set(sides)) == 1 else None for sides in zip(*self._range(name), strict=True)]
        return helper.make_tensor_value_info(new_name, self._ends[0][name].element_type, shape)
