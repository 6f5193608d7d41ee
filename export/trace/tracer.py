"""Records a forward that runs on fake tensors with symbolic sizes, for a block and for a whole network alike."""

import contextlib
import functools
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...runtime.errors import AnvilError, UnsupportedError
from ...runtime.program.graph import Node, Source, Value, leaves, mapped
from . import holes
from .decompositions import Decompositions
from .guards import Guards
from .recorder import Recorder
from .sizes import Symbols
from .views import aten

# Their parts are slower, or depend on the device.
_WHOLE_FUNCTIONS = (functional.scaled_dot_product_attention, functional.interpolate, functional.group_norm)


@dataclass(eq=False)
class Trace:
    guards: Guards
    symbols: Symbols
    failure: UnsupportedError | None = None  # which every call that passes the guards would meet
    nodes: list[Node] = field(default_factory=list)
    result: Any = None
    writes: dict[Source, Value] = field(default_factory=dict)  # to the arguments

    @functools.cached_property
    def layers(self) -> list[Node]:
        return [node for node in self.nodes if node.op is holes.call_layer]

    @functools.cached_property
    def products(self) -> list[Node]:
        """The convolutions and matmuls that are not the whole of a layer."""
        return [node for node in self.nodes if node.op in (aten.convolution.default, aten.bmm.default)]

    @functools.cached_property
    def attentions(self) -> list[Node]:
        return [node for node in self.nodes if node.op is holes.attend]

    @functools.cached_property
    def used_symbols(self) -> list[sympy.Symbol]:
        shapes = [value.shape for node in self.nodes for value in node.outputs]
        sizes = {leaf for leaf in leaves([self.nodes, shapes, self.result]) if isinstance(leaf, sympy.Expr)}
        return list({symbol for size in sizes for symbol in size.free_symbols})


class Tracer(TorchFunctionMode):
    def __init__(self, guards: Guards, symbols: Symbols, device: torch.device) -> None:
        super().__init__()
        self.guards, self.symbols, self._device = guards, symbols, device
        self._recorder = Recorder()

    def run(self) -> tuple[Any, dict[Source, Value]]:
        """The recorded result, and the last values of the arguments that were written to."""
        raise NotImplementedError

    def trace(self) -> Trace:
        made, expression = Trace(self.guards, self.symbols), self.symbols.expression
        try:
            made.result, made.writes = self.run()
            made.nodes = in_order([made.result, made.writes])
        except UnsupportedError as error:
            made.failure = type(error)(str(error))  # without the frames, which hold the model
        except Exception as error:  # a network that we have never seen can fail in any way
            if isinstance(error, AnvilError) or type(error).__name__ == "InterruptProcessingException":
                raise
            made.failure = UnsupportedError(_explained(error))
        self.symbols.close()
        made.result = mapped(expression, made.result)
        for node in made.nodes:
            node.args, node.kwargs = mapped(expression, (node.args, node.kwargs))
        for value in {each for node in made.nodes for each in (*node.inputs, *node.outputs)}:
            value.shape = mapped(expression, value.shape)
        self.guards.close()
        return made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if (out := kwargs.pop("out", None)) is not None:
            return out.copy_(func(*args, **kwargs))
        if func not in _WHOLE_FUNCTIONS:
            return func(*args, **kwargs)
        with self._recorder.paused():
            result = func(*args, **kwargs)
        return self._recorder.add(func, args, kwargs, result)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        fake = FakeTensorMode(shape_env=self.symbols.environment)
        # ComfyUI runs nodes in inference mode, whose tensors a trace cannot follow.
        with torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher():  # noqa: SIM117
            with fake, self._recorder, self, Decompositions():
                yield

    def _empty(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        with self._recorder.paused():
            return torch.empty(shape, dtype=dtype, device=self._device)


def in_order(results: Any) -> list[Node]:
    """The nodes that the results depend on, each after its inputs."""
    done: dict[Node, None] = {}
    pending = [leaf.node for leaf in leaves(results) if isinstance(leaf, Value)][::-1]
    while pending:
        if waiting := [each.node for each in pending[-1].inputs if each.node not in done]:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)


def _explained(error: Exception) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if f"{os.sep}ldm{os.sep}" in frame.filename]
    where = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
        return f"Its steps depend on its inputs' values{where}."
    return f"It cannot be traced{where}: {type(error).__name__} {str(error).partition(chr(10))[0][:120]}"
