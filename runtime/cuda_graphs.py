"""Recording GPU work, so that later calls launch it at once."""

import ctypes
import gc
import os
from collections.abc import Callable

import torch

# Short of VRAM, ComfyUI's dynamic VRAM answers an allocation by waiting for the GPU, which ruins a recording.
_AMPLE_VRAM = 4 * 2**30


def captured(
    work: Callable[[], object], stream: torch.cuda.Stream | None, allocates: bool = False
) -> torch.cuda.CUDAGraph:
    """`work` does not run until the graph is replayed. If it `allocates`, this first waits for the GPU."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # closing an abandoned engine would wait for the GPU too
    try:
        _forget_cublas_workspaces()
        if allocates:  # a graph has a pool of its own, so what `work` freed when it ran before cannot serve it
            torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            # Other threads, such as ComfyUI's server, may use CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                _forget_cublas_workspaces()
                graph.capture_end()
    finally:
        if collects:
            gc.enable()
    return graph


def _forget_cublas_workspaces() -> None:
    """So that a graph has one of its own. PyTorch may free the shared ones while the graph still uses them."""
    torch._C._cuda_clearCublasWorkspaces()


def may_allocate_in_capture(size: int, device: torch.device) -> bool:
    return torch.cuda.mem_get_info(device)[0] > size + _AMPLE_VRAM


def free_graph_memory(device: torch.device) -> None:
    """What dead graphs took through cudaMallocAsync stays in a pool of the driver's, which PyTorch never empties."""
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        driver.cuDeviceGraphMemTrim(torch.cuda.current_device() if device.index is None else device.index)
