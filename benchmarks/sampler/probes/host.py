"""What the pack itself costs the host in a denoiser call: its time, and whether it waits for the GPU."""

import contextlib
import importlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import nodes
import torch

from .denoiser import Denoise, Probe, Readings, on_gpu, wait_for_gpu

Meter = Callable[[], float]
_STALL_CYCLES = 10**9  # about half a second


class TimeHost(Probe):
    def read(self, model: Any, denoise: Denoise, calls: int) -> Readings:
        times = [_shares(model, denoise, time.perf_counter) for _ in range(calls)]
        readings = {"seconds": [own for own, _ in times], "engine_seconds": [engine for _, engine in times]}
        if on_gpu():
            readings.update(synchronisations=[_synchronisations(model, denoise)], waits=[_waits(denoise)])
        return readings


def _shares(model: Any, denoise: Denoise, meter: Meter) -> tuple[float, float]:
    """How far `meter` advances in the pack's code, and how much of that is within its engines and their steps.

    The pack's code is the wrappers around ComfyUI's `_apply_model`, and what stands in for a module inside it.
    """
    spent: dict[str, float] = dict.fromkeys(("call", "comfyui", "override", "graphed", "engine"), 0.0)
    entered: set[str] = set()
    inside: set[str] = set()

    def metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def measure(*args: Any, **kwargs: Any) -> Any:
            if name in inside:
                return function(*args, **kwargs)
            entered.add(name)
            inside.add(name)
            before = meter()
            result = function(*args, **kwargs)
            spent[name] += meter() - before
            inside.remove(name)
            return result

        return measure

    override, unit, graphed = _stand_ins()
    places = [
        ("comfyui", model, "_apply_model"),
        ("override", override, "__call__"),
        ("override", unit, "__call__"),
        ("graphed", graphed, "__call__"),
        ("engine", _of_pack("runtime.program.runner").Runner, "run"),
        ("engine", _of_pack("runtime.program.program").Program, "__call__"),
        ("engine", _of_pack("runtime.program.cuda_graphs").Replay, "__call__"),
    ]
    with contextlib.ExitStack() as stack:
        for name, owner, method in places:
            stack.enter_context(patch.object(owner, method, metered(name, getattr(owner, method))))
        wait_for_gpu()
        metered("call", denoise)()
    if "engine" not in entered:
        raise RuntimeError("No engine ran in this call, so its times would be PyTorch's. The server's log says why.")
    # A replay runs none of ComfyUI's loop, so all of it is the pack's.
    return spent["call"] - spent["comfyui"] + spent["override" if "override" in entered else "graphed"], spent["engine"]


def _synchronisations(model: Any, denoise: Denoise) -> float:
    with warnings.catch_warnings(record=True) as caught, _warning_at_each_synchronisation():
        warnings.simplefilter("always")
        return _shares(model, denoise, lambda: sum("synchronizing" in str(each.message) for each in caught))[0]


@contextlib.contextmanager
def _warning_at_each_synchronisation() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _waits(denoise: Denoise) -> float:
    """PyTorch cannot see TensorRT wait. So the first stand-in has to return while the GPU is kept busy."""
    stalls: list[torch.cuda.Event] = []
    waited = []

    def behind_a_stall(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if stalls:
                return original(*args, **kwargs)
            stalls.append(torch.cuda.Event())
            torch.cuda._sleep(_STALL_CYCLES)
            stalls[0].record()
            result = original(*args, **kwargs)
            waited.append(stalls[0].query())
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner in _stand_ins():
            stack.enter_context(patch.object(owner, "__call__", behind_a_stall(owner.__call__)))
        denoise()
    return sum(waited)


def _stand_ins() -> tuple[Any, Any, Any]:
    """For Load's network, for one of Accelerate's blocks, and for a UNet that it may replay as a CUDA graph."""
    graphed = _of_pack("bridge.accelerate.cuda_graph").GraphedUNet
    return _of_pack("bridge.load.forward_override").ForwardOverride, _of_pack("bridge.accelerate.unit").Unit, graphed


def _of_pack(module: str) -> Any:
    """ComfyUI names a pack after its path."""
    package = nodes.NODE_CLASS_MAPPINGS["AnvilLoad"].__module__.partition(".")[0]
    return importlib.import_module(f".{module}", package)
