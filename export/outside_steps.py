"""Finds what PyTorch can take over from a graph: plain attentions, and the blocks' matrix products."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..runtime.cut_program import Attend, Multiply
from ..runtime.dtypes import ONNX_TYPES, dtype_name
from ..runtime.onnx_nodes import replace_nodes
from .value_shapes import Value

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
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
    from onnx import helper

    def swap(source: str, target: str) -> Any:
        return helper.make_node("Transpose", [source], [target], perm=SWAP_HEADS_AND_TOKENS)

    nodes, attentions = [], []
    for node in graph.node:
        if (name := node.output[0]) not in cuts:
            nodes.append(node)
            continue
        attention = Attend([f"{name}/{part}" for part in "qkv"], [f"{name}/mixed"], setting_of(node, "scale"))
        attentions.append(attention)
        nodes += map(swap, node.input, attention.inputs)
        # It stands for the attention, whose result has the query's shape.
        nodes += [
            helper.make_node("Identity", attention.inputs[:1], attention.outputs),
            swap(attention.outputs[0], name),
        ]
    replace_nodes(graph, nodes)
    return attentions


class Products(NamedTuple):
    steps: list[Multiply]
    early: Collection[str]  # the values that depend on no step
    in_first: list[str]  # those of them that the first piece must compute, so that all blocks have equal pieces


class ProductFinder:
    """Each linear layer takes along what would otherwise need a piece of its own."""

    def __init__(self, graph: Any, ends: list[dict[str, Value]], attentions: list[Attend]) -> None:
        self._graph, self._ends, self._tuned = graph, ends, ends[1]
        self._inputs = {value.name for value in graph.input}
        self._attended = {attention.outputs[0] for attention in attentions}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[Any]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def products(self, matrices: Collection[str]) -> Products:
        steps = [step for node in self._graph.node for step in self._steps_for(node, matrices)]
        most = max(math.prod(self._tuned[name].shape[:2]) for name in self._attended)
        is_main = [2 * math.prod(self._tuned[step.outputs[0]].shape[:-1]) >= most for step in steps]
        # Those before the first on the main stream of tokens, such as its modulation, would need one more piece.
        first = is_main.index(True) if any(is_main) else len(steps)
        early = self._known_at_the_start(self._attended | {step.outputs[0] for step in steps[first:]})
        # Every block computes the same activation of the time embedding.
        products = [step._replace(inputs=[early.get(name, name) for name in step.inputs]) for step in steps[first:]]
        in_first = [step.outputs[0] for step in steps[:first]] + [name for step in products for name in step.inputs]
        return Products(products, early.keys(), [name for name in in_first if name in early])

    def _known_at_the_start(self, results: Collection[str]) -> dict[str, str]:
        """The nodes' values that depend on none of `results`, each with the first one that is computed alike."""
        given = {"": "", **{name: name for name in self._inputs}}
        given_data = {each.name: self._tuned[each.name].data or each.name for each in self._graph.initializer}
        first_alike: dict[Any, str] = {}
        known: dict[str, str] = {}
        for node in self._graph.node:
            read = [known.get(name, given.get(name, given_data.get(name))) for name in node.input]
            if None not in read:
                form = (node.op_type, len(node.output), *(each.SerializeToString() for each in node.attribute), *read)
                for index, name in enumerate(node.output):
                    if name and name not in results:
                        known[name] = first_alike.setdefault((index, form), name)
        return known

    def _steps_for(self, node: Any, matrices: Collection[str]) -> list[Multiply]:
        if (matrix := self._matrix_of(node)) not in matrices or not self._is_worth_a_cut(node.input[0]):
            return []
        factors, result, bias = self._factors(node.input[0]), node.output[0], list(filter(None, node.input[2:]))
        shape, dtype = list(self._tuned[matrix].shape), _FLOATS[self._tuned[result].element_type]
        if not bias and (add := self._only_reader(result, "Add")) and self._is_bias(add.input[1], shape[0]):
            result, bias = add.output[0], [add.input[1]]
        if not all(self._is_bias(name, shape[0]) for name in bias):
            return []
        steps, start, axes = [], 0, len(self._tuned[result].shape)
        for part in self._parts(result):
            channels, gelu = [start, start := start + self._tuned[part].shape[-1]], None
            if activation := self._only_reader(part, "Gelu"):
                part, gelu = activation.output[0], setting_of(activation, "approximate", b"none").decode()
            steps.append(Multiply([*factors, matrix, *bias], [part], len(factors), axes, shape, dtype, channels, gelu))
        return steps

    def _matrix_of(self, node: Any) -> str:
        """In a linear layer's layout, or nothing."""
        if node.op_type not in ("MatMul", "Gemm") or setting_of(node, "transA", 0):
            return ""
        if (setting_of(node, "alpha", 1), setting_of(node, "beta", 1)) != (1, 1):
            return ""
        return str(node.input[1]) if setting_of(node, "transB", 0) else self._source(node.input[1], [1, 0])

    def _is_worth_a_cut(self, rows: str) -> bool:
        """A slice of an attention's result, or an input of the graph, would need a piece that only copies it."""
        return self._inputs.isdisjoint(self._factors(rows)) and self._makers[rows].op_type != "Slice"

    def _parts(self, result: str) -> list[str]:
        """An MLP that shares its first layer with an attention can then wait until that has run."""
        split = self._only_reader(result, "Split")
        is_shared = split and self._is_on_last_axis(split) and self._only_reader(split.output[-1], "Gelu")
        return list(split.output) if is_shared else [result]

    def _factors(self, rows: str) -> list[str]:
        node = self._makers.get(rows)
        is_joined = node is not None and node.op_type == "Concat" and self._is_on_last_axis(node)
        return [self._unmerged(name) for name in (self._makers[rows].input if is_joined else [rows])]

    def _unmerged(self, name: str) -> str:
        """An attention's result, if `name` is that with its heads side by side."""
        if (node := self._makers.get(name)) is None or node.op_type != "Reshape":
            return name
        mixed = self._source(self._source(node.input[0], SWAP_HEADS_AND_TOKENS), SWAP_HEADS_AND_TOKENS)
        is_merged = mixed in self._attended and all(end[name].shape[:-1] == end[mixed].shape[:2] for end in self._ends)
        return mixed if is_merged else name

    def _source(self, name: str, order: list[int]) -> str:
        """What `name` is this transpose of, or nothing."""
        node = self._makers.get(name)
        return node.input[0] if node and node.op_type == "Transpose" and setting_of(node, "perm") == order else ""

    def _only_reader(self, name: str, kind: str) -> Any:
        readers, is_output = self._readers[name], name == self._graph.output[0].name
        return readers[0] if not is_output and [node.op_type for node in readers] == [kind] else None

    def _is_bias(self, name: str, length: int) -> bool:
        return name in self._inputs and all(end[name].shape == (length,) for end in self._ends)

    def _is_on_last_axis(self, node: Any) -> bool:
        return setting_of(node, "axis", 0) in (-1, len(self._tuned[node.input[0]].shape) - 1)


def setting_of(node: Any, name: str, default: Any = None) -> Any:
    from onnx import helper

    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
