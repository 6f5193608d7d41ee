"""Compares a new engine with PyTorch before it is kept."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..arch.base import Draw, forward_method, standing_in
from ..arch.dispatch import run_on_engine
from ..runtime.errors import CheckError
from ..runtime.packed import Packed
from ..runtime.profile import Profile, Size
from ..runtime.program.runner import Runner
from ..runtime.progress import OnProgress, part_of
from ..runtime.splitter import Call, map_tensors
from .meta_model import borrowing, make_meta_model, weights_of
from .spec import GraphSpec
from .trace.attention import in_parts, plain_attention_in, plain_options
from .weights.packing import PackedMatmuls

# Beyond PyTorch's own rounding. An engine that has lost some of its constants is off by 0.03 or more.
_ALLOWANCE = {torch.float32: 0.005, torch.float16: 0.015, torch.bfloat16: 0.015}


@dataclass(frozen=True)
class Expectation:
    size: Size
    call: Call
    output: torch.Tensor  # PyTorch's, in fp32
    limit: float
    comfyuis: torch.Tensor | None = None  # for a quantized file: the result that the reported error is against


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def error_limit(dtype: torch.dtype, pytorch_error: float) -> float:
    """Independent errors add in squares, so a deep network's larger rounding error hides little."""
    return math.hypot(_ALLOWANCE[dtype], 1.25 * pytorch_error)


def sizes_to_check(profile: Profile, downscale: int, frames_per_latent: int = 1, static: bool = False) -> list[Size]:
    """The tuned size, and a second one that differs on every ranged axis, with odd latent sides.

    With `static` the first has kernels of its own, so the second runs with both few rows and more.
    """
    second = {}
    for axis in profile.ranged_axes:
        low, tuned, high = (getattr(end, axis) for end in (profile.min, profile.opt, profile.max))
        step = {"width": downscale, "height": downscale, "frames": frames_per_latent or 1}.get(axis, 1)
        # Staying near the tuned size keeps the check cheap.
        nearby = [tuned + offset * step for offset in ((-3, -4, 3, 4) if step > 1 else ()) + (-1, 1, -2, 2)]
        nearby = [value for value in nearby if low <= value <= high]
        second[axis] = next((value for value in nearby if value // step % 2), nearby[0])
    if profile.min.rows < profile.opt.rows:
        second["rows"] = profile.min.rows
    others = [profile.opt._replace(**second)]
    if static and "rows" in second:
        fewest = profile.min.rows
        others = [others[0]._replace(rows=rows) for rows in (fewest, max(profile.opt.rows, fewest + 1))]
    return list(dict.fromkeys([profile.opt, *others]))


def expectations(
    spec: GraphSpec,
    weights: Mapping[str, torch.Tensor],
    device: torch.device,
    on_progress: OnProgress,
    packed: Mapping[str, Packed] | None = None,
    static: bool = False,
) -> list[Expectation]:
    """Run ComfyUI's own forward pass, one layer's weights at a time, so that it needs little VRAM."""
    architecture = spec.architecture
    wide = (
        spec.meta_model
        if spec.dtype == torch.float32
        else make_meta_model(type(spec.meta_model), architecture.config, torch.float32)
    )
    sizes = sizes_to_check(spec.profile, architecture.downscale, architecture.frames_per_latent, static)
    results = []
    for index, size in enumerate(sizes):
        progress = part_of(on_progress, index / len(sizes), (index + 1) / len(sizes))
        call = architecture.example(spec.meta_model, size, Draw(device, spec.dtype, seed=index))
        wide_call = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, call)
        exact = _in_pytorch(wide, weights, wide_call, part_of(progress, 0, 0.5))
        rounding = 0.0
        if wide is not spec.meta_model or packed:
            rounded = _in_pytorch(spec.meta_model, weights, call, part_of(progress, 0.5, 1), packed)
            rounding = relative_error(rounded, exact)
        if not math.isfinite(rounding) or not exact.isfinite().all():
            raise CheckError(
                f"PyTorch itself gives non-finite values for this model in {spec.dtype}, so no engine can be checked. "
                "Choose a wider `precision`, and check the model's LoRAs and merges."
            )
        results.append(Expectation(size, call, exact.cpu(), error_limit(spec.dtype, rounding)))
    return results


class Verdict(NamedTuple):
    error: float  # the worst of the sizes
    working_bytes: int  # at the tuned size


def validate(
    spec: GraphSpec, runner: Runner, expected: list[Expectation], weights: Mapping[str, torch.Tensor]
) -> Verdict:
    worst, working_bytes = 0.0, 0
    own = weights_of(spec.meta_model)
    # Fewest rows first, which shows a kernel that was compiled for one row and then reused for more.
    for case in sorted(expected, key=lambda case: case.size.rows):
        device = case.call["x"].device
        run = functools.partial(run_on_engine, spec.architecture, spec.meta_model, runner, spec.profile, case.call)
        with borrowing(spec.meta_model, lambda name: weights[name].to(device, own[name].dtype)):  # noqa: B023
            output, taken = _with_peak_vram(run, runner.device)
            outputs = [output]
            if runner.device.type == "cuda":  # the second call comes from a CUDA graph
                outputs.append(run())
        errors = [
            relative_error(each, case.output) if each.shape == case.output.shape else math.inf for each in outputs
        ]
        error = math.nan if any(map(math.isnan, errors)) else max(errors)
        if not error <= case.limit:
            raise CheckError(
                f"The new engine does not match PyTorch at {case.size.width}x{case.size.height}: its relative error "
                f"is {error:.4f}, and the limit is {case.limit:.4f}. It was not kept. "
                "Try a wider `precision`, another `backend`, or another version of TensorRT."
            )
        worst = max(worst, error if case.comfyuis is None else relative_error(outputs[-1], case.comfyuis))
        if case.size == spec.profile.opt:
            working_bytes = taken
    return Verdict(worst, working_bytes)


def _with_peak_vram(run: Callable[[], torch.Tensor], device: torch.device) -> tuple[torch.Tensor, int]:
    if device.type != "cuda":
        return run(), 0
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return run(), torch.cuda.max_memory_allocated(device) - before


def _in_pytorch(
    meta_model: torch.nn.Module,
    weights: Mapping[str, torch.Tensor],
    call: Call,
    on_progress: OnProgress,
    packed: Mapping[str, Packed] | None = None,
) -> torch.Tensor:
    own, matmuls = weights_of(meta_model), PackedMatmuls(packed or {})
    # Copies, because networks empty their ControlNet lists and write to their inputs.
    arguments = map_tensors(torch.clone, call)
    x, timestep = arguments.pop("x"), arguments.pop("timestep")
    read = set()

    def lend(name: str) -> torch.Tensor:
        read.add(name)
        on_progress(len(read) / len(own))
        if packed and name in packed:
            return matmuls.lend(name, own[name].dtype, x.device)
        return weights[name].to(x.device).to(own[name].dtype)  # in one step, the CPU would convert it

    kernel = in_parts(lambda: on_progress(len(read) / len(own)))
    rounding = matmuls if packed else contextlib.nullcontext()
    with torch.no_grad(), borrowing(meta_model, lend), plain_attention_in(meta_model, kernel), rounding:
        # A view, because some networks keep their latest activations as attributes.
        forward = getattr(standing_in(meta_model), forward_method(type(meta_model)))
        return forward(x, timestep, **arguments, transformer_options=plain_options(kernel))
