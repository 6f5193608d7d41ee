"""Whose attention is faster on this GPU, the backend's or PyTorch's. It is measured once."""

import itertools
import json
import logging
import os
from collections.abc import Callable

import torch

from ..runtime.cache import DiskCache, key_of
from ..runtime.cuda_graphs import captured
from ..runtime.cut_engine import attend
from ..runtime.dtypes import ONNX_TYPES
from ..runtime.engine import Backend
from ..runtime.errors import AnvilError
from ..runtime.ort_backend import ONNXRUNTIME
from ..runtime.progress import ignore_progress

logger = logging.getLogger(__name__)

AUTO, ENGINE, PYTORCH = "auto", "engine", "pytorch"
_SHAPE = (2, 4096, 16, 64)  # rows, tokens, heads, width
_WORTH_A_CUT = 1.25  # times as fast
_TIMED_RUNS = 10


def attention_setting() -> str:
    if (setting := os.environ.get("ANVIL_ATTENTION") or AUTO) not in (AUTO, ENGINE, PYTORCH):
        raise AnvilError(f"ANVIL_ATTENTION is '{setting}'. Set it to {AUTO}, {ENGINE} or {PYTORCH}.")
    return setting


def may_cut(backend: Backend) -> bool:
    can_measure = backend.device.type == "cuda" and backend.built_with.backend != ONNXRUNTIME
    return attention_setting() == PYTORCH or (attention_setting() == AUTO and can_measure)


def pytorch_attends_faster(backend: Backend, dtype: torch.dtype, cache: DiskCache) -> bool:
    if attention_setting() == PYTORCH:
        return True
    name = f"{key_of('attention', backend.built_with, torch.__version__, dtype)}.timings"
    if (saved := cache.read(name)) is None:
        cache.write(name, saved := json.dumps(_milliseconds(backend, dtype)).encode())
    times = json.loads(saved)
    logger.info("TensorRT Anvil: attention takes %(engine).2f ms in an engine and %(pytorch).2f ms in PyTorch.", times)
    return bool(times[PYTORCH] * _WORTH_A_CUT < times[ENGINE])


def _milliseconds(backend: Backend, dtype: torch.dtype) -> dict[str, float]:
    engine = backend.load(backend.build(_graph(dtype), {}, {}, (), ignore_progress), f"attention {dtype}")
    try:
        with torch.cuda.device(backend.device):
            drawn = torch.randn(3, *_SHAPE, generator=torch.Generator().manual_seed(0)).to(backend.device, dtype)
            engine.bind(dict(zip("qkv", drawn, strict=True)))
            attend(*drawn)
            in_pytorch = captured(lambda: attend(*drawn), torch.cuda.Stream())
            return {ENGINE: _fastest(lambda: engine.run({})), PYTORCH: _fastest(in_pytorch.replay)}
    finally:
        engine.close()


def _fastest(work: Callable[[], object]) -> float:
    """The runs are queued without a pause, so the host's time is not counted."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return float(min(before.elapsed_time(after) for before, after in itertools.pairwise(marks)))


def _graph(dtype: torch.dtype) -> bytes:
    from onnx import helper

    *inputs, output = (helper.make_tensor_value_info(name, ONNX_TYPES[dtype], _SHAPE) for name in "qkvy")
    nodes = [helper.make_node("Transpose", [name], [f"{name}/heads"], perm=[0, 2, 1, 3]) for name in "qkv"]
    nodes.append(helper.make_node("Attention", [node.output[0] for node in nodes], ["y/heads"]))
    nodes.append(helper.make_node("Transpose", ["y/heads"], ["y"], perm=[0, 2, 1, 3]))
    graph = helper.make_graph(nodes, "attention", inputs, [output])
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10).SerializeToString()
    )
