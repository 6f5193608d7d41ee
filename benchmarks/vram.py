"""VRAM as the driver sees it, which includes what TensorRT and CUDA take outside PyTorch."""

import functools
import os
from typing import Any

import torch

from .sampler.turns import family_of


class VramMeter:
    """Where the driver does not list processes, as on Windows, a reading is the whole GPU's growth."""

    def __init__(self) -> None:
        self._others = _in_use()

    def read(self, server: int | None = None) -> int:
        """Of this process, or of a server's with its workers."""
        own = listed_vram(*(each.pid for each in family_of(server))) if server else listed_vram(os.getpid())
        return _in_use() - self._others if own is None else own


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
