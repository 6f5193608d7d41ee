"""The ways to partition a traced call: with its layers inside the engines, and between them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from ...export.passes import kernel_choice, layers
from ...export.passes.kernel_choice import ATTENTION, AUTO, ENGINE, PYTORCH
from ...export.passes.partition import partition
from ...export.trace import holes
from ...runtime.engine import Backend
from ...runtime.program.graph import Node, Source
from ...runtime.program.subgraph import Subgraph
from .. import folders
from .kinds import Match

INSIDE, BETWEEN = "layers inside the engines", "layers between the engines"
_MOST_MIXES = 2  # of weight formats that get engines of their own. A mixed file may have another in each block.


class Partitioner:
    def __init__(self, backend: Backend, attention: str, matmuls: str) -> None:
        self._backend, self._attention, self._matmuls = backend, attention, matmuls

    def forms(self, match: Match, mixes: list[Any]) -> tuple[Any, ...]:
        """What the candidates depend on in this call. `mixes` has the weight formats that the trace has met."""
        found = [match.values[node.args[0].index] for node in match.traced.trace.layers]
        # Offloaded layers arrive one by one, each while the one before it computes.
        may_enter = self._matmuls != PYTORCH and holes.are_resident(found, self._backend.device)
        return may_enter, *self._layer_forms(found, mixes), *_attention_forms(match)

    def candidates(self, match: Match, forms: tuple[Any, ...]) -> dict[str, list[Node]]:
        trace, backend, (may_enter, *others) = match.traced.trace, self._backend, forms
        known, inside = dict[Node, Any](), dict[Node, Any]()
        for node, form in zip([*trace.layers, *trace.attentions], others, strict=True):
            if not (form and backend.multiplies_in(dtype := node.outputs[0].dtype)):
                continue
            if node.op is holes.call_layer:
                shape = holes.layer_shape(match.values[node.args[0].index])
                if shape and shape[0] != holes.NORM and len(node.args) == 2 and not node.kwargs:
                    known[node] = shape, form
            elif layers.has_onnx_form(node) and self._takes_attention(dtype):
                inside[node] = None
        products = (node for node in trace.products if backend.multiplies_in(node.outputs[0].dtype))
        inside |= {**known, **dict.fromkeys(products)} if may_enter else {}
        wanted = {INSIDE: inside} if inside else {}
        if not inside or ENGINE not in (self._matmuls, self._attention):
            wanted[BETWEEN] = {}
        partitions, steps = match.traced.partitions, {}
        for name, closed in wanted.items():
            between = {node: each for node, each in known.items() if node not in closed}
            if (key := (tuple(closed.items()), tuple(between.items()))) not in partitions:
                partitions[key] = partition(trace, closed, backend, between)
            steps[name] = partitions[key]
        return {name: each for name, each in steps.items() if subgraphs_in(each)}

    def _layer_forms(self, found: list[Any], mixes: list[Any]) -> list[Any]:
        """How each layer uses its weights in this call, if that is known."""
        if holes.has_own_functions():
            forms = [holes.form_of(layer, self._backend.takes_fp8) for layer in found]
            if forms not in mixes and (len(mixes) < _MOST_MIXES or self._matmuls == ENGINE):
                mixes.append(forms)
            if forms in mixes:
                return forms
        return [None] * len(found)

    def _takes_attention(self, dtype: torch.dtype) -> bool:
        if self._attention != AUTO:
            return self._attention == ENGINE
        can_measure = self._backend.device.type == "cuda" and self._backend.is_capturable and dtype.itemsize == 2
        return can_measure and not pytorch_attends_faster(self._backend, dtype)


def subgraphs_in(steps: list[Node]) -> list[Subgraph]:
    ops: list[Any] = [step.op for step in steps]
    return [op for op in ops if isinstance(op, Subgraph)]


@functools.cache
def pytorch_attends_faster(backend: Backend, dtype: torch.dtype) -> bool:
    return kernel_choice.pytorch_is_faster(ATTENTION, backend, dtype, folders.cache())


def _attention_forms(match: Match) -> Iterator[bool]:
    for node in match.traced.trace.attentions:
        given = node.args[0], node.kwargs.get("transformer_options"), node.kwargs.get("preferred_attention")
        read = (each.args[0] if isinstance(each, Node) else each for each in given)  # a copy of the options
        yield holes.is_exact_attention(*(match.values[e.index] if isinstance(e, Source) else e for e in read))
