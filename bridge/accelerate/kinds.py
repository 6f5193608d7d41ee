"""The traces of each class of module. They hold no weights, so they serve every checkpoint."""

import inspect
import threading
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ...export.trace.block import trace
from ...export.trace.tracer import Trace
from ...runtime.errors import UnsupportedError
from ...runtime.program.graph import Node, Sizes

T = TypeVar("T")
_MOST_TRACES = 96  # a UNet has over a dozen kinds of residual block
_KEPT_NUMBERS = 256  # each block may have a number of its own
_tracing = threading.Lock()  # with several GPUs, ComfyUI samples on a thread for each


@dataclass(eq=False)
class Traced:
    trace: Trace
    sizes: OrderedDict[Any, Sizes | None] = field(default_factory=OrderedDict)  # by a call's numbers
    partitions: dict[Any, list[Node]] = field(default_factory=dict)
    choices: OrderedDict[Any, Any] = field(default_factory=OrderedDict)


class Match(NamedTuple):
    traced: Traced
    values: list[Any]  # of the trace's sources
    sizes: Sizes
    size: tuple[int, ...]  # those of them that the graph depends on


def recent(table: OrderedDict[Any, T], key: Any, make: Callable[[], T], most: int) -> T:
    if key not in table:
        table[key] = make()
        if len(table) > most:
            table.popitem(last=False)
    table.move_to_end(key)
    return table[key]


class Kind:
    def __init__(self, device: torch.device, static: bool) -> None:
        self._device, self._static = device, static
        self._traces: list[Traced] = []
        self._variable: set[str] = set()
        self._failures: dict[Any, Counter[str]] = defaultdict(Counter)  # by the types of the arguments

    def match(self, roots: list[Any], likeliest: Traced | None, before_tracing: Callable[[], None]) -> Match:
        changed: set[str] = set()
        for traced in [likeliest, *self._traces] if likeliest else self._traces:
            if (found := _match(traced, roots, changed)) is not None:
                return found
        _, args, kwargs, _ = roots
        failures = self._failures[tuple(map(_outline, (*args, *kwargs.values())))]
        # A block that fills a cache finds another state at each call, and each would cost a trace.
        if repeated := [reason for reason, count in failures.items() if count > 1]:
            raise UnsupportedError(repeated[0])
        if len(self._traces) >= _MOST_TRACES:
            raise UnsupportedError(f"What it reads has changed {_MOST_TRACES} times. Restart ComfyUI to try again.")
        before_tracing()
        with _tracing:
            made = trace(roots, self._device, self._variable | changed, self._static, guesses=not self._static)
            if type(made.failure) is UnsupportedError and str(made.failure) not in failures:
                # The code may not take these numbers as symbols.
                made = trace(roots, self._device, self._variable, self._static, guesses=False)
            else:
                self._variable |= changed
        if type(made.failure) is UnsupportedError:
            failures[str(made.failure)] += 1
        self._traces.insert(0, Traced(made))
        if (found := _match(self._traces[0], roots, set())) is None:
            raise UnsupportedError("What it reads changes as it runs.")
        return found


def _outline(argument: Any) -> Any:
    if isinstance(argument, types.FunctionType):
        return argument.__code__, *map(type, inspect.getclosurevars(argument).nonlocals.values())
    return type(argument)


def _match(traced: Traced, roots: list[Any], changed: set[str]) -> Match | None:
    symbols = traced.trace.symbols
    if (values := traced.trace.guards.passed_by(roots)) is None:
        return None
    numbers = symbols.numbers_in(values)
    if (sizes := recent(traced.sizes, numbers, lambda: symbols.sizes_for(numbers), _KEPT_NUMBERS)) is None:
        changed.update(symbols.changed(numbers))
        return None
    return Match(traced, values, sizes, tuple(sizes[each].p for each in traced.trace.used_symbols))
