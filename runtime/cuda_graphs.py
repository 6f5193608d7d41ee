"""Recording GPU work, so that later calls launch it at once."""

from collections.abc import Callable

import torch


def captured(work: Callable[[], object], stream: torch.cuda.Stream | None) -> torch.cuda.CUDAGraph:
    """`work` does not run until the graph is replayed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # Other threads, such as ComfyUI's server, may use CUDA meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph
