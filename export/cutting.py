"""Cuts a graph around the steps that PyTorch takes over. Pieces that differ only in their weights come out as one."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..runtime.cut_program import Attend, Multiply, Program, RunPiece, Step, input_name, output_name
from ..runtime.engine import Shape, ShapeRange
from .outside_steps import ProductFinder, take_out_attentions, tokens_if_plain
from .value_shapes import ShapeFinder, Value

# Of queries and of keys, at the tuned size. Below it a cut costs more than a faster kernel saves.
LEAST_TOKENS = 512
_FUSED_WITH_THEIR_READER = ("Split", "QuantizeLinear", "DequantizeLinear")


class Piece(NamedTuple):
    onnx: bytes  # its inputs and outputs are numbered
    shapes: dict[str, ShapeRange]


class Cut(NamedTuple):
    pieces: list[Piece]
    program: Program
    query_bytes: int  # of the largest attention, at the tuned size

    @property
    def has_products(self) -> bool:
        return any(isinstance(step, Multiply) for step in self.program.steps)


def cuts_at_attention(graph: bytes, shapes: Mapping[str, ShapeRange], products: bool = False) -> Iterator[Cut]:
    """At every attention that is worth it, and then again and again without those that have the fewest tokens.

    With `products`, each is also cut at the large matrix products.
    """
    import onnx

    model = onnx.load_from_string(graph)
    ends = [{name: shape[end] for name, shape in shapes.items()} for end in range(3)]
    tuned = ShapeFinder(model).values(ends[1])
    tokens = {node.output[0]: tokens_if_plain(node, tuned) for node in model.graph.node}
    for least in sorted({count for count in tokens.values() if count >= LEAST_TOKENS}):
        cuts = {name for name, count in tokens.items() if count >= least}
        yield _cut(onnx.load_from_string(graph), cuts, ends, products)


def _cut(model: Any, cuts: Collection[str], ends: list[dict[str, Shape]], products: bool) -> Cut:
    graph, finder = model.graph, ShapeFinder(model)
    attentions = take_out_attentions(graph, cuts)
    values = [finder.values(end) for end in ends]
    outside: list[Attend | Multiply] = list(attentions)
    outside += ProductFinder(graph, values, attentions).products() if products else ()
    position = {name: index for index, node in enumerate(graph.node) for name in node.output}
    outside.sort(key=lambda step: position[step.outputs[0]])
    awaited = _awaited_steps(graph, outside)
    stages = _stages(outside, awaited)
    writer = _PieceWriter(model, values)
    groups = _nodes_by_piece(graph, stages, awaited)
    reads = [_read_from_outside(nodes, writer.initializers) for nodes in groups]
    asked = {graph.output[0].name, *(name for names in reads for name in names)}
    asked |= {name for step in outside for name in step.inputs}

    pieces: list[Piece] = []
    known: dict[Any, int] = {}
    steps: list[Step] = []
    for nodes, inputs, stage in zip(groups, reads, stages, strict=True):
        if nodes:
            outputs = [name for node in nodes for name in node.output if name in asked]
            piece = writer.piece(nodes, inputs, outputs)
            key = (piece.onnx, *piece.shapes.items())
            if known.setdefault(key, len(pieces)) == len(pieces):
                pieces.append(piece)
            steps.append(RunPiece(known[key], inputs, outputs))
        steps += stage
    query_bytes = max(values[1][attention.inputs[0]].nbytes for attention in attentions)
    return Cut(pieces, Program([value.name for value in graph.input], steps), query_bytes)


def _awaited_steps(graph: Any, outside: Sequence[Attend | Multiply]) -> dict[str, int]:
    """The last step that each value of the pieces depends on, or -1."""
    made_by = {step.outputs[0]: index for index, step in enumerate(outside)}
    awaited: dict[str, int] = {}
    for node in graph.node:
        last = max((made_by.get(name, awaited.get(name, -1)) for name in node.input), default=-1)
        awaited |= {name: last for name in node.output if name and name not in made_by}
    return awaited


def _stages(outside: Sequence[Attend | Multiply], awaited: Mapping[str, int]) -> list[list[Attend | Multiply]]:
    """The steps after each piece. A new piece starts only where nodes have to wait for one of those steps."""
    stages: list[list[Attend | Multiply]] = [[]]
    for index, step in enumerate(outside):
        if any(awaited.get(name, -1) >= index - len(stages[-1]) for name in step.inputs):
            stages.append([])
        stages[-1].append(step)
    return [*stages, []]


def _nodes_by_piece(graph: Any, stages: list[list[Attend | Multiply]], awaited: Mapping[str, int]) -> list[list[Any]]:
    """A node runs as late as it can. One that costs nothing runs again wherever it is needed, to save a copy."""
    from_shapes = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if node.op_type == "Shape" or from_shapes.issuperset(node.input):
            from_shapes.update(node.output)
    needed: dict[str, set[int]] = defaultdict(set)
    needed[graph.output[0].name].add(len(stages) - 1)
    for index, stage in enumerate(stages):
        for name in (name for step in stage for name in step.inputs):
            needed[name].add(index)
    made_outside = {step.outputs[0] for stage in stages for step in stage}
    starts = [0, *itertools.accumulate(map(len, stages))]
    kinds = [{type(step) for step in stage} for stage in stages]
    before_attention = {at for at, pair in enumerate(itertools.pairwise(kinds), 1) if pair == ({Multiply}, {Attend})}
    groups: list[list[Any]] = [[] for _ in stages]
    for node in reversed(graph.node):
        places = {place for name in node.output if name and name not in made_outside for place in needed[name]}
        if places:
            # The text's layers go along with the picture's. So the first block's piece equals those of the others.
            first = min(places)
            if node.op_type == "MatMul" and first in before_attention and awaited[node.output[0]] < starts[first - 1]:
                first -= 1
            is_free = node.output[0] in from_shapes or node.op_type in _FUSED_WITH_THEIR_READER
            for place in places if is_free else [first]:
                groups[place].append(node)
                for name in node.input:
                    needed[name].add(place)
    return [nodes[::-1] for nodes in groups]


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
