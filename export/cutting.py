"""Cuts a graph at its large attentions. Pieces that differ only in their weights come out as one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..runtime.cut_program import Attend, Program, RunPiece, input_name, output_name
from ..runtime.engine import Shape, ShapeRange
from .value_shapes import ShapeFinder, Value

# Of queries and of keys, at the tuned size. Below it a cut costs more than a faster kernel saves.
LEAST_TOKENS = 512
_FUSED_WITH_THEIR_READER = ("Split", "QuantizeLinear", "DequantizeLinear")
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


class Piece(NamedTuple):
    onnx: bytes  # its inputs and outputs are numbered
    shapes: dict[str, ShapeRange]


class Cut(NamedTuple):
    pieces: list[Piece]
    program: Program


def cuts_at_attention(graph: bytes, shapes: Mapping[str, ShapeRange]) -> Iterator[Cut]:
    """At every attention that is worth it, and then again and again without those that have the fewest tokens."""
    import onnx

    model = onnx.load_from_string(graph)
    ends = [{name: shape[end] for name, shape in shapes.items()} for end in range(3)]
    tuned = ShapeFinder(model).values(ends[1])
    tokens = {node.output[0]: _tokens_if_plain(node, tuned) for node in model.graph.node}
    for least in sorted({count for count in tokens.values() if count >= LEAST_TOKENS}):
        cuts = {name for name, count in tokens.items() if count >= least}
        yield _cut(onnx.load_from_string(graph), cuts, ends)


def _cut(model: Any, cuts: Collection[str], ends: list[dict[str, Shape]]) -> Cut:
    finder = ShapeFinder(model)
    attentions = _take_out(model.graph, cuts)
    writer = _PieceWriter(model, [finder.values(end) for end in ends])
    groups = _nodes_by_piece(model.graph, attentions)
    reads = [_read_from_outside(nodes, writer.initializers) for nodes in groups]
    asked = {model.graph.output[0].name, *(name for names in reads for name in names)}
    asked |= {name for attention in attentions for name in attention.inputs}

    pieces: list[Piece] = []
    known: dict[Any, int] = {}
    steps: list[RunPiece | Attend] = []
    for index, (nodes, inputs) in enumerate(zip(groups, reads, strict=True)):
        outputs = [name for node in nodes for name in node.output if name in asked]
        piece = writer.piece(nodes, inputs, outputs)
        key = (piece.onnx, *piece.shapes.items())
        if known.setdefault(key, len(pieces)) == len(pieces):
            pieces.append(piece)
        steps += [RunPiece(known[key], inputs, outputs), *attentions[index : index + 1]]
    return Cut(pieces, Program([value.name for value in model.graph.input], steps))


def _tokens_if_plain(node: Any, values: Mapping[str, Value]) -> int:
    """0 for any node but an attention that PyTorch can take over."""
    if node.op_type != "Attention" or any(node.input[3:]) or any(node.output[1:]):
        return 0
    query, key, value = (values[name].shape for name in node.input[:3])
    is_plain = not any(each.i or each.f for each in node.attribute if each.name in ("is_causal", "softcap"))
    has_equal_heads = len(query) == 4 and query[1::2] == key[1::2] == value[1::2]
    return min(query[2], key[2]) if is_plain and has_equal_heads else 0


def _take_out(graph: Any, cuts: Collection[str]) -> list[Attend]:
    """Values cross a cut with tokens before heads, as the layers on both sides have them, so the transposes cancel."""
    from onnx import NodeProto, helper

    def swap(source: str, target: str) -> Any:
        return helper.make_node("Transpose", [source], [target], perm=_SWAP_HEADS_AND_TOKENS)

    nodes, attentions = [], []
    for node in graph.node:
        if (name := node.output[0]) not in cuts:
            nodes.append(NodeProto.FromString(node.SerializeToString()))
            continue
        scale = next((each.f for each in node.attribute if each.name == "scale"), None)
        attention = Attend([f"{name}/{part}" for part in "qkv"], [f"{name}/mixed"], scale)
        attentions.append(attention)
        nodes += map(swap, node.input, attention.inputs)
        # It stands for the attention, whose result has the query's shape.
        nodes += [
            helper.make_node("Identity", attention.inputs[:1], attention.outputs),
            swap(attention.outputs[0], name),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
    return attentions


def _nodes_by_piece(graph: Any, attentions: list[Attend]) -> list[list[Any]]:
    """A node runs as late as it can. One that costs nothing runs again wherever it is needed, to save a copy."""
    from_shapes = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if node.op_type == "Shape" or from_shapes.issuperset(node.input):
            from_shapes.update(node.output)
    needed: dict[str, set[int]] = defaultdict(set)
    needed[graph.output[0].name].add(len(attentions))
    for index, attention in enumerate(attentions):
        needed.update({name: {index} for name in attention.inputs})
    attended = {attention.outputs[0] for attention in attentions}
    groups: list[list[Any]] = [[] for _ in range(len(attentions) + 1)]
    for node in reversed(graph.node):
        places = {place for name in node.output if name for place in needed[name]}
        if places and node.output[0] not in attended:
            is_free = node.output[0] in from_shapes or node.op_type in _FUSED_WITH_THEIR_READER
            for place in places if is_free else [min(places)]:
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
