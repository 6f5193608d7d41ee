"""VRAM as the driver sees it, which includes what TensorRT and CUDA take outside PyTorch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

from ..runtime.errors import AnvilError

_CONTEXT_BYTES = 0.6e9  # about what a process takes before its first tensor


class VramMeter:
    """The whole GPU's growth, or a server's own VRAM where the driver lists processes, which Windows' does not."""

    def __init__(self, own: int = 0) -> None:
        """`own` is what this process has outside PyTorch's allocator."""
        self._others = _in_use() - torch.cuda.memory_reserved() - own

    def read(self, server: int | None = None) -> int:
        own = server and listed_vram(*(each.pid for each in family_of(server)))
        return own or _in_use() - self._others


@contextlib.contextmanager
def polling(read: Callable[[], int]) -> Iterator[list[int]]:
    """Readings need not be frequent, as PyTorch's allocator keeps what it has freed."""
    readings, done = [read()], threading.Event()

    def poll() -> None:
        while not done.wait(0.025):
            readings.append(read())

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def leaving_free(gigabytes: float) -> Iterator[None]:
    """Makes this a card of that size, for another process that has started CUDA and loaded nothing."""
    free, total = torch.cuda.mem_get_info()
    if gigabytes * 2**30 > total * 1.05:
        raise AnvilError(f"A card of {gigabytes:g} GB was asked for, and this has {total / 2**30:.0f}. Lower --vram.")
    held = torch.zeros(max(0, int(free + _CONTEXT_BYTES - gigabytes * 2**30)), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()  # Windows gives VRAM only to what has been written
    try:
        yield
    finally:
        del held
        torch.cuda.empty_cache()


def family_of(*pids: int) -> list[psutil.Process]:
    """On Windows, a virtual environment's python.exe only starts the real one."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process := psutil.Process(pid), *process.children(recursive=True)]
    return found


def listed_vram(*pids: int) -> int | None:
    if (nvml := _nvml()) is None:
        return None
    gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    processes = [each for gpu in gpus for each in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    return sum(each.usedGpuMemory or 0 for each in processes if each.pid in pids) or None


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _in_use() -> int:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free
