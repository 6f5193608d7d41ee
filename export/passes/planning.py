"""A traced network to a plan: its partition, an engine for each distinct subgraph, and the steps as JSON."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import sympy
import torch
from torch.nn import functional

from ...runtime.cache import DiskCache
from ...runtime.dtypes import dtype_name
from ...runtime.engine import Backend, Plan, ShapeRange, input_name
from ...runtime.errors import ACCELERATE_INSTEAD, BackendError, UnsupportedError
from ...runtime.program import stored
from ...runtime.program.graph import Node, Value, evaluated
from ...runtime.program.stored import STEPS, Step, StoredProgram, attention, subgraph_prefix
from ...runtime.program.subgraph import Subgraph, stored_shape
from ...runtime.progress import OnProgress, part_of
from ..attention_flags import has_attention_flag
from ..spec import GraphSpec
from ..trace.network import Sides, boundary, trace_network
from ..trace.recorder import given
from ..trace.views import aten
from .kernel_choice import ATTENTION, MATMULS, pytorch_is_faster
from .layers import packed_linear
from .partition import partition

logger = logging.getLogger(__name__)

T = TypeVar("T")
V = TypeVar("V")

# Below this area, a call takes too little time to repay a second profile.
_LEAST_TUNED_PIXELS = 256 * 256
_NAMES = {function: name for name, function in stored.FUNCTIONS.items()} | {
    aten.reshape.default: "reshape",
    aten._unsafe_view.default: "reshape",
    aten.stack.default: "stack",
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), "arange"),
    aten.zeros.default: "zeros",
}
_SAME_ARITHMETIC = {"CleanDiv": "FloorDiv", "PythonMod": "Mod"}
_OF_MEMORY_ALONE = ("layout", "memory_format", "pin_memory")


class _Build(NamedTuple):
    """What tells one engine from another."""

    graph: bytes
    ranges: tuple[tuple[str, ShapeRange], ...]
    constants: tuple[tuple[str, str], ...]  # each input's name in the subgraph and in the network
    multiplies: bool


def gets_static_kernels(spec: GraphSpec, backend: Backend) -> bool:
    """Whether the tuned size gets static-shape kernels."""
    tuned, is_ranged = spec.profile.opt, bool(spec.profile.ranged_axes)
    return backend.has_static_kernels and is_ranged and tuned.width * tuned.height >= _LEAST_TUNED_PIXELS


def static_if_right(build: Callable[[bool], T], check: Callable[[T], V], static: bool) -> tuple[T, V]:
    """TensorRT-RTX's static-shape kernels have faults that its dynamic-shape ones have not."""
    if static:
        try:
            return (built := build(True)), check(built)
        except BackendError as error:
            logger.warning("TensorRT Anvil: the static-shape kernels failed, so it builds without them. %s", error)
    return (built := build(False)), check(built)


class Planner:
    def __init__(self, spec: GraphSpec, backend: Backend, cache: DiskCache, on_progress: OnProgress) -> None:
        trace, sides = trace_network(spec, on_progress)
        for node in trace.nodes:
            for value in node.outputs:
                value.device = backend.device
        attends = has_attention_flag() or pytorch_is_faster(ATTENTION, backend, spec.dtype, cache)
        holes: list[Any] = [attention] * attends
        holes += [functional.linear] * (attends and pytorch_is_faster(MATMULS, backend, spec.dtype, cache))
        may_enter = {attention, functional.linear, packed_linear, aten.convolution.default}.difference(holes)
        inside = [node for node in trace.nodes if node.op in may_enter and backend.multiplies_in(node.outputs[0].dtype)]
        reads = Counter(value for node in trace.nodes for value in node.inputs)
        # TensorRT would copy a convolution's weights into its own layout at every call, if they were inputs.
        of_convolutions = (node.args[1:3] for node in inside if node.op is aten.convolution.default)
        names = {node.outputs[0]: node.args[0].path for node in trace.nodes if node.op is given}
        constant = {
            value
            for values in of_convolutions
            if all(each is None or (names.get(each) in spec.weights and reads[each] == 1) for each in values)
            for value in filter(None, values)
        }
        self.constants = {names[value] for value in constant}
        self._backend, self._sides, self._names = backend, sides, dict(names)
        self._ends = [
            _sizes(sides, spec.inputs_at(end)) for end in (spec.profile.min, spec.profile.opt, spec.profile.max)
        ]
        self._builds: dict[_Build, int] = {}
        steps = [each for node in partition(trace, dict.fromkeys(inside), backend) for each in self._stored(node)]
        steps.append(Step("aten.alias.default", [self._encoded(trace.result)], ["result"]))
        # With the inputs that no step reads, as each call brings those too.
        dtypes = {name: each.dtype for name, each in spec.trace_inputs.items()}
        dtypes |= {name: value.dtype for value, name in names.items()}
        self.program = StoredProgram({name: dtype_name(dtype) for name, dtype in dtypes.items()}, steps)

    def build(self, weights: Mapping[str, torch.Tensor], refits: bool, on_progress: OnProgress, static: bool) -> Plan:
        plan, count = {STEPS: self.program.to_tensor()}, len(self._builds)
        for job, index in self._builds.items():
            ranges, constants = dict(job.ranges), {own: weights[name] for own, name in job.constants}
            # Between matmuls there is too little to gain, and TensorRT-RTX 1.6 can fail to refit a second profile.
            is_worth_it = static and job.multiplies and not (refits and constants)
            tuned = [{name: each.opt for name, each in ranges.items()}] * is_worth_it
            progress = part_of(on_progress, index / count, (index + 1) / count)
            built = self._backend.build(job.graph, ranges, constants, list(constants) * refits, progress, tuned)
            plan |= {subgraph_prefix(index) + name: tensor for name, tensor in built.items()}
        return plan

    def _stored(self, node: Node) -> list[Step]:
        if node.op in (given, boundary):
            self._names.update(zip(node.outputs, map(self._names.__getitem__, node.inputs), strict=False))
            return []
        outputs = [self._names.setdefault(value, f"#{len(self._names)}") for value in node.outputs]
        if isinstance(subgraph := node.op, Subgraph):
            return self._subgraph(subgraph, node, outputs)
        kwargs = {name: self._encoded(each) for name, each in node.kwargs.items() if name not in _OF_MEMORY_ALONE}
        return [Step(_name_of(node.op), self._encoded(node.args), outputs, kwargs)]

    def _subgraph(self, subgraph: Subgraph, node: Node, outputs: list[str]) -> list[Step]:
        steps, args, ranges, constants = [], [], [], []
        for index, value in enumerate(node.args):
            name = self._names[value]
            if name in self.constants:
                constants.append((input_name(index), name))
            elif not all(isinstance(side, int) for side in value.shape):
                ranges.append(
                    (input_name(index), ShapeRange(*(evaluated(stored_shape(value), at) for at in self._ends)))
                )
            if value.order:
                steps.append(
                    Step("aten.permute.default", [{"value": name}, list(value.order)], [name := f"{name}/stored"])
                )
            args.append({"value": name})
        job = _Build(subgraph.graph, tuple(ranges), tuple(constants), subgraph.multiplies)
        steps.append(Step(self._builds.setdefault(job, len(self._builds)), args, outputs))
        for value, name in zip(node.outputs, outputs, strict=True):
            if order := value.order:
                steps.append(
                    Step("aten.permute.default", [{"value": name}, list(map(order.index, sorted(order)))], [name])
                )
        return steps

    def _encoded(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self._encoded, argument))
        if isinstance(argument, Value):
            return {"value": self._names[argument]}
        if isinstance(argument, torch.dtype | torch.device):
            return {"dtype": dtype_name(argument)} if isinstance(argument, torch.dtype) else {"device": None}
        if not isinstance(argument, sympy.Expr):
            return argument
        if argument.is_number or argument.is_symbol:
            return int(argument) if argument.is_number else {"side": list(self._sides[argument])}
        if argument.is_Pow and argument.exp.is_positive:
            return {"Mul": self._encoded([argument.base] * int(argument.exp))}
        if (kind := _SAME_ARITHMETIC.get(name := type(argument).__name__, name)) not in stored.ARITHMETIC:
            raise UnsupportedError(
                f"A bundle cannot hold the size {argument}. Export one size, or {ACCELERATE_INSTEAD}."
            )
        return {kind: self._encoded(argument.args)}


def _sizes(sides: Sides, inputs: Mapping[str, torch.Tensor]) -> dict[sympy.Symbol, sympy.Integer]:
    return {symbol: sympy.Integer(inputs[name].shape[axis]) for symbol, (name, axis) in sides.items()}


def _name_of(op: Any) -> str:
    try:
        stored.op_named(name := _NAMES.get(op) or str(op))
    except (ValueError, AttributeError) as error:
        raise UnsupportedError(
            f"The network calls {getattr(op, '__name__', op)}, which a bundle cannot hold. "
            f"To run it on engines, {ACCELERATE_INSTEAD}."
        ) from error
    return name
