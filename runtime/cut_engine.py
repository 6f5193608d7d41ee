"""Runs a cut graph: an engine for each piece and PyTorch between them, in one CUDA graph."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .arena import Arena, Seating
from .cuda_graphs import captured, free_graph_memory, may_allocate_in_capture
from .cut_program import (
    LISTING,
    PROGRAM,
    WEIGHT,
    Attend,
    Multiply,
    Program,
    RunPiece,
    Step,
    input_name,
    output_name,
    part_of_plan,
    piece_prefix,
)
from .dtypes import named_dtype
from .engine import (
    Attention,
    Backend,
    Engine,
    Inputs,
    Layout,
    Plan,
    Shape,
    ShapeRange,
    Zeros,
    held_bytes,
    layout_of,
    tensors_of,
    zeros_for,
)
from .errors import REEXPORT, BackendError
from .placement import free_pinned_memory, is_readable
from .pytorch_steps import attend, multiply
from .torch_piece import TorchPiece

logger = logging.getLogger(__name__)

_VALUES_AT_ONCE = 4  # about, in a piece that PyTorch runs


def load_plan(backend: Backend, plan: Plan, graph_key: str) -> Engine:
    return CutEngine(backend, plan, graph_key) if PROGRAM in plan else backend.load(plan, graph_key)


def staging_bytes(plan: Plan, bound: Mapping[str, torch.Tensor]) -> int:
    """The most VRAM that a call takes for copies of streamed matrices. Each lasts for one step."""
    matrices = {name: weight.nbytes for name, weight in bound.items() if weight.ndim == 2}
    if PROGRAM not in plan or (program := Program.from_tensor(plan[PROGRAM])).is_even:
        return 0
    return max(sum(matrices.get(name, 0) for name in step.inputs) for step in program.steps)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all engines, as cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


@dataclass
class _Workspace:
    layout: Layout
    inputs: dict[str, torch.Tensor]
    zeros: dict[str, torch.Tensor]  # views of one buffer
    arena: Arena
    allocated_bytes: int = 0  # which PyTorch allocates at each call
    output: torch.Tensor | None = None
    graph: torch.cuda.CUDAGraph | None = None
    other_graph: torch.cuda.CUDAGraph | None = None  # of the same work


class CutEngine(Engine):
    def __init__(self, backend: Backend, plan: Plan, graph_key: str) -> None:
        self.device = backend.device
        self._pieces: dict[int, Engine | TorchPiece] = {}
        self._engines: dict[int, Engine] = {}  # among them
        self._bound: dict[str, torch.Tensor] = {}
        self._workspace: _Workspace | None = None
        self._stream = self._last_stream = _side_stream(self.device) if self.device.type == "cuda" else None
        self._layout: Layout | None = None  # of the latest call, which may still be running
        self._has_said_uncaptured = False
        # SageAttention's kernels go to the default stream whichever is current, so a CUDA graph would lack them.
        self._foreign_attention: Attention | None = None
        self._seating: dict[tuple[Layout, frozenset[str]], Seating | None] = {}  # the latest, for the next sampler
        self._program = Program.from_tensor(plan[PROGRAM])
        self._attends = any(isinstance(step, Attend) for step in self._program.steps)
        self._last_read = {name: index for index, step in enumerate(self._program.steps) for name in step.inputs}
        with torch.inference_mode(False):
            self._own = {name: each.to(self.device, copy=True) for name, each in part_of_plan(plan, WEIGHT).items()}
        try:
            for index in self._program.pieces:
                piece, key = part_of_plan(plan, piece_prefix(index)), self._program.graph_key_of(index, graph_key)
                if LISTING in piece:
                    self._pieces[index] = TorchPiece(piece, self.device)
                else:
                    self._pieces[index] = self._engines[index] = backend.load(piece, key)
        except BaseException:
            self.close()
            raise
        self._taken = {index: piece.input_dtypes() for index, piece in self._pieces.items()}
        self._dtypes = {
            name: self._taken[index][own] for name, index, own in self._reads() if own in self._taken[index]
        }
        self._multiplied: dict[str, Shape] = {}  # the weights that PyTorch reads
        for step in (step for step in self._program.steps if isinstance(step, Multiply)):
            self._multiplied |= step.weight_shapes
            self._dtypes |= dict.fromkeys(step.weight_shapes, named_dtype(step.dtype))

    @property
    def is_capturable(self) -> bool:
        return all(piece.is_capturable for piece in self._engines.values())

    @property
    def replays_cuda_graph(self) -> bool:
        return self._workspace is not None and bool(self._workspace.graph or self._workspace.other_graph)

    def bind(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.rest()
        self._bound = {}
        for name, weight in weights.items():
            expected = (self._dtypes.get(name, weight.dtype), self.device, True)
            device = self.device if is_readable(weight, self.device) else weight.device
            if (found := (weight.dtype, device, weight.is_contiguous())) != expected:
                raise BackendError(
                    f"The engine needs '{name}' as {expected} (dtype, device, contiguous), not {found}. {REEXPORT}"
                )
        self._bound = dict(weights)

    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.rest()
        inside: dict[int, dict[str, torch.Tensor]] = {}
        for name, index, own in self._reads():
            if name in weights and own not in self._taken[index]:
                inside.setdefault(index, {})[own] = weights[name]
        for name, weight in weights.items():
            if name not in self._last_read or (name in self._own and self._own[name].shape != weight.shape):
                raise BackendError(f"The engine has no weight '{name}' of shape {list(weight.shape)}. {REEXPORT}")
            if name in self._own:
                self._own[name].copy_(weight)
        for index, constants in inside.items():
            self._engines[index].refit(constants)

    def attend_with(self, attention: Attention) -> bool:
        if self._attends and attention is not self._foreign_attention:
            self._drop_workspace()
            self._foreign_attention = attention
            logger.info("TensorRT Anvil: the engine uses the attention of ComfyUI's flags, and so no CUDA graph.")
        return self._attends

    def run(self, inputs: Inputs) -> torch.Tensor:
        with self._in_a_call():
            layout, space = layout_of(inputs), self._workspace
            if space is None or space.layout != layout:
                space = None  # so that the old memory can serve the new shapes
                self._drop_workspace()
                space = self._workspace = self._prepare(inputs, layout)
            for name, buffer in space.inputs.items():
                buffer.copy_(inputs[name])  # type: ignore[arg-type]
            # A capture costs more than a launch, so it waits until the same shapes come twice in a row.
            if space.output is not None and space.graph is None and self._can_capture(space):
                with self._aside():
                    self._start_round(space)
                space.graph = captured(lambda: self._run_steps(space), self._stream, space.allocated_bytes > 0)
            if space.graph is not None:
                space.graph.replay()
            else:
                with self._aside():
                    self._start_round(space)
                    self._run_steps(space)
            assert space.output is not None
            return space.output.clone()

    def run_next_rows(self, inputs: Inputs) -> torch.Tensor:
        """Two graphs take turns, as the driver makes the host wait to launch one that is still running."""
        if (space := self._workspace) is not None:
            space.graph, space.other_graph = space.other_graph, space.graph
        return self.run(inputs)

    def run_all(self, inputs: Mapping[str, torch.Tensor | Zeros]) -> dict[str, torch.Tensor]:
        """Not aside, so that its memory comes from the caller's stream, and serves that stream next."""
        with self._in_a_call():
            layout = layout_of(inputs)
            if self._workspace is not None or layout != self._layout:
                self._drop_workspace()
            space = self._prepare(inputs, layout, in_place=True)
            self._start_round(space)
            self._run_steps(space)
            assert space.output is not None
            return {self._program.steps[-1].outputs[0]: space.output.clone()}

    def input_shapes(self) -> dict[str, ShapeRange]:
        shapes = {index: piece.input_shapes() for index, piece in self._pieces.items()}
        taken = self.input_dtypes()
        fixed = {name: ShapeRange(shape, shape, shape) for name, shape in self._multiplied.items() if name in taken}
        return fixed | {name: shapes[index][own] for name, index, own in self._reads() if name in taken}

    def input_dtypes(self) -> dict[str, torch.dtype]:
        return {name: dtype for name, dtype in self._dtypes.items() if name not in self._own}

    def working_bytes(self) -> int:
        if (space := self._workspace) is None:
            return 0
        return space.arena.nbytes + space.allocated_bytes + held_bytes(space.inputs.values(), space.zeros)

    def rest(self) -> None:
        self._drop_workspace()
        for piece in self._engines.values():
            piece.rest()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for piece in self._engines.values():
                closing.callback(piece.close)
            self.rest()
        self._pieces, self._engines, self._own, self._bound = {}, {}, {}, {}

    def _reads(self) -> Iterator[tuple[str, int, str]]:
        """Each of the graph's inputs, with a piece that reads it and its name there."""
        given = set(self._program.inputs)
        for step in self._program.steps:
            if isinstance(step, RunPiece):
                yield from ((name, step.piece, input_name(at)) for at, name in enumerate(step.inputs) if name in given)

    def _can_capture(self, space: _Workspace) -> bool:
        if self._stream is None or self._foreign_attention:
            return False
        size = space.allocated_bytes + space.arena.nbytes
        if self.is_capturable and (not space.allocated_bytes or may_allocate_in_capture(size, self.device)):
            return True
        if not self._has_said_uncaptured:
            self._has_said_uncaptured = True
            reason = "little VRAM is free" if self.is_capturable else "its backend cannot record one"
            logger.info("TensorRT Anvil: the engine runs without a CUDA graph, as %s.", reason)
        return False

    def _drop_workspace(self) -> None:
        had_graph = self.replays_cuda_graph
        if self._layout is not None and self._last_stream is not None:
            self._last_stream.synchronize()  # a piece's shapes must not change under a running call either
        self._workspace = self._layout = None
        if had_graph:
            free_graph_memory(self.device)
            free_pinned_memory()

    def _prepare(
        self, inputs: Mapping[str, torch.Tensor | Zeros], layout: Layout, in_place: bool = False
    ) -> _Workspace:
        given = {*inputs, *self._bound, *self._own}
        if unset := (self._dtypes.keys() - given) | given.difference(self._program.inputs):
            raise BackendError(f"The engine and the call disagree on the inputs {sorted(unset)[:5]}. {REEXPORT}")
        self._layout = layout
        read = [(name, value, self._dtypes[name]) for name, value in tensors_of(inputs).items() if name in self._dtypes]
        if in_place:
            own = {name: value.to(self.device, dtype) for name, value, dtype in read}
        else:
            with torch.inference_mode(False):  # so that callers in either mode can write to them
                own = {name: torch.empty(value.shape, dtype=dtype, device=self.device) for name, value, dtype in read}
        arena = Arena(self.device, self._seating.get(self._seating_key(layout)), waits=True)
        return _Workspace(layout, own, zeros_for(inputs, self._dtypes, self.device), arena)

    def _seating_key(self, layout: Layout) -> tuple[Layout, frozenset[str]]:
        return layout, frozenset(name for name, weight in self._bound.items() if weight.device != self.device)

    def _start_round(self, space: _Workspace) -> None:
        """Apart from the steps, so that a CUDA graph does not record it."""
        space.output = None
        space.arena.start_round()

    def _run_steps(self, space: _Workspace) -> None:
        given = {**self._own, **self._bound, **space.inputs, **space.zeros}
        alive: dict[str, torch.Tensor] = {}
        for index, step in enumerate(self._program.steps):
            alive = {name: value for name, value in alive.items() if self._last_read.get(name, -1) >= index}
            space.arena.start_step(alive.values())
            values = [alive.get(name, given.get(name)) for name in step.inputs]
            alive.update(zip(step.outputs, self._run_step(step, values, space), strict=True))
        space.arena.end_round()
        self._seating = {self._seating_key(space.layout): space.arena.seating}
        space.output = alive[self._program.steps[-1].outputs[0]]

    def _run_step(self, step: Step, values: list[Any], space: _Workspace) -> list[torch.Tensor]:
        if isinstance(step, Attend):
            space.allocated_bytes = max(space.allocated_bytes, 2 * values[0].nbytes)
            return [(self._foreign_attention or attend)(values[0], values[1], values[2], step.scale)]
        if isinstance(step, Multiply):
            return [self._multiply(step, values, space.arena)]
        named = {input_name(at): value for at, value in enumerate(values) if input_name(at) in self._taken[step.piece]}
        staged = {name: self._staged(value, space.arena) for name, value in named.items()}
        results = self._pieces[step.piece].run_within(staged, space.arena)
        if results.keys() != set(map(output_name, range(len(step.outputs)))):
            raise BackendError(f"A piece of the engine gives {list(results)!r:.200}, which is not its plan. {REEXPORT}")
        if step.piece not in self._engines:
            largest = max(each.nbytes for each in (*staged.values(), *results.values()))
            space.allocated_bytes = max(space.allocated_bytes, _VALUES_AT_ONCE * largest)
        return [results[output_name(at)] for at in range(len(step.outputs))]

    def _multiply(self, step: Multiply, values: list[Any], arena: Arena) -> torch.Tensor:
        shapes = [None if value is None else tuple(value.shape) for value in values]
        if not step.takes(shapes):
            raise BackendError(f"The engine's product with a matrix of {step.shape} was given {shapes}. {REEXPORT}")
        factors, weights = [factor.flatten(step.axes - 1) for factor in values[: step.factors]], values[step.factors :]
        matrix, *bias = (self._staged(weight[slice(*step.channels)], arena) for weight in weights)
        return multiply(factors, matrix, bias[0] if bias else None, step.gelu, arena)

    def _staged(self, value: torch.Tensor, arena: Arena) -> torch.Tensor:
        """A streamed matrix is copied, as a product would read it from RAM many times. An even piece has too many."""
        if value.device == self.device or self._program.is_even:
            return value
        return arena.take(value.shape, value.dtype).copy_(value, non_blocking=True)

    @contextlib.contextmanager
    def _in_a_call(self) -> Iterator[None]:
        on_device = torch.cuda.device(self.device) if self._stream else contextlib.nullcontext()
        with on_device, torch.autocast(self.device.type, enabled=False):
            if self._last_stream is not None and (stream := torch.cuda.current_stream()) != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Given the default stream, TensorRT stalls the host. Fences keep the same order without that."""
        if self._stream is None or self._last_stream is None or self._foreign_attention:
            yield
            return
        self._stream.wait_stream(self._last_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._last_stream.wait_stream(self._stream)
