"""Replays a UNet's whole call as one CUDA graph, where the GPU would otherwise wait for the host."""

import contextlib
import inspect
import logging
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import torch

from ...export.resources import reserved_vram
from ...export.trace import holes
from ...export.trace.functions import is_native, reached_by
from ...export.trace.shadows import is_hooked
from ...runtime.program.cuda_graphs import Replay, has_room_to_record
from ...runtime.program.graph import mapped
from .compiler import explained
from .pages import Pages, is_resident
from .trial import distance
from .unit import Run

logger = logging.getLogger(__name__)

_WAITING = 0.85  # the host's share of a call, above which the GPU has waited for it
_SAME = 2e-3  # a few kernels sum in no fixed order
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class GraphedUNet:
    """A sampler's first call prepares the engines, and its second is timed and then recorded.

    A replay runs no Python, so any call that differs from those, or that has a patch, ends it for that sampler.
    """

    def __init__(self, model: Any, run: Run) -> None:
        self._network = model.diffusion_model
        self._report, self._conditions = run.report, run.conditions
        self._calls, self._is_over = 0, False
        self._layout: Any = None
        self._state: _State | None = None
        self._replay: Replay | None = None
        self._counted: Counter[str] = Counter()  # by one call

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        own = vars(self._network)
        is_free = own.setdefault("_forward", self) is self
        try:
            yield
        finally:
            if is_free:
                del own["_forward"]

    def close(self) -> None:
        state, replay, self._state, self._replay = self._state, self._replay, None, None
        self._is_over = self._conditions.counts_host = True
        if state is not None:
            state.pages.close()
        if replay is not None:
            replay.close()

    def __call__(
        self,
        x: Any,
        timesteps: Any = None,
        context: Any = None,
        y: Any = None,
        control: Any = None,
        transformer_options: Any = None,
        **extras: Any,
    ) -> Any:
        def run(given: Any) -> Any:
            args, kwargs = mapped(lambda leaf: leaf, given)  # new lists, as a UNet empties those of the residuals
            return type(self._network)._forward(self._network, *args, options, **kwargs)

        given, options = ((x, timesteps, context, y, control), extras), transformer_options or {}
        if self._is_over:
            return run(given)
        self._calls += 1
        layout = mapped(lambda leaf: (leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf, given)
        is_patched = any(options.get(key) for key in ("patches", "patches_replace"))
        # SageAttention's kernels go to the default stream whichever is current, so a CUDA graph would lack them.
        is_exact = holes.is_exact_attention(comfy.ldm.modules.attention.optimized_attention, options, None)
        is_steady = has_room_to_record(x.device, reserved_vram()) if self._calls == 1 else layout == self._layout
        self._layout, self._conditions.counts_host = layout, False
        if is_patched or not (is_exact and is_steady):
            self.close()
        if self._is_over or self._calls == 1:
            return run(given)
        if self._calls == 2:
            return self._timed(run, given)
        if self._state is not None and self._replay is not None and self._state.holds():
            with self._state.pages.pinned() as is_whole:
                if is_whole:
                    self._report.counts.update(self._counted)
                    return self._replay(given)
        self.close()
        return run(given)

    def _timed(self, run: Any, given: Any) -> Any:
        x = given[0][0]
        torch.cuda.synchronize(x.device)
        start, output = time.perf_counter(), run(given)
        queued = time.perf_counter() - start
        torch.cuda.synchronize(x.device)
        if queued < _WAITING * (time.perf_counter() - start):
            self._is_over = True
        elif not (has_room_to_record(x.device, reserved_vram()) and self._records(run, given, output)):
            self.close()
        return output

    def _records(self, run: Any, given: Any, expected: torch.Tensor) -> bool:
        """Whether it has a graph now, which gives what this call gave."""
        if (state := _State.of(self._network, expected.device)) is None:
            return False
        self._state, before = state, self._report.counts.copy()
        try:
            with state.pages.pinned() as is_whole:
                if is_whole:
                    self._replay = Replay(run, given, expected)
                return self._replay is not None and distance(self._replay(given), expected) < _SAME
        except Exception as error:
            logger.info("TensorRT Anvil: going on without a CUDA graph. %s", explained(error))
            return False
        finally:
            self._counted, self._report.counts = self._report.counts - before, before


class _State:
    """All that a UNet's Python depends on, in lists that compare quickly."""

    def __init__(self, modules: list[torch.nn.Module], namespaces: list[Any]) -> None:
        owns = list(map(vars, modules))
        self._tables = [*owns, *(own[name] for own in owns for name in _TABLES), *namespaces]
        self._copies = list(map(dict, self._tables))
        self._functions = [own[name] for own in owns for name in ("weight_function", "bias_function") if name in own]
        self._weights = [each for own in owns for each in own["_parameters"].values() if each is not None]
        self._addresses = list(map(torch.Tensor.data_ptr, self._weights))
        self.pages = Pages(own["_v"] for own in owns if "_v" in own)

    @classmethod
    def of(cls, network: torch.nn.Module, device: torch.device) -> "_State | None":
        """None unless only ComfyUI's own code runs, on weights that stay in VRAM."""
        modules, seen = list(network.modules()), set[Any]()
        classes = {base for module in modules for base in type(module).__mro__ if base.__module__.startswith("comfy")}
        methods = [each for base in classes for each in vars(base).values() if inspect.isfunction(each)]
        bindings = [binding for method in methods for binding in reached_by(method, seen)]
        if not all(map(is_native, methods)) or any(binding.is_replaced for binding in bindings):
            return None
        if not all(_is_plain(module, device) for module in modules):
            return None
        namespaces = {id(each.namespace): each.namespace for each in bindings if str(each).startswith("comfy.ldm")}
        return cls(modules, [*namespaces.values(), *map(vars, classes)])

    def holds(self) -> bool:
        try:
            is_same = self._tables == self._copies
        except RuntimeError:  # two tensors were compared
            return False
        return (
            is_same and not any(self._functions) and list(map(torch.Tensor.data_ptr, self._weights)) == self._addresses
        )


def _is_plain(module: torch.nn.Module, device: torch.device) -> bool:
    own = vars(module)
    methods = (
        getattr(each, "own_forward", each)
        for each in own.values()
        if callable(each) and not isinstance(each, GraphedUNet)
    )
    if not (is_native(module) and all(map(is_native, methods))) or is_hooked(module):
        return False
    if "_v" in own:
        return is_resident(module)
    return all(each is None or each.device == device for each in module._parameters.values())
