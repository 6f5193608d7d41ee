"""Runs a TensorRT plan on torch's stream, with torch's memory, inside a CUDA graph."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .arena import Arena
from .cuda_graphs import captured
from .engine import (
    Engine,
    Inputs,
    Launcher,
    Layout,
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
from .trt_kernels import Kernels
from .trt_launcher import TensorRTLauncher, aligned
from .trt_library import Library

logger = logging.getLogger(__name__)

_LAUNCH_ADVICE = "Close other programs that use the GPU, or use another size, an engine for just this size, or PyTorch."


@dataclass
class _Workspace:
    """The memory behind one set of input shapes. A CUDA graph records its addresses."""

    layout: Layout
    stream: torch.cuda.Stream
    inputs: dict[str, torch.Tensor]
    zeros: dict[str, torch.Tensor]  # views of one buffer
    output: torch.Tensor
    scratch: torch.Tensor
    has_run: bool = False
    graph: torch.cuda.CUDAGraph | None = None


class TensorRTEngine(Engine):
    def __init__(
        self, library: Library, plan: torch.Tensor, device: torch.device, kernels: Kernels, idle: bool
    ) -> None:
        self.device = device
        self._library = library
        self._kernels: Kernels | None = kernels
        self._workspace: _Workspace | None = None
        self._bound: dict[str, torch.Tensor] = {}
        self._refitter: Any = None
        self._layouts_met: set[Layout] = set()
        self._layout: Layout | None = None  # the one that the context is set to
        self._output_shapes: dict[str, Shape] = {}  # for that layout
        self._scratch_bytes = 0
        self._captures = True
        self._config: Any = None
        self._started: Any = None  # the context
        trt = library.trt
        with torch.cuda.device(device):
            self._side_stream = torch.cuda.Stream(device)
            self._runtime, self._engine = library.deserialize(plan.numpy().data, device)
        if not idle:
            self._started = self._new_context()
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._dtypes = {name: library.dtypes[self._engine.get_tensor_dtype(name)] for name in names}
        self._output_names = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._profiles = list(map(self._read_profile, range(self._engine.num_optimization_profiles)))

    @property
    def replays_cuda_graph(self) -> bool:
        return self._workspace is not None and self._workspace.graph is not None

    @property
    def is_capturable(self) -> bool:
        return self._started is None or self._library.can_capture(self._started, self._side_stream)

    @property
    def _context(self) -> Any:
        if self._started is None:
            self._started = self._new_context()
        return self._started

    def bind(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.rest()
        self._bound, self._layout = {}, None
        for name, weight in weights.items():
            shape = tuple(self._engine.get_tensor_shape(name))
            expected = (self._dtypes.get(name), shape, self.device, True)
            device = self.device if is_readable(weight, self.device) else weight.device
            found = (weight.dtype, tuple(weight.shape), device, weight.is_contiguous())
            if found != expected:
                raise BackendError(
                    f"The engine needs '{name}' as {expected} (dtype, shape, device, contiguous), not {found}. "
                    f"{REEXPORT}"
                )
            self._set_address(name, weight)
        self._bound = dict(weights)

    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        trt, check = self._library.trt, self._library.check
        self.rest()
        with torch.cuda.device(self.device):
            if self._refitter is None:
                self._refitter = trt.Refitter(self._engine, self._library.logger)
            sent = self._offer(self._refitter, weights)
            # The refit runs on a stream of TensorRT's own.
            torch.cuda.synchronize(self.device)
            check(self._refitter.refit_cuda_engine(), f"refit {len(sent)} weights")
            for name in sent:
                check(self._refitter.unset_named_weights(name), f"let go of '{name}'")

    def companions(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        with torch.cuda.device(self.device):
            trial = self._library.trt.Refitter(self._engine, self._library.logger)  # never committed
            offered = self._offer(trial, weights)
            return [name for name in trial.get_missing_weights() if name not in offered]

    def compile_kernels(self) -> None:
        """Those of every profile, which TensorRT-RTX would otherwise compile when a call first needs them."""
        with torch.cuda.device(self.device):
            for index in range(len(self._profiles)):
                self._switch_profile(index)
        self._layout = None
        if self._kernels is not None:
            self._kernels.may_have_grown = True

    def run(self, inputs: Inputs) -> torch.Tensor:
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            layout = layout_of(inputs)
            space = self._workspace
            if space is None or space.layout != layout or space.stream != stream:
                if space is not None:
                    stream.wait_stream(space.stream)
                space = self._workspace = None  # so that the old memory can serve the new shapes
                space = self._workspace = self._prepare(inputs, layout, stream)
            for name, buffer in space.inputs.items():
                buffer.copy_(inputs[name])  # type: ignore[arg-type]
            # A capture costs more than a launch, so it waits until the same shapes come twice in a row.
            if space.has_run and space.graph is None and self._captures:
                space.graph = self._capture()
            if space.graph is not None:
                space.graph.replay()
            else:
                self._launch(stream, self._context)
                space.has_run = True
            return space.output.clone()

    def run_all(self, inputs: Mapping[str, torch.Tensor | Zeros]) -> dict[str, torch.Tensor]:
        with torch.cuda.device(self.device):
            if self._workspace is not None:
                self.rest()
            on_device = {name: value.to(self.device) for name, value in tensors_of(inputs).items()}
            on_device |= zeros_for(inputs, self._dtypes, self.device)
            if layout_of(on_device) != self._layout:
                self._side_stream.synchronize()  # the context's shapes must not change under a running call
            # One stream for all callers. Its fences keep torch from reusing the call's memory too early.
            return self._run_in_place(on_device, Arena(self.device), self._launch_aside)

    def run_within(self, inputs: Mapping[str, torch.Tensor], arena: Arena) -> dict[str, torch.Tensor]:
        return self._run_in_place(inputs, arena, self._launch)

    def launcher(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Launcher:
        assert self._kernels is not None
        self._kernels.may_have_grown = True
        with torch.cuda.device(self.device):
            return TensorRTLauncher(self._library, self._new_context(), self._launch, shapes, outputs, self.device)

    def input_shapes(self) -> dict[str, ShapeRange]:
        fixed = {name: tuple(self._engine.get_tensor_shape(name)) for name in self.input_dtypes()}
        return {name: ShapeRange(shape, shape, shape) for name, shape in fixed.items()} | self._profiles[-1]

    def input_dtypes(self) -> dict[str, torch.dtype]:
        return {name: dtype for name, dtype in self._dtypes.items() if name not in self._output_names}

    def working_bytes(self) -> int:
        if (space := self._workspace) is None:
            return 0
        return held_bytes([*space.inputs.values(), space.output, space.scratch], space.zeros)

    def rest(self) -> None:
        if self._workspace is not None:
            self._workspace.stream.synchronize()
            self._workspace = None
            free_pinned_memory()
        if self._kernels is not None:
            self._kernels.save()

    def close(self) -> None:
        try:
            self._side_stream.synchronize()
            self.rest()
        finally:
            with torch.cuda.device(self.device):
                # TensorRT wants each object gone before the one that made it.
                self._refitter = self._started = None
                self._config = self._kernels = None
                self._engine = None
                self._runtime = None
            self._bound = {}

    def _new_context(self) -> Any:
        trt, check = self._library.trt, self._library.check
        assert self._kernels is not None
        with torch.cuda.device(self.device):
            if self._config is None:
                config = check(self._engine.create_runtime_config(), "configure the engine")
                config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
                self._kernels.attach(config)
                self._config = config
            return check(self._engine.create_execution_context(self._config), "start the engine")

    def _run_in_place(
        self, inputs: Mapping[str, torch.Tensor], arena: Arena, launch: Callable[[torch.cuda.Stream, Any], None]
    ) -> dict[str, torch.Tensor]:
        if layout_of(inputs) != self._layout:
            self._set_shapes(inputs)
        outputs = {name: arena.take(shape, self._dtypes[name]) for name, shape in self._output_shapes.items()}
        given = {name: aligned(value.to(self._dtypes[name])) for name, value in inputs.items()}
        for name, tensor in {**given, **outputs}.items():
            self._set_address(name, tensor)
        self._attach_scratch(arena)
        launch(torch.cuda.current_stream(), self._context)
        return outputs

    def _offer(self, refitter: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the tensors that the refitter points into, which must outlive its use of them."""
        trt = self._library.trt
        trt_dtypes = {torch_dtype: trt_dtype for trt_dtype, torch_dtype in self._library.dtypes.items()}
        offered = {name: weight.to(self.device).contiguous() for name, weight in weights.items()}
        for name, weight in offered.items():
            values = trt.Weights(trt_dtypes[weight.dtype], weight.data_ptr(), weight.numel())
            accepted = refitter.set_named_weights(name, values, trt.TensorLocation.DEVICE)
            self._library.check(accepted, f"take new values for '{name}'", REEXPORT)
        return offered

    def _prepare(self, inputs: Inputs, layout: Layout, stream: torch.cuda.Stream) -> _Workspace:
        if len(self._output_names) != 1:
            raise BackendError(f"The engine has the outputs {self._output_names[:5]}, not a model's one. {REEXPORT}")
        self._set_shapes(inputs)
        ((output_name, output_shape),) = self._output_shapes.items()
        # Outside inference mode, so that callers in either mode can write to the buffers.
        with torch.inference_mode(False):
            space = _Workspace(
                layout,
                stream,
                {name: self._allocate(name, shape) for name, shape, is_zero in layout if not is_zero},
                zeros_for(inputs, self._dtypes, self.device),
                self._allocate(output_name, output_shape),
                self._attach_scratch(Arena(self.device)),
            )
        for name, tensor in {**space.inputs, **space.zeros, output_name: space.output}.items():
            self._set_address(name, tensor)
        return space

    def _set_shapes(self, inputs: Mapping[str, torch.Tensor | Zeros]) -> None:
        context, check = self._context, self._library.check
        if unset := self._dtypes.keys() ^ {*inputs, *self._bound, *self._output_names}:
            raise BackendError(f"The engine and the call disagree on the inputs {sorted(unset)[:5]}. {REEXPORT}")
        layout, self._layout = layout_of(inputs), None
        self._choose_profile(layout)
        for name, shape, _ in layout:
            check(context.set_input_shape(name, shape), f"take '{name}' with shape {list(shape)}", REEXPORT)
        for name in self._output_names:
            self._output_shapes[name] = check(_shape_of(context, name), "work out the output's shape", REEXPORT)
        if layout not in self._layouts_met and self._kernels is not None:
            self._kernels.may_have_grown = True
        self._layouts_met.add(layout)
        self._layout, self._scratch_bytes = layout, max(context.update_device_memory_size_for_shapes(), 1)

    def _read_profile(self, index: int) -> dict[str, ShapeRange]:
        ranged = [name for name in self.input_dtypes() if -1 in tuple(self._engine.get_tensor_shape(name))]
        return {name: ShapeRange(*map(tuple, self._engine.get_tensor_profile_shape(name, index))) for name in ranged}

    def _choose_profile(self, layout: Layout) -> None:
        """The first that takes these shapes. The last is the widest, so it is the one to refuse them."""
        fits = [all(each[name].covers(shape) for name, shape, _ in layout if name in each) for each in self._profiles]
        self._switch_profile(fits.index(True) if any(fits) else len(fits) - 1)

    def _switch_profile(self, index: int) -> None:
        if index != self._context.active_optimization_profile:
            switched = self._context.set_optimization_profile_async(index, self._side_stream.cuda_stream)
            self._library.check(switched, "switch to the kernels for this size")
            self._side_stream.synchronize()

    def _allocate(self, name: str, shape: Shape) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtypes[name], device=self.device)

    def _attach_scratch(self, arena: Arena) -> torch.Tensor:
        scratch = arena.scratch(self._scratch_bytes)
        self._context.set_device_memory(scratch.data_ptr(), scratch.nbytes)
        return scratch

    def _set_address(self, name: str, tensor: torch.Tensor) -> None:
        if not self._context.set_tensor_address(name, tensor.data_ptr()):
            self._library.check(False, f"use the memory of '{name}'")

    def _launch(self, stream: torch.cuda.Stream, context: Any) -> None:
        if stream.cuda_stream != 0:
            self._enqueue(stream, context)
        else:
            # Given the default stream, TensorRT stalls the host. Fences keep the same order without that.
            self._launch_aside(stream, context)

    def _launch_aside(self, stream: torch.cuda.Stream, context: Any) -> None:
        self._side_stream.wait_stream(stream)
        self._enqueue(self._side_stream, context)
        stream.wait_stream(self._side_stream)

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        if not self.is_capturable:
            logger.warning(
                "%s cannot put this engine in a CUDA graph, so it runs a little slower.", self._library.title
            )
            self._captures = False
            return None
        return captured(lambda: self._enqueue(self._side_stream, self._context), self._side_stream)

    def _enqueue(self, stream: torch.cuda.Stream, context: Any) -> None:
        try:
            self._library.check(context.execute_async_v3(stream.cuda_stream), "run the engine", _LAUNCH_ADVICE)
        except BackendError:
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(self.device)  # the kernels before the failed one still use the call's memory
            raise


def _shape_of(context: Any, name: str) -> Any:
    """None if the inputs disagree with each other. By version, TensorRT then raises or gives a length of -1."""
    try:
        shape = tuple(context.get_tensor_shape(name))
    except (RuntimeError, ValueError):
        return None
    return shape if min(shape, default=0) >= 0 else None
