"""The numbers of a traced call: which are symbols, what must hold of them, and the range for an engine."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ...runtime.program.graph import Sizes, Source, Value, evaluated, leaves
from .guards import MODULE, Guards

_LARGEST_TENSOR = 2**31 - 1  # TensorRT's, in items
_DOUBLINGS = 4
_FEW = 16  # up to here, a number is likelier a batch or an index than a count of tokens


class Symbols:
    def __init__(self, guards: Guards, variable: Collection[str], static: bool, guesses: bool) -> None:
        self.environment: Any = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._guards, self._variable, self._static, self._guesses = guards, variable, static, guesses
        self._indices: list[int] = []  # of the sources that hold the numbers
        self._numbers: dict[str, Any] = {}  # by path, each a constant or a symbol
        self._made: list[torch.SymInt] = []
        self._conditions: list[Any] = []
        self._derived: dict[sympy.Symbol, Any] = {}

    def shape(self, tensor: Source) -> list[Any]:
        source = self._guards.read(tensor, ".shape", operator.attrgetter("shape"))
        self._indices.append(source.index)
        # A 2 after the batch axis is one of RoPE's pairs, until it proves otherwise.
        sides = enumerate(self._guards.values[source.index])
        return [self._side(f"{source.path}[{n}]", side, not self._static and (side > 2 or not n)) for n, side in sides]

    def integer(self, source: Source) -> Any:
        self._indices.append(source.index)
        value = self._guards.values[source.index]
        is_count = self._guesses and value > _FEW and not source.path.startswith(MODULE.path)
        if not (is_count or source.path in self._variable) or value < 0:
            return self._numbers.setdefault(source.path, value)
        # The end of one range of tokens is the start of the next, or the length of a tensor.
        equal = next((each for each in self._made if each.node.hint == value > _FEW), None)
        if equal is None:
            return self._symbol(source.path, value, self.environment.create_unspecified_symbol, 0)
        self._numbers[source.path] = equal.node._expr
        return equal

    def real(self, source: Source) -> float | None:
        """None if it is an input."""
        if source.path in self._variable:
            return None
        self._indices.append(source.index)
        return float(self._numbers.setdefault(source.path, self._guards.values[source.index]))

    def _side(self, path: str, value: int, is_variable: bool) -> Any:
        if value < 2 or not (is_variable or path in self._variable):  # PyTorch's rules differ for sides of 0 and 1
            return self._numbers.setdefault(path, value)
        return self._symbol(path, value, self.environment.create_symbol, 2)

    def _symbol(self, path: str, value: int, create: Callable[..., sympy.Symbol], least: int) -> Any:
        symbol = self._numbers[path] = create(value, ConstantSource(f"size{len(self._made)}"), DimDynamic.DYNAMIC)
        self._conditions.append(sympy.Ge(symbol, least, evaluate=False))
        self._made.append(self.environment.create_symintnode(symbol, hint=value))
        return self._made[-1]

    def expression(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.SymInt):
            return leaf
        expression = leaf.node.expr
        return int(expression) if expression.is_number else expression

    def close(self) -> None:
        environment, symbols = self.environment, {each.node._expr: each.node.expr for each in self._made}
        self._derived = {symbol: final for symbol, final in symbols.items() if symbol != final}
        self._conditions += list({guard.expr: None for guard in environment.guards})
        self._conditions += [sympy.Eq(*pair, evaluate=False) for pair in self._derived.items()]
        self.environment, self._made = None, []
        # From a * b == a * c, PyTorch does not conclude that b == c. Neither could then be given a range alone.
        for each in (each for each in self._conditions if isinstance(each, sympy.Eq) and each.rhs.is_Mul):
            first, second = (each.lhs / each.rhs).xreplace(self._derived).as_numer_denom()
            if first.is_Symbol and second.is_Symbol:
                same = {first: second}
                self._derived = {symbol: final.xreplace(same) for symbol, final in self._derived.items()} | same

    def numbers_in(self, values: list[Any]) -> tuple[Any, ...]:
        return tuple(map(values.__getitem__, self._indices))

    def sizes_for(self, numbers: tuple[Any, ...]) -> Sizes | None:
        """None if the graph does not hold for them."""
        sizes: dict[sympy.Symbol, sympy.Integer] = {}
        for traced, number in zip(self._numbers.values(), leaves(numbers), strict=True):
            if (
                sizes.setdefault(traced, sympy.Integer(number)) if isinstance(traced, sympy.Symbol) else traced
            ) != number:
                return None
        return sizes if self._hold(sizes) else None

    def changed(self, numbers: tuple[Any, ...]) -> set[str]:
        """The paths of the constants that these differ from."""
        pairs = zip(self._numbers.items(), leaves(numbers), strict=True)
        return {path for (path, traced), now in pairs if not isinstance(traced, sympy.Symbol) and traced != now}

    def ends(self, sizes: Sizes, values: Iterable[Value]) -> tuple[Sizes, Sizes]:
        """Round sizes below and above these that the graph holds for. Calls of like size get the same ones."""
        shapes = list({value.shape for value in values if 0 not in value.shape})
        free = sorted((symbol for symbol in sizes if symbol not in self._derived), key=sizes.__getitem__)

        def moved(point: Sizes, symbol: sympy.Symbol, choices: Iterable[int]) -> Sizes:
            for choice in choices:
                trial = {**point, symbol: sympy.Integer(choice)}
                trial |= {each: final.xreplace(trial) for each, final in self._derived.items()}
                if self._hold(trial) and all(
                    min(shape, default=1) > 0 and math.prod(shape) <= _LARGEST_TENSOR
                    for shape in evaluated(shapes, trial)
                ):
                    return trial
            return point

        low = high = sizes
        for symbol in free:
            low = moved(low, symbol, [0, *(2**power for power in range(int(sizes[symbol]).bit_length()))])
        for symbol in reversed(free):
            bits = max(int(sizes[symbol]) - 1, 0).bit_length()
            high = moved(high, symbol, [2 ** max(bits + bits % 2, 10 if sizes[symbol] > _FEW else 0), 2**bits])
        for symbol in free[::-1] * _DOUBLINGS:
            high = moved(high, symbol, [2 * high[symbol]])
        return low, high

    def _hold(self, sizes: Sizes) -> bool:
        try:
            return all(condition.xreplace(sizes) for condition in self._conditions)
        except ZeroDivisionError:
            return False
