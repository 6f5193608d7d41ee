"""Runs the steps of a partitioned graph, at one size."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .graph import Node, Sizes, Source, Value, evaluated, leaves

Getter = Callable[[list[Any]], Any]


class Program:
    def __init__(self, steps: Sequence[Node], result: Any, sizes: Sizes, launchers: Mapping[Any, Any]) -> None:
        """`launchers` has what to call instead of each op that is a subgraph."""
        outputs = [output for step in steps for output in step.outputs]
        # Counted from the end of a call's list, which starts with what the guards have read.
        self._slots = {output: index - len(outputs) for index, output in enumerate(outputs)}
        last_use = {value: step for step in steps for value in (*step.outputs, *step.inputs) if value in self._slots}
        kept = [leaf for leaf in leaves(result) if isinstance(leaf, Value)]
        freed = defaultdict(list)
        for value in last_use.keys() - set(kept):
            freed[last_use[value]].append(self._slots[value])
        self._empty = [None] * len(outputs)
        self._steps = [
            (
                self._getter(Node(launchers.get(step.op, step.op), *evaluated((step.args, step.kwargs), sizes))),
                [self._slots[output] for output in step.outputs],
                freed[step],
            )
            for step in steps
        ]
        self._result = self._getter(evaluated(result, sizes))

    def __call__(self, sources: list[Any]) -> Any:
        slots = sources + self._empty
        for run, written, freed in self._steps:
            result = run(slots)
            for slot, tensor in zip(written, result if isinstance(result, list | tuple) else (result,), strict=False):
                slots[slot] = tensor
            result = tensor = None
            for slot in freed:
                slots[slot] = None
        return self._result(slots)

    def _getter(self, nest: Any) -> Getter:
        if isinstance(nest, Value | Source):
            return operator.itemgetter(nest.index if isinstance(nest, Source) else self._slots[nest])
        if isinstance(nest, Node):
            op, args, kwargs = nest.op, self._getter(list(nest.args)), self._getter(nest.kwargs)
            return lambda slots: op(*args(slots), **kwargs(slots))
        if not any(isinstance(leaf, Value | Source) for leaf in leaves(nest)):
            return lambda slots: nest
        if isinstance(nest, dict):
            named = {key: self._getter(each) for key, each in nest.items()}
            return lambda slots: {key: get(slots) for key, get in named.items()}
        kind, getters = type(nest), [self._getter(each) for each in nest]
        return lambda slots: kind([get(slots) for get in getters])
