"""Replays a UNet's whole call as one CUDA graph, where the GPU would otherwise wait for the host."""

import contextlib
import inspect
import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import comfy.ldm.modules.attention
import comfy.model_management
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

from ...export.resources import reserved_vram
from ...export.trace import holes
from ...export.trace.functions import is_native, reached_by
from ...export.trace.shadows import is_hooked
from ...runtime.program.cuda_graphs import Replay, has_room_to_record
from ...runtime.program.graph import leaves, mapped
from ..record import IN_PYTORCH_NS, ON_ENGINES_NS, REPLAYED
from .compiler import explained
from .kinds import recent
from .pages import Pages, is_resident
from .trial import distance
from .unit import Run

logger = logging.getLogger(__name__)

_WAITING = 0.85  # the host's share of a call, above which the GPU has waited for it
_SAME = 2e-3  # a few kernels sum in no fixed order
_KEPT_LAYOUTS = 8
_ARGUMENTS = {
    "_forward": ("x", "timesteps", "context", "y", "control", "transformer_options"),
    "forward": ("x", "hint", "timesteps", "context", "y"),
}
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class _Recording(NamedTuple):
    like: Any  # its result, on the meta device
    working_bytes: int
    until: float  # when a block's choice expires
    timings: dict[str, int]  # to count for a replay, as the blocks' own leave out the host's time


class GraphedUNet:
    """Of a UNet, or of its ControlNet.

    The first call prepares the engines, and the second is timed, recorded and compared. A later sampler with such calls
    records its first at once. It cannot keep the graph, as ComfyUI gives small weights new addresses for each sampler.
    A replay runs no Python, so any call that differs, or that has a patch, ends the replays for that sampler.
    """

    def __init__(self, network: torch.nn.Module, run: Run) -> None:
        self._network, self._run = network, run
        self._entry = "_forward" if isinstance(network, UNetModel) else "forward"
        self._recorded = run.compiler.recorded.setdefault(network, OrderedDict())
        # A Union ControlNet copies its type from RAM at each call, which cannot be recorded.
        self._is_over = self._counts_host = getattr(network, "control_add_embedding", None) is not None
        self._calls = 0
        self._layout: Any = None
        self._state: _State | None = None
        self._replay: Replay | None = None
        self._counted: Counter[str] = Counter()  # by one call
        self._timings: dict[str, int] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        own = vars(self._network)
        is_free = own.setdefault(self._entry, self) is self
        try:
            yield
        finally:
            if is_free:
                del own[self._entry]

    def close(self) -> None:
        self._is_over = self._counts_host = True
        self._drop()

    def _drop(self) -> None:
        state, replay, self._state, self._replay = self._state, self._replay, None, None
        if state is not None:
            state.pages.close()
        if replay is not None:
            replay.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(_ARGUMENTS[self._entry], args, strict=False)) | kwargs
        options = {name: named.pop(name) for name in named.keys() & {"transformer_options"}}

        def run(given: Any) -> Any:
            self._run.conditions.counts_host = self._counts_host
            own = mapped(lambda leaf: leaf, given)  # new lists, as a UNet empties those of the residuals
            return getattr(type(self._network), self._entry)(self._network, **own, **options)

        if self._is_over:
            return run(named)
        self._calls += 1
        device, set_up = named["x"].device, options.get("transformer_options") or {}
        layout = mapped(lambda leaf: (leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf, named)
        is_patched = any(set_up.get(key) for key in ("patches", "patches_replace"))
        # SageAttention's kernels go to the default stream whichever is current, so a CUDA graph would lack them.
        is_exact = holes.is_exact_attention(comfy.ldm.modules.attention.optimized_attention, set_up, None)
        is_steady = has_room_to_record(device, reserved_vram()) if self._calls == 1 else layout == self._layout
        self._layout = layout
        if is_patched or not (is_exact and is_steady):
            self.close()
            return run(named)
        if self._calls == 1 and not self._records_again(run, named, device):
            return run(named)
        if self._calls == 2 and self._replay is None:
            return self._timed(run, named, device)
        if self._state is not None and self._replay is not None:
            with self._state.pages.pinned() as is_whole:
                output = self._replay(named) if is_whole else None
            if is_whole and self._state.holds():  # which takes milliseconds, so the GPU works meanwhile
                self._run.report.counts.update({**self._counted, **self._timings})
                return output
        self.close()
        return run(named)

    @property
    def _key(self) -> tuple[str, int]:
        return repr(self._layout), threading.get_ident()  # cuDNN prepares its kernels for each thread

    def _records_again(self, run: Any, given: Any, device: torch.device) -> bool:
        known = self._recorded.get(self._key)
        if known is None or known.until < self._run.conditions.started:
            return False
        if not has_room_to_record(device, reserved_vram() + known.working_bytes):
            return False
        self._timings = known.timings
        return self._records(run, given, device, known.like, lambda replay: True)

    def _timed(self, run: Any, given: Any, device: torch.device) -> Any:
        torch.cuda.synchronize(device)
        start, output = time.perf_counter(), run(given)
        queued = time.perf_counter() - start
        working_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        torch.cuda.synchronize(device)

        def is_right(replay: Replay) -> bool:
            pairs = zip(leaves(replay(given)), leaves(output), strict=True)
            if is_same := all(distance(*pair) < _SAME for pair in pairs):
                self._timings = self._against_pytorch(lambda: replay(given), lambda: run(given), device)
            return is_same

        if queued < _WAITING * (time.perf_counter() - start):
            self._is_over = True
        elif has_room_to_record(device, reserved_vram()) and self._records(run, given, device, output, is_right):
            like = mapped(lambda leaf: leaf.to("meta"), output)
            self._recorded.pop(self._key, None)
            made = _Recording(like, working_bytes, self._run.conditions.until, self._timings)
            recent(self._recorded, self._key, lambda: made, _KEPT_LAYOUTS)
        else:
            self.close()
        return output

    def _against_pytorch(self, replay: Callable[[], Any], own: Callable[[], Any], device: torch.device) -> Any:
        """These extra calls leave no mark, as only ComfyUI's own code runs. If one fails, the graph is dropped."""
        self._run.is_paused = True
        try:
            return {REPLAYED: 1, ON_ENGINES_NS: _nanoseconds(replay, device), IN_PYTORCH_NS: _nanoseconds(own, device)}
        finally:
            self._run.is_paused = False

    def _records(self, run: Any, given: Any, device: torch.device, like: Any, is_right: Any) -> bool:
        """Whether it has a graph now."""
        if (state := _State.of(self._network, device)) is None:
            return False
        report, has_graph = self._run.report, False
        self._state, before, self._run.is_recording = state, report.counts.copy(), True
        try:
            with state.pages.pinned() as is_whole:
                if is_whole:
                    self._replay = Replay(run, given, like)
                    has_graph = is_right(self._replay)
        except Exception as error:
            logger.info("TensorRT Anvil: this call runs without a CUDA graph. %s", explained(error))
        finally:
            self._counted, report.counts, self._run.is_recording = report.counts - before, before, False
        if not has_graph:
            self._drop()
        return has_graph


class _State:
    """All that a UNet's Python depends on, in lists that compare quickly."""

    def __init__(self, modules: list[torch.nn.Module], namespaces: list[Any]) -> None:
        owns = list(map(vars, modules))
        self._tables = [*owns, *(own[name] for own in owns for name in _TABLES), *namespaces]
        self._copies = list(map(dict, self._tables))
        self._functions = [own[name] for own in owns for name in ("weight_function", "bias_function") if name in own]
        self._weights = [each for own in owns for each in own["_parameters"].values() if each is not None]
        self._memory = [each.data for each in self._weights]  # a replay reads it before a change is noticed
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


def _nanoseconds(work: Callable[[], object], device: torch.device) -> int:
    """The lesser of two calls, as the first may have to allocate."""
    samples = []
    for _ in range(2):
        torch.cuda.synchronize(device)
        start = time.perf_counter_ns()
        work()
        torch.cuda.synchronize(device)
        samples.append(time.perf_counter_ns() - start)
    return min(samples)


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
