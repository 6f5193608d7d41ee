"""Times a whole call, on an engine or in PyTorch."""

import time
from collections.abc import Callable

import torch

from .feedback import check_cancel

_SAMPLES, _ENOUGH_SECONDS = 3, 3.0


def seconds_of(run: Callable[[], torch.Tensor]) -> list[float]:
    """Of one to three calls, after one that loads the weights. The first of them may still record a CUDA graph."""
    samples: list[float] = []
    while len(samples) <= _SAMPLES and sum(samples[1:]) < _ENOUGH_SECONDS:
        check_cancel()
        start = time.perf_counter()
        float(run().sum())  # which waits for the GPU
        samples.append(time.perf_counter() - start)
    return samples[1:]
