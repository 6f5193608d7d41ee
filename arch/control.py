"""A sampler's ControlNets and T2I-Adapters, and their residuals as engine inputs."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..runtime.engine import Shape, Zeros
from ..runtime.errors import UnsupportedError


def controls_in(prompts: Iterable[Any]) -> Iterator[Any]:
    """Each prompt is a list of conditionings, or None. Each of those has a chain of controls."""
    for cond in (cond for prompt in prompts for cond in prompt or ()):
        control = cond.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet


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
