"""Runs a graph that is cut at attention: an engine for each piece and PyTorch between them, in one CUDA graph."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .arena import Arena
from .cuda_graphs import captured, free_graph_memory, may_allocate_in_capture
from .cut_program import PROGRAM, WEIGHT, Attend, Program, RunPiece, input_name, output_name, part_of_plan, piece_prefix
from .engine import Backend, Engine, Inputs, Layout, Plan, ShapeRange, layout_of
from .errors import REEXPORT, BackendError
from .placement import free_pinned_memory, is_readable

logger = logging.getLogger(__name__)

# In a fixed order, so that every run picks the same kernel.
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def load_plan(backend: Backend, plan: Plan, graph_key: str) -> Engine:
    return CutEngine(backend, plan, graph_key) if PROGRAM in plan else backend.load(plan, graph_key)


def staging_bytes(plan: Plan, bound: Mapping[str, torch.Tensor]) -> int:
    """The most VRAM that a call takes for copies of streamed matrices. Steps pass on buffers of equal size."""
    buffers: Counter[int] = Counter()
    for step in Program.from_tensor(plan[PROGRAM]).steps if PROGRAM in plan else ():
        buffers |= Counter(bound[name].nbytes for name in step.inputs if name in bound and bound[name].ndim == 2)
    return sum(buffers.elements())


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    """All are rows x tokens x heads x width."""
    with sdpa_kernel(_KERNELS, set_priority=True):
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).contiguous()


@dataclass
class _Workspace:
    layout: Layout
    inputs: dict[str, torch.Tensor]
    zeros: dict[str, torch.Tensor]  # views of one buffer
    arena: Arena
    attention_bytes: int = 0  # which PyTorch allocates at each call
    output: torch.Tensor | None = None
    graph: torch.cuda.CUDAGraph | None = None


class CutEngine(Engine):
    def __init__(self, backend: Backend, plan: Plan, graph_key: str) -> None:
        self.device = backend.device
        self._pieces: dict[int, Engine] = {}
        self._bound: dict[str, torch.Tensor] = {}
        self._workspace: _Workspace | None = None
        self._stream = self._last_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._has_said_uncaptured = False
        self._program = Program.from_tensor(plan[PROGRAM])
        self._last_read = {name: index for index, step in enumerate(self._program.steps) for name in step.inputs}
        with torch.inference_mode(False):
            self._own = {name: each.to(self.device, copy=True) for name, each in part_of_plan(plan, WEIGHT).items()}
        try:
            for index in self._program.pieces:
                self._pieces[index] = backend.load(part_of_plan(plan, piece_prefix(index)), graph_key)
        except BaseException:
            self.close()
            raise
        self._taken = {index: piece.input_dtypes() for index, piece in self._pieces.items()}
        self._dtypes = {
            name: self._taken[index][own] for name, index, own in self._reads() if own in self._taken[index]
        }

    @property
    def is_capturable(self) -> bool:
        return all(piece.is_capturable for piece in self._pieces.values())

    @property
    def replays_cuda_graph(self) -> bool:
        return self._workspace is not None and self._workspace.graph is not None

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
            self._pieces[index].refit(constants)

    def run(self, inputs: Inputs) -> torch.Tensor:
        with torch.cuda.device(self.device) if self._stream else contextlib.nullcontext():
            self._follow_current_stream()
            layout, space = layout_of(inputs), self._workspace
            if space is None or space.layout != layout:
                space = None  # so that the old memory can serve the new shapes
                self._drop_workspace()
                space = self._workspace = self._prepare(inputs, layout)
            for name, buffer in space.inputs.items():
                buffer.copy_(inputs[name])  # type: ignore[arg-type]
            # A capture costs more than a launch, so it waits until the same shapes come twice in a row.
            if space.output is not None and space.graph is None and self._can_capture(space):
                space.graph = captured(lambda: self._run_steps(space), self._stream)
            if space.graph is not None:
                space.graph.replay()
            else:
                with self._aside():
                    self._run_steps(space)
            assert space.output is not None
            return space.output.clone()

    def run_all(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        try:
            return {self._program.steps[-1].outputs[0]: self.run(dict(inputs))}
        finally:
            self.rest()

    def input_shapes(self) -> dict[str, ShapeRange]:
        shapes = {index: piece.input_shapes() for index, piece in self._pieces.items()}
        taken = self.input_dtypes()
        return {name: shapes[index][own] for name, index, own in self._reads() if name in taken}

    def input_dtypes(self) -> dict[str, torch.dtype]:
        return {name: dtype for name, dtype in self._dtypes.items() if name not in self._own}

    def working_bytes(self) -> int:
        if (space := self._workspace) is None:
            return 0
        zeros = max((each.nbytes for each in space.zeros.values()), default=0)
        return (
            space.arena.nbytes + space.attention_bytes + zeros + sum(buffer.nbytes for buffer in space.inputs.values())
        )

    def rest(self) -> None:
        self._drop_workspace()
        for piece in self._pieces.values():
            piece.rest()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for piece in self._pieces.values():
                closing.callback(piece.close)
            self.rest()
        self._pieces, self._own, self._bound = {}, {}, {}

    def _reads(self) -> Iterator[tuple[str, int, str]]:
        """Each of the graph's inputs, with a piece that reads it and its name there."""
        given = set(self._program.inputs)
        for step in self._program.steps:
            if isinstance(step, RunPiece):
                yield from ((name, step.piece, input_name(at)) for at, name in enumerate(step.inputs) if name in given)

    def _can_capture(self, space: _Workspace) -> bool:
        if self._stream is None:
            return False
        if self.is_capturable and may_allocate_in_capture(space.attention_bytes, self.device):
            return True
        if not self._has_said_uncaptured:
            self._has_said_uncaptured = True
            reason = "little VRAM is free" if self.is_capturable else "its backend cannot record one"
            logger.info("TensorRT Anvil: the engine runs without a CUDA graph, as %s.", reason)
        return False

    def _drop_workspace(self) -> None:
        had_graph = self.replays_cuda_graph
        if self._workspace is not None and self._last_stream is not None:
            self._last_stream.synchronize()  # a piece's shapes must not change under a running call either
        self._workspace = None
        if had_graph:
            free_graph_memory(self.device)
            free_pinned_memory()

    def _prepare(self, inputs: Inputs, layout: Layout) -> _Workspace:
        given = {*inputs, *self._bound, *self._own}
        if unset := (self._dtypes.keys() - given) | given.difference(self._program.inputs):
            raise BackendError(f"The engine and the call disagree on the inputs {sorted(unset)[:5]}. {REEXPORT}")
        read = [(name, shape, self._dtypes[name], is_zero) for name, shape, is_zero in layout if name in self._dtypes]
        sizes = {name: math.prod(shape) * dtype.itemsize for name, shape, dtype, is_zero in read if is_zero}
        # Outside inference mode, so that callers in either mode can write to the buffers.
        with torch.inference_mode(False):
            space = _Workspace(layout, {}, {}, Arena(self.device))
            zeros = torch.zeros(max(sizes.values(), default=0), dtype=torch.uint8, device=self.device)
            for name, shape, dtype, is_zero in read:
                if is_zero:
                    space.zeros[name] = zeros[: sizes[name]].view(dtype).view(shape)
                else:
                    space.inputs[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return space

    def _run_steps(self, space: _Workspace) -> None:
        given, space.output = {**self._own, **self._bound, **space.inputs, **space.zeros}, None
        alive: dict[str, torch.Tensor] = {}
        for index, step in enumerate(self._program.steps):
            alive = {name: value for name, value in alive.items() if self._last_read.get(name, -1) >= index}
            space.arena.keep_only(alive.values())
            values = [alive.get(name, given.get(name)) for name in step.inputs]
            alive.update(zip(step.outputs, self._run_step(step, values, space), strict=True))
        space.output = alive[self._program.steps[-1].outputs[0]]

    def _run_step(self, step: RunPiece | Attend, values: list[Any], space: _Workspace) -> list[torch.Tensor]:
        if isinstance(step, Attend):
            space.attention_bytes = max(space.attention_bytes, 2 * values[0].nbytes)
            return [attend(values[0], values[1], values[2], step.scale)]
        named = {input_name(at): value for at, value in enumerate(values) if input_name(at) in self._taken[step.piece]}
        for name, streamed in named.items():
            if streamed.device != self.device:
                named[name] = space.arena.take(streamed.shape, streamed.dtype).copy_(streamed, non_blocking=True)
        results = self._pieces[step.piece].run_within(named, space.arena)
        if results.keys() != set(map(output_name, range(len(step.outputs)))):
            raise BackendError(f"A piece of the engine gives {list(results)!r:.200}, which is not its plan. {REEXPORT}")
        return [results[output_name(at)] for at in range(len(step.outputs))]

    def _follow_current_stream(self) -> None:
        if self._last_stream is not None and (stream := torch.cuda.current_stream()) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Given the default stream, TensorRT stalls the host. Fences keep the same order without that."""
        if self._stream is None or self._last_stream is None:
            yield
            return
        self._stream.wait_stream(self._last_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._last_stream.wait_stream(self._stream)
