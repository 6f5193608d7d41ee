"""ControlNet and T2I-Adapter residuals as engine inputs."""

import torch

from ..runtime.engine import Shape, Zeros
from ..runtime.errors import UnsupportedError


def input_name(group: str, index: int) -> str:
    return f"control_{group}_{index}"


def residual_input(name: str, residual: torch.Tensor | None, shape: Shape) -> torch.Tensor | Zeros:
    if residual is None:
        return Zeros(shape)
    try:
        return residual.expand(shape)
    except RuntimeError as error:
        raise UnsupportedError(
            f"The ControlNet residual '{name}' has shape {list(residual.shape)}, but this model needs {list(shape)}. "
            "Use a ControlNet made for this model."
        ) from error
