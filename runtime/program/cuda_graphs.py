"""Recording GPU work, so that later calls launch it at once."""

import ctypes
import gc
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Short of VRAM, ComfyUI's dynamic VRAM answers an allocation by waiting for the GPU. That ruins a recording, and
# PyTorch's allocator then aborts the process, so the margin is wide.
_SPARE_VRAM = 4 * 2**30


class Replay:
    """`work(given)` as a CUDA graph, for later arguments of the same shapes."""

    def __init__(self, work: Callable[[Any], Any], given: Any, like: Any) -> None:
        """`like` is a result, whose tensors may be on the meta device."""
        self._device = _tensors_in(given)[0].device
        with torch.inference_mode(False):  # so that callers in either mode can write to them
            own = pytree.tree_map_only(torch.Tensor, torch.empty_like, given)
            self._inputs = _tensors_in(own)
            self._output = pytree.tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device=self._device), like)
        self._graph = captured(lambda: _copy(work(own), _tensors_in(self._output)))

    def __call__(self, given: Any) -> Any:
        _copy(given, self._inputs)
        self._graph.replay()
        return pytree.tree_map_only(torch.Tensor, torch.clone, self._output)

    def close(self) -> None:
        torch.cuda.synchronize(self._device)
        del self._graph, self._inputs, self._output
        free_pinned_memory()
        # What a graph took through cudaMallocAsync stays in a pool of the driver's, which PyTorch never empties.
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDeviceGraphMemTrim(self._device.index)


def captured(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """`work` does not run until the graph is replayed."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # closing an abandoned engine would wait for the GPU
    try:
        # The graph gets cuBLAS workspaces of its own, as PyTorch may free the shared ones while it still uses them.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()  # a graph has its own pool, so what `work` freed when it ran before cannot serve it
        with torch.cuda.stream(torch.cuda.Stream()):
            # Other threads, such as ComfyUI's server, may use CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            except BaseException as error:
                # Its frames hold tensors from the graph's memory. Freeing one after the recording aborts the process.
                cause: BaseException | None = error
                while cause is not None:
                    traceback.clear_frames(cause.__traceback__)
                    cause = cause.__context__
                raise
            finally:
                torch._C._cuda_clearCublasWorkspaces()
                graph.capture_end()
    finally:
        if collects:
            gc.enable()
    return graph


def has_room_to_record(device: torch.device, reserved: float) -> bool:
    """After the work has run once, when PyTorch still holds its memory. The user keeps `reserved` bytes free."""
    return torch.cuda.mem_get_info(device)[0] > reserved + _SPARE_VRAM


def free_pinned_memory() -> None:
    """PyTorch keeps freed pinned blocks, and the records of 50 kB that each CUDA graph leaves beside them."""
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def _tensors_in(given: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor)]


def _copy(given: Any, buffers: list[torch.Tensor]) -> None:
    for buffer, tensor in zip(buffers, _tensors_in(given), strict=True):
        buffer.copy_(tensor)
