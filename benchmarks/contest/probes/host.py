"""What the pack itself costs the host in a denoiser call: its time, and whether it waits for the GPU."""

import contextlib
import importlib
import time
import warnings
from collections import Counter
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
    """How far `meter` advances in the pack's code, and how much of that is within the engine's `run`.

    The pack's code is the wrappers around ComfyUI's `_apply_model`, and the seam inside it.
    """
    spent: dict[str, float] = dict.fromkeys(("call", "comfyui", "seam", "engine"), 0.0)
    entered: Counter[str] = Counter()

    def metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def measure(*args: Any, **kwargs: Any) -> Any:
            entered[name] += 1
            before = meter()
            result = function(*args, **kwargs)
            spent[name] += meter() - before
            return result

        return measure

    engines = [("engine", engine, "run") for engine in _of_pack("runtime.engine").Engine.__subclasses__()]
    places = [("comfyui", model, "_apply_model"), ("seam", _of_pack("bridge.seam").Seam, "__call__"), *engines]
    with contextlib.ExitStack() as stack:
        for name, owner, method in places:
            stack.enter_context(patch.object(owner, method, metered(name, getattr(owner, method))))
        wait_for_gpu()
        metered("call", denoise)()
    if not entered["engine"]:
        raise RuntimeError("No engine ran in this call, so its times would be PyTorch's. The server's log says why.")
    return spent["call"] - spent["comfyui"] + spent["seam"], spent["engine"]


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
    """PyTorch cannot see TensorRT wait. So the GPU is kept busy, and the seam has to return before it is free."""
    seam, waited = _of_pack("bridge.seam").Seam, []
    original = seam.__call__

    def behind_a_stall(*args: Any, **kwargs: Any) -> Any:
        stall_ended = torch.cuda.Event()
        torch.cuda._sleep(_STALL_CYCLES)
        stall_ended.record()
        result = original(*args, **kwargs)
        waited.append(stall_ended.query())
        return result

    with patch.object(seam, "__call__", behind_a_stall):
        denoise()
    return sum(waited)


def _of_pack(module: str) -> Any:
    """ComfyUI names a pack after its path."""
    package = nodes.NODE_CLASS_MAPPINGS["AnvilLoad"].__module__.partition(".")[0]
    return importlib.import_module(f".{module}", package)
