"""Whose attention and whose matmuls are faster on this GPU, the backend's or PyTorch's. Measured weekly."""

import itertools
import json
import logging
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...runtime.cache import DiskCache, key_of
from ...runtime.engine import Backend, Shape
from ...runtime.errors import AnvilError, BackendError
from ...runtime.onnx_writer import OnnxWriter
from ...runtime.program.stored import attention
from ...runtime.progress import ignore_progress

logger = logging.getLogger(__name__)

AUTO, ENGINE, PYTORCH = "auto", "engine", "pytorch"
_TIMED_RUNS, _CYCLES_TO_QUEUE = 10, 10**8
_WEEK_SECONDS = 7 * 24 * 3600


class Work(NamedTuple):
    name: str
    variable: str
    worthwhile: float  # times as fast
    in_pytorch: Callable[..., torch.Tensor]
    shapes: dict[str, Shape]  # of its inputs, and then of its result
    in_onnx: Callable[..., Any]

    @property
    def setting(self) -> str:
        if (setting := os.environ.get(self.variable) or AUTO) not in (AUTO, ENGINE, PYTORCH):
            raise AnvilError(f"{self.variable} is '{setting}'. Set it to {AUTO}, {ENGINE} or {PYTORCH}.")
        return setting


ATTENTION = Work(
    "attention",
    "ANVIL_ATTENTION",
    1.25,
    attention,
    dict.fromkeys("qkvy", (2, 4096, 16, 64)),
    OnnxWriter.attention,
)
MATMULS = Work(
    "a matmul",
    "ANVIL_PRODUCTS",
    1.1,
    torch.nn.functional.linear,
    {"x": (8192, 8192), "matrix": (2048, 8192), "y": (8192, 2048)},
    lambda writer, *factors: writer.op("Gemm", *factors, transB=1),
)


def pytorch_is_faster(work: Work, backend: Backend, dtype: torch.dtype, cache: DiskCache) -> bool:
    if work.setting != AUTO or not backend.is_capturable or backend.device.type != "cuda":
        return work.setting == PYTORCH
    week = time.time() // _WEEK_SECONDS  # another program may have had the GPU at the time
    name = f"{key_of(work.name, backend.built_with, torch.__version__, dtype, week)}.timings"
    if (saved := cache.read(name)) is None:
        try:
            cache.write(name, saved := json.dumps(_milliseconds(work, backend, dtype)).encode())
        except (BackendError, torch.OutOfMemoryError) as error:
            logger.warning("TensorRT Anvil could not time %s, and leaves it to the engines: %s", work.name, error)
            return False
    times = json.loads(saved)
    ours, theirs = times[ENGINE], times[PYTORCH]
    logger.info("TensorRT Anvil: %s takes %.2f ms in an engine and %.2f ms in PyTorch.", work.name, ours, theirs)
    return bool(theirs * work.worthwhile < ours)


def _milliseconds(work: Work, backend: Backend, dtype: torch.dtype) -> dict[str, float]:
    engine = backend.load(backend.build(_graph(work, dtype), {}, {}, (), ignore_progress), f"{work.name} {dtype}")
    try:
        with torch.cuda.device(backend.device):
            *inputs, _ = work.shapes.items()
            seeded = torch.Generator(backend.device).manual_seed(0)
            drawn = {
                name: torch.randn(shape, generator=seeded, device=backend.device, dtype=dtype) for name, shape in inputs
            }
            runs = {ENGINE: lambda: engine.run(drawn), PYTORCH: lambda: work.in_pytorch(*drawn.values())}
            for run in runs.values():
                run()
            return {name: _fastest(run) for name, run in runs.items()}
    finally:
        engine.close()


def _fastest(work: Callable[[], object]) -> float:
    torch.cuda._sleep(_CYCLES_TO_QUEUE)  # so that the host's time is not counted
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return float(min(before.elapsed_time(after) for before, after in itertools.pairwise(marks)))


def _graph(work: Work, dtype: torch.dtype) -> bytes:
    writer, (*inputs, (name, shape)) = OnnxWriter(), work.shapes.items()
    writer.output(name, work.in_onnx(writer, *(writer.input(*each, dtype) for each in inputs)), shape, dtype)
    return writer.serialized()
