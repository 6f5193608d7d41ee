"""The doctor's trial of one backend: build a tiny engine, run it, refit it and run it again."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..runtime.backends.native_libraries import conflict_notice
from ..runtime.backends.ort import ONNXRUNTIME, OnnxRuntimeBackend
from ..runtime.backends.trt_backend import TensorRTBackend
from ..runtime.backends.trt_library import RTX, load_library
from ..runtime.cache import DiskCache
from ..runtime.engine import Backend, ShapeRange
from ..runtime.errors import BackendError
from ..runtime.onnx_writer import OnnxWriter
from ..runtime.program.runner import Runner
from ..runtime.progress import ignore_progress

_WIDTH = 256
_SHAPES = {"x": ShapeRange((1, _WIDTH), (4, _WIDTH), (8, _WIDTH))}
_LIMIT = 0.01


def report(name: str, device: str) -> None:
    """Prints each fact as soon as it is known, in case a later step crashes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            backend = _open(name, torch.device(device), DiskCache(Path(folder), 10**9))
        except BackendError as error:
            _tell(opens=False, detail=str(error), conflict=conflict_notice(name))
            return
        _tell(conflict=conflict_notice(name))
        try:
            _tell(detail=f"{backend.built_with} {try_out(backend)}", works=True)
        except BackendError as error:
            _tell(detail=str(error))


def try_out(backend: Backend) -> str:
    dtype, name = backend.compute_dtype(torch.float16), backend.built_with.backend
    generator = torch.Generator().manual_seed(0)
    x, first, second = (torch.randn(rows, _WIDTH, generator=generator).to(dtype) / 4 for rows in (4, _WIDTH, _WIDTH))
    if name != ONNXRUNTIME and backend.device.type != "cuda":
        if name != RTX:
            return "was imported. Without a GPU it cannot build."
        backend.build(_graph(dtype), _SHAPES, {"weight": first}, (), ignore_progress)
        return "built a tiny engine. Without a GPU it was not run."
    engine = Runner.load(
        backend, backend.build(_graph(dtype), _SHAPES, {"weight": first}, ["weight"], ignore_progress), "tiny"
    )
    try:
        worst = 0.0
        for weight in (first, second):
            if weight is second:
                engine.refit({"weight": weight})
            expected = (x.float() @ weight.float()).relu()
            # The second call is the one that goes through a CUDA graph.
            for _ in range(2):
                error = float((engine.run({"x": x.to(backend.device)}).cpu() - expected).norm() / expected.norm())
                if not error <= _LIMIT:
                    raise BackendError(f"{backend.built_with} ran a tiny engine, but its result is off by {error:.2g}.")
                worst = max(worst, error)
    finally:
        engine.close()
    return f"built, ran and refitted a tiny engine (error {worst:.1g})."


def _open(name: str, device: torch.device, cache: DiskCache) -> Backend:
    """Unlike open_backend(), this takes TensorRT without a GPU, to tell as much as can be told."""
    if name == ONNXRUNTIME:
        return OnnxRuntimeBackend(device)
    load_library(name).require_builder()
    return TensorRTBackend(load_library(name), device, cache)


def _graph(dtype: torch.dtype) -> bytes:
    writer = OnnxWriter()
    factors = writer.input("x", ["rows", _WIDTH], dtype), writer.input("weight", [_WIDTH, _WIDTH], dtype)
    writer.output("output", writer.op("Relu", writer.op("MatMul", *factors)), [None, _WIDTH], dtype)
    return writer.serialized()


def _tell(**facts: Any) -> None:
    print(f"\n{json.dumps(facts)}", flush=True)
