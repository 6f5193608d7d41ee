"""Runs one network call on an engine, whatever its number of rows."""

import torch

from ..runtime.engine import Inputs
from ..runtime.errors import REEXPORT, AnvilError, BackendError, NotFiniteError, OutOfProfileError, UnsupportedError
from ..runtime.profile import Profile, Size, export_settings
from ..runtime.program.runner import Runner
from ..runtime.prompts import own_lengths, run_at_own_lengths
from ..runtime.splitter import Call, run_in_chunks, tensors_in
from .base import Architecture, Network


def has_control(call: Call) -> bool:
    return any(True for _ in tensors_in(call.get("control"), "control"))


def require_finite(output: torch.Tensor, call: Call, advice: str) -> None:
    """It waits for the GPU, so it comes after the host's other work for the call."""
    if output.isfinite().all():
        return
    given = (each for name, value in call.items() if name != "transformer_options" for each in tensors_in(value, name))
    # A mask may be infinite.
    if culprit := next((name for name, tensor in given if tensor.isnan().any()), None):
        raise NotFiniteError(f"The model's input '{culprit}' holds NaN. Look for the cause in the nodes before it.")
    cause = "The engine's result holds NaN or infinite values: it overflowed, as a very strong LoRA can make it."
    raise NotFiniteError(f"{cause} {advice}")


def _size_needed(architecture: Architecture, call: Call, max_tokens: int) -> Size:
    """The call's size. Beyond `max_tokens`, only the prompts' own lengths count, not their repetition."""
    if not isinstance(call["x"], torch.Tensor):
        raise UnsupportedError(f"The engine needs the latent as one tensor, but got a {type(call['x']).__name__}.")
    size = architecture.size(call)
    if size.tokens > max_tokens and architecture.repeats_prompts:
        return size._replace(tokens=max(own_lengths(call["context"])))
    return size


def run_on_engine(
    architecture: Architecture, network: Network, runner: Runner, profile: Profile, call: Call
) -> torch.Tensor:
    def run_chunk(chunk: Call) -> torch.Tensor:
        shapes: list[list[int]] = []

        def core(inputs: Inputs) -> torch.Tensor:
            result = runner.run(inputs).to(chunk["x"].device)
            shapes.append(list(result.shape))
            return result

        try:
            return architecture.process(network, chunk, core)
        except RuntimeError as error:
            if not shapes or isinstance(error, AnvilError | torch.OutOfMemoryError):
                raise
            cause = f"The engine's result, of shape {shapes[-1]}, could not be used ({error!s:.200})."
            raise BackendError(f"{cause} {REEXPORT}") from error

    size = _size_needed(architecture, call, profile.max.tokens)
    if has_control(call) and not architecture.control:
        settings = export_settings(size, controlnet="on") if architecture.takes_control else ""
        raise OutOfProfileError("This engine has no inputs for a ControlNet or T2I-Adapter.", settings)
    profile.require(size)

    def run_rows(rows: Call) -> torch.Tensor:
        return run_in_chunks(run_chunk, rows, profile.min.rows, profile.max.rows, architecture.rows_per_clip(size))

    if size.tokens != call["context"].shape[1]:
        return run_at_own_lengths(run_rows, call)
    return run_rows(call)
