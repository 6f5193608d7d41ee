"""VRAM as the driver sees it, which includes what TensorRT and CUDA take outside PyTorch."""

import functools
import os
from typing import Any

import torch

from .contest.turns import family_of


class VramMeter:
    """Some processes' VRAM, or this one's. Where the driver lists none, as on Windows, it is the whole GPU's growth."""

    def __init__(self) -> None:
        self._others = _in_use()

    def read(self, *pids: int) -> int:
        own = listed_vram(*pids or [os.getpid()])
        return _in_use() - self._others if own is None else own

    def read_with_workers(self, pid: int) -> int:
        return self.read(*(process.pid for process in family_of(pid)))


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
