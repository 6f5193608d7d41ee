"""Runs one network call on an engine, whatever its number of rows."""

from collections.abc import Iterable

import torch

from ..runtime.engine import Engine, Inputs
from ..runtime.errors import UnsupportedError
from ..runtime.profile import Profile, Size
from ..runtime.prompts import own_lengths, run_at_own_lengths
from ..runtime.splitter import Call, run_in_pieces, tensors_in
from .base import Architecture, Network

_RESIDUALS_SHARE = 0.05  # of the weights' values. SDXL reaches it with two rows of 1600x1600.


class BesideControl:
    """Keeps an engine near PyTorch's VRAM, where a network and its ControlNet take turns with the same memory."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._most_residuals = _RESIDUALS_SHARE * sum(weight.numel() for weight in weights)

    def run(self, engine: Engine, inputs: Inputs) -> torch.Tensor:
        """Without a CUDA graph, whose buffers would stay while the ControlNet runs."""
        return next(iter(engine.run_all(inputs).values()))

    def halves(self, call: Call) -> bool:
        """PyTorch frees each residual once it is added. The engine cannot, so it makes up for that with fewer rows."""
        return sum(each.numel() for _, each in tensors_in(call.get("control"), "control")) > self._most_residuals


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
    beside_control: BesideControl | None = None,
) -> torch.Tensor:
    def run(inputs: Inputs) -> torch.Tensor:
        return beside_control.run(engine, inputs) if beside_control else engine.run(inputs)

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
    most_rows = profile.max.rows
    if beside_control and beside_control.halves(call):
        most_rows = min(most_rows, max(-(-size.rows // 2), profile.min.rows))

    def run_rows(rows: Call) -> torch.Tensor:
        return run_in_pieces(run_piece, rows, profile.min.rows, most_rows, architecture.rows_per_clip(size))

    if size.tokens != call["context"].shape[1]:
        return run_at_own_lengths(run_rows, call)
    return run_rows(call)
