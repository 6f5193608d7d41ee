"""What a trace has read, so that a later call can be shown to read the same."""

import operator
from collections.abc import Callable
from typing import Any

from ...runtime.program.graph import Source
from .functions import Binding

MODULE, ARGS, KWARGS, HELD = [Source(*each) for each in enumerate(("self", "args", "kwargs", "held"))]
EVERYTHING = Source(-1, "")  # all that has been read so far, as a list
_ANY = object()


class Guards:
    def __init__(self, roots: list[Any]) -> None:
        self.values = list(roots)  # of the traced call, until `close`
        self._reads: list[tuple[int, Callable[[Any], Any], Any]] = []
        self._sources: dict[str, Source] = {}
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._bound: list[Any] = []

    def read(self, parent: Source, label: str, getter: Callable[[Any], Any], must_match: bool = False) -> Source:
        if (path := parent.path + label) not in self._sources:
            value = getter(self.values if parent is EVERYTHING else self.values[parent.index])
            self._reads.append((parent.index, getter, value if must_match else _ANY))
            self._sources[path] = Source(len(self.values), path)
            self.values.append(value)
        return self._sources[path]

    def expect(self, parent: Source, label: str, getter: Callable[[Any], Any]) -> Any:
        """Returns what `getter` gives, which it must give for later calls too."""
        return self.values[self.read(parent, f" {label}", getter, must_match=True).index]

    def expect_same(self, first: Source, second: Source) -> None:
        label = f"{first.path} is {second.path}"
        self.expect(EVERYTHING, label, lambda values: values[first.index] is values[second.index])

    def expect_binding(self, binding: Binding) -> None:
        self._namespaces.append(binding.namespace)
        self._names.append(binding.name)
        self._bound.append(binding.value)

    def close(self) -> None:
        self.values, self._sources = [], {}

    def passed_by(self, roots: list[Any]) -> list[Any] | None:
        """Each source's value in this call, if the call reads what the trace read."""
        values = list(roots)
        try:
            for parent, getter, expected in self._reads:
                values.append(value := getter(values[parent] if parent >= 0 else values))
                if expected is not _ANY and value != expected:
                    return None
        except (AttributeError, LookupError, TypeError):
            return None
        return values if all(map(operator.is_, map(dict.get, self._namespaces, self._names), self._bound)) else None
