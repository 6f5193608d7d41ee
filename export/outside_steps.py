"""Finds what PyTorch can take over from a graph: plain attentions, and the large matrix products around them."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ..runtime.cut_program import Attend, Multiply
from ..runtime.dtypes import ONNX_TYPES, dtype_name
from .value_shapes import Value

# Of a matrix. With fewer, a product takes less time than the launch of another piece.
LEAST_ELEMENTS = 2**21
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_FLOATS = {number: dtype_name(dtype) for dtype, number in ONNX_TYPES.items() if dtype.is_floating_point}


def tokens_if_plain(node: Any, values: Mapping[str, Value]) -> int:
    """0 for any node but an attention that PyTorch can take over."""
    if node.op_type != "Attention" or any(node.input[3:]) or any(node.output[1:]):
        return 0
    query, key, value = (values[name].shape for name in node.input[:3])
    is_plain = not any(each.i or each.f for each in node.attribute if each.name in ("is_causal", "softcap"))
    has_equal_heads = len(query) == 4 and query[1::2] == key[1::2] == value[1::2]
    return min(query[2], key[2]) if is_plain and has_equal_heads else 0


def take_out_attentions(graph: Any, cuts: Collection[str]) -> list[Attend]:
    """Values cross a cut with tokens before heads, as the layers on both sides have them, so the transposes cancel."""
    from onnx import NodeProto, helper

    def swap(source: str, target: str) -> Any:
        return helper.make_node("Transpose", [source], [target], perm=_SWAP_HEADS_AND_TOKENS)

    nodes, attentions = [], []
    for node in graph.node:
        if (name := node.output[0]) not in cuts:
            nodes.append(NodeProto.FromString(node.SerializeToString()))
            continue
        attention = Attend([f"{name}/{part}" for part in "qkv"], [f"{name}/mixed"], _setting(node, "scale"))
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


class ProductFinder:
    """Linear layers on the main stream of tokens. Each takes along what would otherwise need a piece of its own."""

    def __init__(self, graph: Any, ends: list[dict[str, Value]], attentions: list[Attend]) -> None:
        self._graph, self._ends, self._tuned = graph, ends, ends[1]
        self._inputs = {value.name for value in graph.input}
        self._attended = {attention.outputs[0] for attention in attentions}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[Any]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._least_tokens = max(math.prod(self._tuned[name].shape[:2]) for name in self._attended) / 2

    def products(self) -> list[Multiply]:
        return [step for node in self._graph.node if node.op_type == "MatMul" for step in self._steps_for(node)]

    def _steps_for(self, node: Any) -> list[Multiply]:
        rows, matrix = node.input[0], self._source(node.input[1], [1, 0])
        if matrix not in self._inputs or not self._is_worth_a_cut(rows, matrix):
            return []
        factors, result, bias = self._factors(rows), node.output[0], None
        shape, dtype = list(self._tuned[matrix].shape), _FLOATS[self._tuned[matrix].element_type]
        if (add := self._only_reader(result, "Add")) and self._is_bias(add.input[1], shape[0]):
            result, bias = add.output[0], add.input[1]
        # Computed in parts, the result need not be kept whole until its last part is read.
        split = self._only_reader(result, "Split")
        steps, start, axes = [], 0, len(self._tuned[rows].shape)
        for part in split.output if split and self._is_on_last_axis(split) else [result]:
            span, gelu = [start, start := start + self._tuned[part].shape[-1]], None
            if activation := self._only_reader(part, "Gelu"):
                part, gelu = activation.output[0], _setting(activation, "approximate", b"none").decode()
            inputs = [*factors, matrix, *([bias] if bias else [])]
            steps.append(Multiply(inputs, [part], len(factors), axes, shape, dtype, span, gelu))
        return steps

    def _is_worth_a_cut(self, rows: str, matrix: str) -> bool:
        is_large = math.prod(self._tuned[matrix].shape) >= LEAST_ELEMENTS
        is_main = math.prod(self._tuned[rows].shape[:-1]) >= self._least_tokens
        # A slice of an attention's result would need a piece that does nothing but copy it.
        is_slice = rows in self._makers and self._makers[rows].op_type == "Slice"
        is_plain = self._tuned[matrix].element_type in _FLOATS and self._inputs.isdisjoint(self._factors(rows))
        return is_large and is_main and is_plain and not is_slice

    def _factors(self, rows: str) -> list[str]:
        node = self._makers.get(rows)
        is_joined = node is not None and node.op_type == "Concat" and self._is_on_last_axis(node)
        return [self._unmerged(name) for name in (self._makers[rows].input if is_joined else [rows])]

    def _unmerged(self, name: str) -> str:
        """An attention's result, if `name` is that with its heads side by side."""
        if (node := self._makers.get(name)) is None or node.op_type != "Reshape":
            return name
        mixed = self._source(self._source(node.input[0], _SWAP_HEADS_AND_TOKENS), _SWAP_HEADS_AND_TOKENS)
        is_merged = mixed in self._attended and all(end[name].shape[:-1] == end[mixed].shape[:2] for end in self._ends)
        return mixed if is_merged else name

    def _source(self, name: str, order: list[int]) -> str:
        """What `name` is this transpose of, or nothing."""
        node = self._makers.get(name)
        return node.input[0] if node and node.op_type == "Transpose" and _setting(node, "perm") == order else ""

    def _only_reader(self, name: str, kind: str) -> Any:
        readers, is_output = self._readers[name], name == self._graph.output[0].name
        return readers[0] if not is_output and [node.op_type for node in readers] == [kind] else None

    def _is_bias(self, name: str, length: int) -> bool:
        return name in self._inputs and all(end[name].shape == (length,) for end in self._ends)

    def _is_on_last_axis(self, node: Any) -> bool:
        return _setting(node, "axis", 0) in (-1, len(self._tuned[node.input[0]].shape) - 1)


def _setting(node: Any, name: str, default: Any = None) -> Any:
    from onnx import helper

    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
