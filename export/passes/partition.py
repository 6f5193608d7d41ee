"""Divides a traced graph at its holes, into subgraphs for engines and steps for PyTorch."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from ...runtime.engine import Backend
from ...runtime.program.graph import Node, Value, leaves
from ...runtime.program.subgraph import Subgraph
from ..trace import holes
from ..trace.recorder import given
from ..trace.tracer import Trace
from ..trace.views import VIEWS, aten
from . import layers, operands
from .lowering import Lowering, lowering_of
from .onnx_graph import OnnxGraph

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_FASTER = (aten.native_layer_norm.default,)  # in an engine, even alone
_FREE = (*VIEWS, aten._unsafe_view.default)


def partition(
    trace: Trace, inside: Mapping[Node, Any], backend: Backend, between: Mapping[Node, Any] | None = None
) -> list[Node]:
    """`inside` has the holes to close: each layer with its shape and form, and each attention.

    `between` has the same for layers that stay holes, but whose operands the engines may prepare.
    """
    if between is None:
        return _Partition(trace, inside, backend).steps
    copy, nodes = operands.rewritten(trace, between)
    steps = _Partition(copy, {nodes[node]: each for node, each in inside.items()}, backend).steps
    results = dict(zip(leaves(trace.result), leaves(copy.result), strict=True))
    return steps + [Node(given, (new,), {}, [old]) for old, new in results.items() if isinstance(old, Value)]


class _Partition:
    def __init__(self, trace: Trace, inside: Mapping[Node, Any], backend: Backend) -> None:
        self._backend = backend
        self._lowered: dict[Node, tuple[Lowering, Node]] = {}  # with the node whose arguments it takes
        self._activated = {node.args[0] for node in trace.nodes if node.op is aten.silu.default}
        nodes = [each for node in trace.nodes for each in self._with_form(node, inside)]
        # A view is made again wherever it is read, as it costs nothing.
        self._views = {node for node in nodes if node.op in _FREE and node in self._lowered}
        nodes = [node for node in nodes if node not in self._views]
        results = [leaf for leaf in leaves([trace.result, trace.writes]) if isinstance(leaf, Value)]
        self.steps: list[Node] = []
        self._done: set[Node] = set()
        stages = self._stages(nodes)
        last_read = {each: index for index, stage in enumerate(stages) for node in stage for each in self._reads(node)}
        last_read |= dict.fromkeys(map(self._base, results), len(stages))
        for index, stage in enumerate(stages):
            is_fused = index % 2 and (len(stage) > 1 or any(node in inside or node.op in _FASTER for node in stage))
            if is_fused:
                outputs = [node.outputs[0] for node in stage if last_read.get(node.outputs[0], 0) > index]
                self._add_subgraph(stage, outputs, multiplies=any(node in inside for node in stage))
            for node in () if is_fused else stage:
                self._add_step(node)
        for value in results:
            self._add_step(value.node)
        self.steps += [Node(torch.Tensor.copy_, pair) for pair in trace.writes.items()]

    def _with_form(self, node: Node, inside: Mapping[Node, Any]) -> list[Node]:
        if node in inside and node.op is holes.call_layer:
            fetch = layers.weights_node(node, *inside[node])
            self._lowered[node] = layers.lower_layer, Node(node.op, (node.args[1], fetch.outputs, *inside[node]))
            return [fetch, node]
        if node in inside and node.op in layers.OF_A_NETWORK:
            self._lowered[node] = layers.OF_A_NETWORK[node.op], node
        elif node in inside:
            arguments = (list(node.args[2:5]), {**layers.attention_settings(node), "transformer_options": None})
            self._lowered[node] = layers.lower_attention, Node(node.op, arguments)
        elif node.op is holes.to_fp8:
            self._lowered[node] = layers.lower_to_fp8, node
        elif (lowering := lowering_of(node)) and self._suits_an_engine(node):
            self._lowered[node] = lowering, node
        return [node]

    def _suits_an_engine(self, node: Node) -> bool:
        backend, values = self._backend, [*node.inputs, node.outputs[0]]
        # Before a transpose, TensorRT-RTX 1.6 gets even the spelled-out one wrong: by 6% at 640x64x64.
        if node.op is torch.nn.functional.group_norm and node.outputs[0] not in self._activated:
            return False
        return (node.op in _FREE or not any(isinstance(leaf, sympy.Expr) for leaf in leaves(node))) and all(
            each.dtype in _FLOATS
            and backend.compute_dtype(each.dtype) == each.dtype
            and each.device == backend.device
            and 0 not in each.shape
            for each in values
        )

    def _reads(self, node: Node) -> list[Value]:
        return list(map(self._base, (self._lowered[node][1] if node in self._lowered else node).inputs))

    def _base(self, value: Value) -> Value:
        return self._base(value.node.args[0]) if value.node in self._views else value

    def _stages(self, nodes: list[Node]) -> list[list[Node]]:
        """PyTorch has the even ones. They are as few as can be, and each node is as late as can be."""
        first: dict[Node, int] = {}
        for node in nodes:
            ready = max((first[value.node] for value in self._reads(node)), default=0)
            first[node] = ready + (ready + (node in self._lowered)) % 2
        last = max(first.values(), default=0)
        due: dict[Node, int] = defaultdict(lambda: last)
        stages: list[list[Node]] = [[] for _ in range(last + 1)]
        for node in reversed(nodes):
            stage = due[node] - (due[node] + (node in self._lowered)) % 2
            stages[stage].insert(0, node)
            for value in self._reads(node):
                due[value.node] = min(due[value.node], stage)
        return stages

    def _add_step(self, node: Node) -> None:
        if node not in self._done:
            for value in node.inputs:
                self._add_step(value.node)
            self._done.add(node)
            self.steps.append(node)

    def _add_subgraph(self, nodes: list[Node], outputs: list[Value], multiplies: bool) -> None:
        own = set(nodes)
        inputs = list(dict.fromkeys(each for node in nodes for each in self._reads(node) if each.node not in own))
        graph = OnnxGraph(inputs)

        def lower(node: Node) -> None:
            lowering, call = self._lowered[node]
            for value in call.inputs:
                if value not in graph.values:
                    lower(value.node)
            graph.values[node.outputs[0]] = lowering(graph, node.outputs[0], *call.args, **call.kwargs)

        for node in nodes:
            lower(node)
        for size in graph.rulers:
            ruler = Node(torch.empty, ([size],), {"device": self._backend.device})
            ruler.outputs.append(Value((size,), torch.float32, self._backend.device, ruler))
            self._add_step(ruler)
            inputs += ruler.outputs
        self._done.update(nodes)
        subgraph: Any = Subgraph(graph.with_outputs(outputs), inputs, outputs, multiplies)
        self.steps.append(Node(subgraph, tuple(inputs), {}, outputs))
