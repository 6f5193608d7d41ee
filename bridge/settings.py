"""The `backend` and `precision` settings that the nodes share."""

from typing import Any

import torch

from ..runtime.backends.choice import AUTO, install_command, open_backend
from ..runtime.backends.ort import ONNXRUNTIME
from ..runtime.backends.trt_library import CLASSIC
from ..runtime.dtypes import FP8
from ..runtime.engine import Backend
from ..runtime.errors import AnvilError, UnsupportedError
from . import folders
from .feedback import announce

FP8_PRECISION, INT8_PRECISION = "fp8", "int8"
PACKED_PRECISIONS = {
    FP8_PRECISION: FP8,
    INT8_PRECISION: torch.int8,
}  # for the blocks' matmuls; all else is as with auto
PRECISIONS = {AUTO: None, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PRECISIONS |= dict.fromkeys(PACKED_PRECISIONS)


def backend_for(patcher: Any, name: str) -> Backend:
    backend = open_backend(name, patcher.load_device, folders.cache(), builds=True)
    if name == AUTO and backend.built_with.backend == ONNXRUNTIME:
        announce("The model runs on the CPU, so this uses ONNX Runtime, not TensorRT.")
    return backend


def engine_dtype(model_dtype: torch.dtype, precision: str, backend: Backend) -> torch.dtype:
    """`model_dtype` is the one that ComfyUI computes in."""
    if precision not in PRECISIONS:
        raise AnvilError(f"There is no precision '{precision}'. Choose one of: {', '.join(PRECISIONS)}.")
    if precision == FP8_PRECISION and not backend.takes_fp8:
        raise AnvilError(f"FP8 needs an RTX 40 series GPU or newer, not {backend.built_with}. Set `precision` to auto.")
    chosen = PRECISIONS[precision]
    dtype = backend.compute_dtype(chosen or model_dtype)
    if chosen not in (None, dtype):
        raise AnvilError(f"{backend.built_with} cannot compute in {precision}. Set `precision` to auto.")
    if dtype == torch.float32 and not backend.multiplies_in_fp32:
        raise UnsupportedError(
            "On an RTX 20 series card, TensorRT-RTX has no matmuls in fp32, which this model would need. "
            f"Set `precision` to fp16 if it allows that, or install classic TensorRT:\n{install_command(CLASSIC)}"
        )
    return dtype
