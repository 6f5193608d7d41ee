"""The project's targets, each beside what was measured."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from .entries import ACCELERATE, COLD, COMPILE_GRAPH, ENGINES, HOST, LOAD, LOAD_RANGE, PYTORCH, STEADY, VARIANTS, WARM
from .figures import Data, difference, figure, model_title, ratio

_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    model: str
    what: str
    value: float
    unit: str
    goal: str
    met: bool | None  # None where the goal does not apply: they are set for full-size models on a GPU


class _Reading(NamedTuple):
    what: str
    value: float | None
    unit: str
    comparison: str
    bound: float
    applies: bool = True


def targets(data: Data) -> Iterator[Target]:
    """Only those whose figures have been measured."""
    on_gpu, precision = data["machine"]["gpu"] is not None, data["settings"]["precision"]
    for name, model in data["models"].items():
        judged = on_gpu and not model["subject"]["narrow"]
        readings = (
            *_speed(model, on_gpu),
            *_errors(model, precision),
            *_vram(name, model, precision),
            *_starts(name, model),
        )
        for what, value, unit, comparison, bound, applies in readings:
            if value is not None:
                met = _COMPARISONS[comparison](value, bound) if judged and applies else None
                yield Target(model_title(model), what, value, unit, f"{comparison} {bound:.3g}{unit}", met)


def _speed(model: Data, on_gpu: bool) -> Iterator[_Reading]:
    def steady(variant: str, name: str = "call_seconds") -> Any:
        return figure(model, variant, STEADY, name)

    for ours in (LOAD, ACCELERATE):
        title = VARIANTS[ours]
        peer = "torch.compile in a CUDA graph" if on_gpu else "torch.compile"
        yield _Reading(f"{title}: speed against {peer}", ratio(steady(COMPILE_GRAPH), steady(ours)), "x", "at least", 1)
        yield _Reading(f"{title}: speed against ComfyUI", ratio(steady(PYTORCH), steady(ours)), "x", "above", 1)
        # ONNX Runtime on the CPU computes within `run`.
        host = figure(model, ours, HOST, "seconds" if on_gpu else "seconds_outside_engine")
        what = "host time in a call" if on_gpu else "host time in a call, outside the engine"
        yield _Reading(f"{title}: {what}", ratio(host, 1e-3), " ms", "under", 0.3)
    for other, what in ((ACCELERATE, "AnvilAccelerate against AnvilLoad"), (LOAD_RANGE, "A range against one size")):
        yield _Reading(f"{what}: time of a call", ratio(steady(other), steady(LOAD)), "x", "at most", 1.1)


def _errors(model: Data, precision: str) -> Iterator[_Reading]:
    """A speed counts only if the picture is the same. The limit is the demo's, which is for 16 bits or more."""
    for ours in ENGINES:
        error = figure(model, ours, STEADY, "latent_error")
        yield _Reading(f"{VARIANTS[ours]}: error of the latent", error, "", "at most", 0.05, precision != "fp8")


def _vram(name: str, model: Data, precision: str) -> Iterator[_Reading]:
    def peak(variant: str) -> Any:
        return figure(model, variant, STEADY, "peak_vram_bytes")

    share = ratio(peak(ACCELERATE), peak(PYTORCH))
    yield _Reading("AnvilAccelerate: peak VRAM against ComfyUI", share, "x", "at most", 1.1)
    for ours in (LOAD, ACCELERATE) if (name, precision) == ("flux", "fp8") else ():
        yield _Reading(f"{VARIANTS[ours]}: peak VRAM in FP8", ratio(peak(ours), 1e9), " GB", "at most", 16)


def _starts(name: str, model: Data) -> Iterator[_Reading]:
    for ours in (LOAD, ACCELERATE) if name == "sdxl" else ():
        title = VARIANTS[ours]
        yield _Reading(f"{title}: cold start", figure(model, ours, COLD, "seconds"), " s", "under", 120)
        later = difference(figure(model, ours, WARM, "seconds"), figure(model, PYTORCH, WARM, "seconds"))
        yield _Reading(f"{title}: warm start, beyond ComfyUI's", later, " s", "under", 10)
    if export := figure(model, LOAD, COLD, "export"):
        weights, is_flux = export["weight_bytes"] / 1e9, name == "flux"
        yield _Reading("Export: peak RAM", export["peak_ram_bytes"] / 1e9, " GB", "at most", 2 * weights + 4, is_flux)
        # Twice the weights is what PyTorch's copy and the engine would take together.
        taken = ratio(difference(export["peak_vram_bytes"], export["idle_vram_bytes"]), 1e9)
        yield _Reading("Export: peak VRAM beyond the idle server's", taken, " GB", "under", 2 * weights, is_flux)
