"""Runs a whole network's plan: its engines, any steps of PyTorch's between them, and one CUDA graph around all."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..dtypes import named_dtype
from ..engine import Backend, Engine, Inputs, Launcher, Plan, Shape, Zeros, input_name, output_name
from ..errors import REEXPORT, USE_LESS_MEMORY, AnvilError, BackendError, ShortageError
from . import format_1
from .cuda_graphs import Replay, has_room_to_record
from .graph import Node, Source, Value
from .program import Program
from .stored import (
    STEPS,
    WEIGHT,
    Step,
    StoredProgram,
    attention,
    decoded,
    json_in,
    op_named,
    part_of_plan,
    subgraph_prefix,
)

logger = logging.getLogger(__name__)

_KEPT_SIZES = 4
_OF_A_WRONG_PROGRAM = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, AnvilError)
_OF_THE_DEVICE = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))


def program_in(plan: Plan) -> StoredProgram | None:
    """None if the plan is one engine. Raises ValueError for a program that cannot run."""
    try:
        if STEPS in plan:
            return StoredProgram.from_json(json_in(plan[STEPS])).checked()
        return format_1.converted(json_in(plan[format_1.PROGRAM])).checked() if format_1.PROGRAM in plan else None
    except _OF_A_WRONG_PROGRAM as error:
        raise ValueError(f"its steps cannot be read ({error!r:.200})") from error


def staging_bytes(plan: Plan, bound: Mapping[str, torch.Tensor]) -> int:
    """The most VRAM that a call takes for copies of streamed matrices. Each lasts for one step."""
    if (program := program_in(plan)) is None or not _has_short_steps(program):
        return 0
    matrices = {name: weight.nbytes for name, weight in bound.items() if weight.ndim == 2}
    return max(sum(matrices.get(name, 0) for name in step.inputs) for step in program.steps)


class Runner:
    def __init__(self, engines: Mapping[int, Engine], program: StoredProgram | None = None) -> None:
        """Without a program, there is one engine with one output."""
        self.engines, self.device = dict(engines), next(iter(engines.values())).device
        self._is_whole, self._program = program is None, program or _whole(self.engines[0])
        self._dtypes = {name: named_dtype(dtype) for name, dtype in self._program.inputs.items() if dtype}
        self._constants: dict[str, list[tuple[Engine, str]]] = {}  # by weight: where it lies, and its name there
        for step in (each for each in self._program.steps if isinstance(each.op, int)):
            taken = (engine := self.engines[int(step.op)]).input_dtypes
            for name, own in zip(step.inputs, self._names_in(step), strict=True):
                if own not in taken:
                    self._constants.setdefault(name, []).append((engine, own))
                elif name in self._program.inputs:
                    self._dtypes.setdefault(name, taken[own])
        self._own: dict[str, torch.Tensor] = {}
        self._bound: dict[str, torch.Tensor] = {}
        self._attention: Callable[..., torch.Tensor] = attention
        self._programs: dict[Any, tuple[Program, dict[Any, Launcher]]] = {}  # by layout
        self._layout: Any = None  # of the latest call
        self._like = torch.empty(0, device="meta")  # its result
        self._replay: Replay | None = None
        self._may_record = True  # in this sampler
        self.reserved_bytes = 0.0  # of VRAM, which a recording must leave free

    @classmethod
    def load(cls, backend: Backend, plan: Plan, graph_key: str) -> "Runner":
        if (program := program_in(plan)) is None:
            return cls({0: backend.load(plan, graph_key)})
        with contextlib.ExitStack() as failure, _blaming_the_plan():
            engines = {}
            for index in program.subgraphs:
                part = part_of_plan(plan, subgraph_prefix(index))
                part = format_1.built_listing(part, backend) if format_1.LISTING in part else part
                engines[index] = failure.enter_context(contextlib.closing(backend.load(part, graph_key)))
            runner = cls(engines, program)
            with torch.inference_mode(False):
                runner._own = {
                    name: each.to(runner.device, copy=True) for name, each in part_of_plan(plan, WEIGHT).items()
                }
            failure.pop_all()
        return runner

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    def bind(self, weights: Mapping[str, torch.Tensor]) -> None:
        """They are read in place from now on. Matrices may lie in pinned RAM."""
        self._forget_programs()
        self._bound = dict(weights)

    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Replaces weights inside the plan. After a failure it must be closed."""
        self.release()
        inside: dict[Engine, dict[str, torch.Tensor]] = {}
        for name, weight in weights.items():
            if name in self._own and self._own[name].shape == weight.shape:
                self._own[name].copy_(weight)
            elif not (self._is_whole or name in self._constants):
                raise BackendError(f"The engine has no weight '{name}' of shape {list(weight.shape)}. {REEXPORT}")
            for engine, own in [(self.engines[0], name)] if self._is_whole else self._constants.get(name, ()):
                inside.setdefault(engine, {})[own] = weight
        for engine, constants in inside.items():
            engine.refit(constants)

    def attend_with(self, function: Callable[..., torch.Tensor]) -> bool:
        """In the place of `attention`, from now on. False if all attention is inside the engines."""
        if (attends := any(step.op == "attention" for step in self._program.steps)) and function is not self._attention:
            self._forget_programs()
            self._attention = function
        return attends

    def run(self, inputs: Inputs) -> torch.Tensor:
        """The result lies in memory that later calls leave alone."""
        layout = tuple((name, tuple(value.shape), isinstance(value, Zeros)) for name, value in inputs.items())
        tensors = {
            name: value.to(self.device, self._dtypes.get(name))
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor)
        }
        zeros = {
            name: value.shape for name, value in inputs.items() if isinstance(value, Zeros) and name in self._dtypes
        }
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with on_device, torch.autocast(self.device.type, enabled=False), _blaming_the_plan():
            if layout != self._layout:
                self._stop_replaying()
            program, launchers = self._programs.get(layout) or self._prepare(layout)
            work = functools.partial(self._run_program, program, zeros)
            # Recording costs more than a call, so it waits until the same shapes come twice in a row.
            if layout == self._layout and self._replay is None and self._may_record:
                self._record(work, tensors, launchers)
            self._layout, result = layout, self._replay(tensors) if self._replay else work(tensors)
            self._like = result.to("meta")
            return result

    def release(self) -> None:
        """Gives back the CUDA graph's memory, until the next call."""
        self._stop_replaying()
        self._may_record = True
        for engine in self.engines.values():
            engine.save_kernels()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for engine in self.engines.values():
                closing.callback(engine.close)
            self._forget_programs()
        self.engines, self._constants, self._own, self._bound = {}, {}, {}, {}

    def _stop_replaying(self) -> None:
        replay, self._replay, self._layout = self._replay, None, None
        if replay is not None:
            replay.close()

    def _forget_programs(self) -> None:
        self._stop_replaying()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a context must outlive its work
        for _, launchers in self._programs.values():
            launchers.clear()  # a program refers to itself, so it would keep their contexts until the next collection
        self._programs.clear()

    def _record(self, work: Any, tensors: Mapping[str, torch.Tensor], launchers: Mapping[Any, Launcher]) -> None:
        # SageAttention's kernels go to the default stream whichever is current, so a CUDA graph would lack them.
        self._may_record = self._attention is attention and all(each.is_capturable for each in launchers.values())
        if self._may_record and not has_room_to_record(self.device, self.reserved_bytes):
            logger.info("TensorRT Anvil: the engine runs without a CUDA graph, as little VRAM is free.")
            self._may_record = False
        if self._may_record:
            try:
                self._replay = Replay(work, tensors, self._like)
            except _OF_A_WRONG_PROGRAM as error:
                logger.info("TensorRT Anvil: going on without a CUDA graph, as recording one failed: %r", error)
                self._may_record = False

    def _run_program(self, program: Program, zeros: Mapping[str, Shape], tensors: Mapping[str, torch.Tensor]) -> Any:
        sizes = {name: math.prod(shape) * self._dtypes[name].itemsize for name, shape in zeros.items()}
        buffer = torch.zeros(max(sizes.values(), default=0), dtype=torch.uint8, device=self.device)
        unused = {name: buffer[: sizes[name]].view(self._dtypes[name]).view(shape) for name, shape in zeros.items()}
        return program(list(map({**self._own, **self._bound, **tensors, **unused}.get, self._program.inputs)))

    def _prepare(self, layout: Any) -> tuple[Program, dict[Any, Launcher]]:
        shapes = {name: shape for name, shape, _ in layout}
        given = {*shapes, *self._bound, *self._own}
        if unset := (self._dtypes.keys() - given - self._constants.keys()) | given.difference(self._program.inputs):
            raise BackendError(f"The engine and the call disagree on the inputs {sorted(unset)[:5]}. {REEXPORT}")
        if len(self._programs) >= _KEPT_SIZES:
            self._forget_programs()
        values: dict[str, Any] = {name: Source(index, name) for index, name in enumerate(self._program.inputs)}
        # A matmul would read a streamed matrix from RAM many times, so each step gets a copy.
        for name, weight in self._bound.items() if _has_short_steps(self._program) else ():
            if weight.device != self.device:
                values[name] = Node(torch.Tensor.to, (values[name], self.device), {"non_blocking": True})
        read = functools.partial(decoded, read=values.__getitem__, shapes=shapes, device=self.device)
        nodes, launchers = [], dict[Any, Launcher]()
        for step in self._program.steps:
            if isinstance(step.op, int):
                node = self._subgraph(step, read(step.args), launchers)
            else:
                op = self._attention if step.op == "attention" else op_named(step.op)
                node = Node(op, tuple(read(step.args)), {name: read(each) for name, each in step.kwargs.items()})
            node.outputs = [Value((), torch.uint8, self.device, node) for _ in step.outputs]  # as slots only
            values.update(zip(step.outputs, node.outputs, strict=True))
            nodes.append(node)
        return self._programs.setdefault(layout, (Program(nodes, nodes[-1].outputs[0], {}, {}), launchers))

    def _subgraph(self, step: Step, args: Sequence[Any], launchers: dict[Any, Launcher]) -> Node:
        engine = self.engines[int(step.op)]
        taken = {own: arg for own, arg in zip(self._names_in(step), args, strict=True) if own in engine.input_dtypes}
        outputs = engine.output_names if self._is_whole else list(map(output_name, range(len(step.outputs))))
        if taken.keys() != engine.input_dtypes.keys() or set(outputs) != set(engine.output_names):
            raise BackendError(f"The engine's subgraph {step.op} does not fit its step. {REEXPORT}")

        def launch(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            shapes = tuple(tuple(each.shape) for each in tensors)
            if (key := (step.op, shapes)) not in launchers:
                launchers[key] = engine.launcher(dict(zip(taken, shapes, strict=True)), outputs)
            return launchers[key](*tensors)

        return Node(launch, tuple(taken.values()))

    def _names_in(self, step: Step) -> list[str]:
        return step.inputs if self._is_whole else list(map(input_name, range(len(step.args))))


def _whole(engine: Engine) -> StoredProgram:
    if len(engine.output_names) != 1:
        raise BackendError(f"The engine has the outputs {engine.output_names[:5]}, not a model's one. {REEXPORT}")
    names = list(engine.input_dtypes)
    return StoredProgram(dict.fromkeys(names), [Step(0, [{"value": name} for name in names], ["/"])])


def _has_short_steps(program: StoredProgram) -> bool:
    """Format 1 has programs of one to three engines, each with too many matrices to copy at once."""
    return len(program.steps) > len(program.subgraphs) or all(program.inputs.values())


@contextlib.contextmanager
def _blaming_the_plan() -> Iterator[None]:
    try:
        yield
    except _OF_A_WRONG_PROGRAM as error:
        if isinstance(error, (AnvilError, *_OF_THE_DEVICE)):
            raise
        if "DefaultCPUAllocator" in str(error):
            advice = f"{USE_LESS_MEMORY} If it happens at any size, export again."
            raise ShortageError(f"RAM ran out in one of the engine's steps. {advice}") from error
        raise BackendError(f"One of the engine's steps failed in PyTorch ({error!r:.200}). {REEXPORT}") from error
