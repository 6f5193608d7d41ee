"""Puts a UNet's tokens before its batch rows, so that attention reads its heads where the products leave them.

TensorRT-RTX copies an Attention's three inputs and its result, to join rows and heads into one axis. It fuses a
product, softmax and product into the same kernel, and needs no copy if rows and heads lie side by side already.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..runtime.engine import ShapeRange
from ..runtime.onnx_nodes import replace_nodes
from .outside_steps import SWAP_HEADS_AND_TOKENS, setting_of, tokens_if_plain
from .value_shapes import Value, values_at_ends

_SWAP_ROWS_AND_TOKENS = [1, 0, 2]
_ELEMENTWISE = ("Add", "Mul", "Gelu")
_ALONG_AN_AXIS = {"LayerNormalization": -1, "Split": 0}  # with the axis that each has by default


def with_tokens_first(graph: bytes, shapes: Mapping[str, ShapeRange]) -> bytes:
    import onnx

    model = onnx.load_from_string(graph)
    writer = _Writer(model.graph, values_at_ends(model, shapes))
    for node in model.graph.node:
        writer.write(node)
    replace_nodes(model.graph, _needed(writer.nodes, model.graph.output))
    read = {name for node in model.graph.node for name in node.input}
    constants = [
        onnx.TensorProto.FromString(tensor.SerializeToString())
        for tensor in (*model.graph.initializer, *writer.constants.values())
        if tensor.name in read
    ]
    for field in ("initializer", "value_info"):
        model.graph.ClearField(field)
    model.graph.initializer.extend(constants)
    return bytes(model.SerializeToString())


class _Writer:
    """Each value keeps its name and layout, beside a swapped twin. Whichever of the two nothing reads is dropped."""

    def __init__(self, graph: Any, ends: list[dict[str, Value]]) -> None:
        self._ends, self._tuned = ends, ends[1]
        self._makers = {name: node for node in graph.node for name in node.output}
        self._swapped: dict[str, str] = {}
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}

    def write(self, node: Any) -> None:
        if self._treats_tokens_alike(node):
            inputs = [self._swap(name) if self._rank(name) == 3 else name for name in node.input]
            outputs = [f"{name}/swapped" for name in node.output]
            self._add(node.op_type, inputs, *outputs)
            self.nodes[-1].attribute.extend(node.attribute)
        elif sources := self._sources_of_attention(node):
            outputs = [self._attend(node, *sources)]
        else:
            self.nodes.append(node)
            return
        for name, swapped in zip(node.output, outputs, strict=True):
            self._swapped[name] = swapped
            self._add("Transpose", [swapped], name, perm=_SWAP_ROWS_AND_TOKENS)

    def _treats_tokens_alike(self, node: Any) -> bool:
        ranks = [self._rank(name) for name in node.input]
        if node.op_type in _ALONG_AN_AXIS:
            is_last = setting_of(node, "axis", _ALONG_AN_AXIS[node.op_type]) in (-1, 2)
            return is_last and ranks[0] == 3 and max(ranks[1:], default=0) <= 1
        if node.op_type in _ELEMENTWISE:
            return max(ranks) == 3 and 2 not in ranks
        return node.op_type == "MatMul" and ranks == [3, 2]

    def _sources_of_attention(self, join: Any) -> tuple[Any, list[str]] | None:
        """The plain attention whose heads `join` puts together, and its three inputs before they had heads."""
        if join.op_type != "Reshape" or not self._differ_by_heads(join.output[0], join.input[0]):
            return None
        attention = self._makers.get(self._before_heads_swap(join.input[0]))
        if attention is None or not tokens_if_plain(attention, self._tuned):
            return None
        splits = [self._makers.get(self._before_heads_swap(name)) for name in attention.input[:3]]
        sources = [
            split.input[0]
            for split in splits
            if split and split.op_type == "Reshape" and self._differ_by_heads(split.input[0], split.output[0])
        ]
        return (attention, sources) if len(sources) == 3 else None

    def _before_heads_swap(self, name: str) -> str:
        maker = self._makers.get(name)
        swaps = maker and maker.op_type == "Transpose" and setting_of(maker, "perm") == SWAP_HEADS_AND_TOKENS
        return maker.input[0] if maker and swaps else ""

    def _differ_by_heads(self, joined: str, split: str) -> bool:
        has_fixed_heads = len({end[split].shape[2:] for end in self._ends}) == 1
        keeps_tokens = all(end[joined].shape[:2] == end[split].shape[:2] for end in self._ends)
        return (self._rank(joined), self._rank(split)) == (3, 4) and has_fixed_heads and keeps_tokens

    def _attend(self, join: Any, attention: Any, sources: list[str]) -> str:
        from onnx import TensorProto

        name, query = join.output[0], self._tuned[attention.input[0]]
        _, heads, _, width = query.shape
        factor = self._constant(query.element_type, [], [setting_of(attention, "scale", width**-0.5)])
        # Unless it sees that all three have the same rows, TensorRT broadcasts them, and does not fuse the attention.
        rows = self._add("Shape", [self._swap(sources[0])], f"{name}/rows", start=1, end=2)
        same, per_token = (self._constant(TensorProto.INT64, [len(each)], each) for each in ([0], [heads, width]))
        split = self._add("Concat", [same, rows, per_token], f"{name}/split", axis=0)
        joined = self._constant(TensorProto.INT64, [3], [0, 0, heads * width])

        def heads_of(source: str, part: str, perm: list[int]) -> str:
            parted = self._add("Reshape", [self._swap(source), split], f"{name}/{part}/parted")
            return self._add("Transpose", [parted], f"{name}/{part}", perm=perm)

        q, k, v = map(heads_of, sources, "qkv", ([1, 2, 0, 3], [1, 2, 3, 0], [1, 2, 0, 3]))
        scores = self._add("MatMul", [self._add("Mul", [q, factor], f"{name}/scaled"), k], f"{name}/scores")
        mixed = self._add("MatMul", [self._add("Softmax", [scores], f"{name}/shares", axis=-1), v], f"{name}/mixed")
        by_token = self._add("Transpose", [mixed], f"{name}/by_token", perm=[2, 0, 1, 3])
        return self._add("Reshape", [by_token, joined], f"{name}/swapped")

    def _swap(self, name: str) -> str:
        if name not in self._swapped:
            self._swapped[name] = self._add("Transpose", [name], f"{name}/swapped", perm=_SWAP_ROWS_AND_TOKENS)
        return self._swapped[name]

    def _rank(self, name: str) -> int:
        return len(self._tuned[name].shape) if name else 0

    def _add(self, op: str, inputs: list[str], *outputs: str, **settings: Any) -> str:
        from onnx import helper

        self.nodes.append(helper.make_node(op, inputs, outputs, **settings))
        return outputs[0]

    def _constant(self, element_type: int, shape: list[int], values: Sequence[float]) -> str:
        from onnx import helper

        name = f"anvil/{element_type}/{values}"
        self.constants.setdefault(name, helper.make_tensor(name, element_type, shape, values))
        return name


def _needed(nodes: list[Any], outputs: Iterable[Any]) -> list[Any]:
    read, kept = {value.name for value in outputs}, []
    for node in reversed(nodes):
        if read.intersection(node.output):
            read.update(node.input)
            kept.append(node)
    return kept[::-1]
