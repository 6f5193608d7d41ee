"""Puts cuDNN's attention first among PyTorch's kernels, on a GPU where it measures faster than ComfyUI's first."""

import contextlib
import functools
import time
from collections.abc import Iterator

import comfy.ops
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...runtime.cache import key_of
from .. import folders
from .timings import Timings

_WORTHWHILE = 1.1  # times as fast
_SHAPE, _CALLS = (2, 16, 4096, 64), 4


@contextlib.contextmanager
def fastest_exact_attention(device: torch.device) -> Iterator[None]:
    order = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [])  # it has none without a GPU
    before = list(order)
    if device.type == "cuda" and SDPBackend.CUDNN_ATTENTION in order[1:] and cudnn_is_faster(device, tuple(order)):
        order.sort(key=lambda kernel: kernel != SDPBackend.CUDNN_ATTENTION)
    try:
        yield
    finally:
        order[:] = before


@functools.cache
def cudnn_is_faster(device: torch.device, order: tuple[SDPBackend, ...]) -> bool:
    timings = Timings(key_of(torch.cuda.get_device_name(device), torch.__version__, order), folders.cache())
    if not timings.seconds:
        orders = {"own": list(order), "cudnn": [SDPBackend.CUDNN_ATTENTION, *order]}
        timings.record({name: [_seconds(device, each) for _ in range(4)] for name, each in orders.items()})
    return timings.seconds["cudnn"] * _WORTHWHILE < timings.seconds["own"]


def _seconds(device: torch.device, order: list[SDPBackend]) -> float:
    x = torch.ones(_SHAPE, dtype=torch.float16, device=device)
    with sdpa_kernel(list(dict.fromkeys(order)), set_priority=True):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(_CALLS):
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
