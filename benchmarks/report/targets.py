"""The project's targets for Accelerate, each beside what was measured."""

from collections.abc import Iterator
from typing import NamedTuple

from ..subjects import (
    ACCELERATE,
    ATTENTION,
    COLD,
    COMPILE,
    COMPILE_GRAPH,
    COMPILED,
    FP8,
    INT8,
    KERNELS,
    PYTORCH,
    SAMPLER,
    STEADY,
    Subject,
)
from . import Data, figure, ratio, speed, title

_UNUSED_GB = 1.5  # ComfyUI leaves less than this of a card when a model does not fit


class Target(NamedTuple):
    what: str
    value: float | None
    floor: float | None
    goal: float | None = None
    unit: str = "x"
    is_cost: bool = False  # less is better
    model: str = ""
    verdict: str = "not judged"


def targets(data: Data) -> Iterator[Target]:
    """Only those that have been measured. They are set for networks of full width on a GPU."""
    for model in data["models"].values():
        subject = Subject(**model["subject"])
        for target in _of_sampler(data, model, subject) if subject.task == SAMPLER else _of_node(model, subject):
            if target.value is None or target.floor is None:
                continue
            sign = -1 if target.is_cost else 1
            floor, goal = (end is not None and sign * target.value >= sign * end for end in (target.floor, target.goal))
            verdict = "goal met" if goal else "floor met" if floor else "MISSED"
            is_judged = data["machine"]["gpu"] and not subject.narrow
            yield target._replace(model=title(model), verdict=verdict if is_judged else target.verdict)


def _of_sampler(data: Data, model: Data, subject: Subject) -> Iterator[Target]:
    yield Target("Error of the latent", figure(model, ACCELERATE, STEADY, "error"), 0.05, None, "", True)
    peak = figure(model, ATTENTION, STEADY, "peak_vram_bytes") or 0
    if subject.vram and peak / 2**30 > subject.vram - _UNUSED_GB:
        yield Target("A model that does not fit, against ComfyUI", speed(model, ATTENTION), 1, 1.2)
        return
    if subject.controlnet:
        plain = data["models"].get(f"{subject.kind}-{subject.formats[0]}".rstrip("-"))
        alone = plain and speed(plain, ATTENTION)
        yield Target("A sampler against ComfyUI, with a ControlNet", speed(model, ATTENTION), alone and 0.9 * alone)
        return
    if subject.is_unet:
        call = speed(model, COMPILE_GRAPH, name="call_seconds")
        yield Target("A call against torch.compile in a CUDA graph", call, 0.9, 1.1)
    elif {FP8, INT8} & set(subject.formats):
        yield Target("GPU time against ComfyUI, 8 bits", speed(model, ATTENTION, part=KERNELS), 1.15, 1.5)
        yield Target("GPU time against torch.compile, 8 bits", speed(model, *COMPILED, part=KERNELS), 1, 1.25)
    else:
        yield Target("GPU time against torch.compile, 16 bits", speed(model, *COMPILED, part=KERNELS), 0.95, 1.1)
    yield Target("A sampler against TorchCompileModel's", speed(model, COMPILE), 1)
    share = ratio(figure(model, ACCELERATE, STEADY), figure(model, ACCELERATE, STEADY, "call_seconds"))
    yield Target("A sampler against the sum of its calls", ratio(share, data["settings"]["steps"]), 1.1, is_cost=True)
    what = "The first picture" + ", on a busy machine" * bool(figure(model, ACCELERATE, COLD, "machine_was_busy"))
    floor, goal = (60, 20) if subject.is_unet else (30, 10)
    yield Target(what, figure(model, ACCELERATE, COLD), floor, goal, " s", True)


def _of_node(model: Data, subject: Subject) -> Iterator[Target]:
    against_comfyui = speed(model, PYTORCH)
    if subject.task == "upscale":
        yield Target("An upscale against ComfyUI", against_comfyui, 3)
        yield Target("An upscale against torch.compile", speed(model, *COMPILED), 1)
        yield Target("An upscale's GPU time against torch.compile", speed(model, *COMPILED, part=KERNELS), 1)
    elif subject.task == "interpolator_network":
        yield Target("An interpolator's network against ComfyUI", against_comfyui, 1.7)
    elif (subject.task, subject.kind) == ("decode", "wan"):
        peaks = (figure(model, variant, STEADY, "peak_vram_bytes") for variant in (ACCELERATE, PYTORCH))
        yield Target("A decode against ComfyUI", against_comfyui, 1.4)
        yield Target("A decode's peak VRAM against ComfyUI", ratio(*peaks), 1, is_cost=True)
