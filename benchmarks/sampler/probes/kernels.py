"""The GPU's time in a denoiser call, by kind of kernel."""

import logging
import re
from typing import Any

import torch

from .denoiser import Denoise, Probe, Readings, wait_for_gpu

logger = logging.getLogger(__name__)

# The first that matches. Inductor and TensorRT name their own small kernels after the neighbouring layers.
_KINDS = {
    "rest": "^triton_|^__myl_",
    "attention": "mha|flash|sdpa",
    "convolutions": "convFwd|convolve|fprop",
    "matmuls": "gemm|matMul|nvjet",
}
_LOGGED = 30


class TimeKernels(Probe):
    def read(self, model: Any, denoise: Denoise, calls: int) -> Readings:
        wait_for_gpu()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                denoise()
            wait_for_gpu()
        seconds = {each.key: each.self_device_time_total / calls / 1e6 for each in profile.key_averages()}
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[:_LOGGED]:
            logger.info("%7.2f ms, %s: %.150s", seconds[name] * 1e3, kind_of(name), name)
        return {kind: [sum(took for name, took in seconds.items() if kind_of(name) == kind)] for kind in _KINDS}


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel)), "rest")
