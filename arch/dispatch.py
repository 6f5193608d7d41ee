"""Runs one network call on an engine, whatever its number of rows."""

import math
from collections.abc import Iterable

import torch

from ..runtime.engine import Engine, Inputs
from ..runtime.errors import UnsupportedError
from ..runtime.profile import Profile, Size
from ..runtime.prompts import own_lengths, run_at_own_lengths
from ..runtime.splitter import Call, run_in_pieces, tensors_in
from .base import Architecture, Network

# Against PyTorch, an engine's fixed buffers cost about twice the size of its inputs for residuals.
_RESIDUALS_SHARE = 0.05


def affordable_residuals(weights: Iterable[torch.Tensor]) -> float:
    """How many values a call's residuals may have before the engine must take turns with the ControlNet's memory."""
    return _RESIDUALS_SHARE * sum(weight.numel() for weight in weights)


def has_control(call: Call) -> bool:
    return any(True for _ in tensors_in(call.get("control"), "control"))


def size_needed(architecture: Architecture, call: Call, max_tokens: int) -> Size:
    """The call's size. Beyond `max_tokens`, only the prompts' own lengths count, not their repetition."""
    if not isinstance(call["x"], torch.Tensor):
        raise UnsupportedError(f"The engine needs the latent as one tensor, but got a {type(call['x']).__name__}.")
    size = architecture.size(call)
    if size.tokens > max_tokens and architecture.repeats_prompts:
        return size._replace(tokens=max(own_lengths(call["context"])))
    return size


def run_on_engine(
    architecture: Architecture,
    network: Network,
    engine: Engine,
    profile: Profile,
    call: Call,
    most_residuals: float = math.inf,
) -> torch.Tensor:
    """With inputs for more than `most_residuals` values, used or not, the engine holds no memory after the call."""

    def run(inputs: Inputs) -> torch.Tensor:
        if most_residuals < math.inf and _residual_count(inputs) > most_residuals:
            return next(iter(engine.run_all(inputs).values()))
        return engine.run(inputs)

    def run_piece(piece: Call) -> torch.Tensor:
        x = piece["x"]
        return architecture.around(network, piece, lambda inputs: run(inputs).to(x.device))

    if not architecture.has_ranges:
        return run_piece(call)
    if has_control(call) and not architecture.control:
        raise UnsupportedError(
            "This engine has no inputs for 'control', the ControlNet or T2I-Adapter residuals. "
            "Export again with `controlnet` on, or use AnvilAccelerate."
        )
    size = size_needed(architecture, call, profile.max.tokens)
    profile.require(size)

    def run_rows(rows: Call) -> torch.Tensor:
        return run_in_pieces(run_piece, rows, profile.min.rows, profile.max.rows, architecture.rows_per_clip(size))

    if size.tokens != call["context"].shape[1]:
        return run_at_own_lengths(run_rows, call)
    return run_rows(call)


def _residual_count(inputs: Inputs) -> int:
    return sum(math.prod(value.shape) for name, value in inputs.items() if name.startswith("control_"))
