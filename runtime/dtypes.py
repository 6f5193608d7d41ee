"""Names for torch dtypes, so that a file never picks an arbitrary attribute of torch."""

import torch

from .errors import BundleError

FP8 = torch.float8_e4m3fn
# In a manifest: whether a matrix's base, which patches are added to, has FP8's values already.
FROM_FP8, FROM_WIDER = "from_fp8", "from_wider"
_BY_NAME = {
    str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    if name not in _BY_NAME:
        raise BundleError(f"PyTorch {torch.__version__} has no dtype '{name}'. Update PyTorch, or export again.")
    return _BY_NAME[name]


def scale_name(matrix: str) -> str:
    """Of the tensor that an FP8 matrix's values are multiplied by."""
    return f"{matrix}/scale"
