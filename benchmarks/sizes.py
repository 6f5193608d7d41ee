"""Peak VRAM and time of ComfyUI and of AnvilAccelerate, each in its own server, over several pictures."""

import argparse
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from . import prompts
from .prompts import node
from .sampler import graphs
from .sampler.entries import ACCELERATE, PYTORCH, Settings
from .server import Prompt
from .vram import VramMeter
from .workbench import Workbench, model_options, polling, workbench

_STEPS, _TIMED_STEPS = 4, 10
_CONTROLNET = "random-controlnet.safetensors"


class Picture(NamedTuple):
    pixels: int
    frames: int
    batch: int
    has_control: bool
    has_pag: bool  # the attention that it patches runs in PyTorch

    def __str__(self) -> str:
        frames, batch = f"f{self.frames}" * (self.frames > 1), f":{self.batch}" * (self.batch > 1)
        return f"{self.pixels}{frames}{batch}{'+control' * self.has_control}{'+pag' * self.has_pag}"


class Reading(NamedTuple):
    first_bytes: int  # with any build, and with what the picture before has left
    second_bytes: int
    seconds: float
    latent: torch.Tensor

    def __str__(self) -> str:
        return f"{self.first_bytes / 1e9:7.2f} GB{self.second_bytes / 1e9:7.2f} GB{self.seconds:7.2f} s"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py bench-sizes", description=__doc__)
    model_options(parser, "sdxl", narrow=False, sized=False)
    parser.add_argument(
        "pictures",
        nargs="+",
        type=_picture,
        help="sides in pixels, in order; 1024:4+control is a batch of 4 with a random ControlNet, 480f33 has 33 "
        "frames, and 1024+pag has perturbed-attention guidance",
    )
    parser.add_argument("--shapes", choices=("any", "exact"), default="any", help="AnvilAccelerate's setting")
    options = parser.parse_args(arguments)
    needs_control = any(picture.has_control for picture in options.pictures)
    if needs_control and options.checkpoint:
        parser.error("+control draws a ControlNet for a --random UNet, and cannot for a --checkpoint.")
    with workbench(options) as bench:
        from ..export.validate import relative_error
        from .random_weights import random_controlnet, save

        if needs_control:
            weights = random_controlnet(options.random, full_size=not options.narrow)
            save(weights, bench.base / "models" / "controlnet" / _CONTROLNET)
        models = [graphs.model(each, bench.checkpoint.name, "", Settings()) for each in (PYTORCH, ACCELERATE)]
        models[1]["model"]["inputs"]["shapes"] = options.shapes
        expected, actual = (list(_readings(bench, model, options.pictures)) for model in models)
    print(f"Picture; for ComfyUI, then the engine: peak VRAM of two samplers, time of {_TIMED_STEPS} steps; error")
    for picture, plain, fast in zip(options.pictures, expected, actual, strict=True):
        print(f"{picture!s:<15}{plain}{fast}  {relative_error(fast.latent, plain.latent):.2g}")
    return 0


def _picture(text: str) -> Picture:
    if not (found := re.fullmatch(r"([1-9]\d*)(?:f([1-9]\d*))?(?::([1-9]\d*))?(\+control)?(\+pag)?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a picture, such as 1024, 480f33, 1024:4+control or 1024+pag")
    return Picture(int(found[1]), int(found[2] or 1), int(found[3] or 1), bool(found[4]), bool(found[5]))


def _readings(bench: Workbench, model: Prompt, pictures: Sequence[Picture]) -> Iterator[Reading]:
    meter = VramMeter()
    with bench.server() as server:
        for picture in pictures:
            peaks = []
            for seed in (0, 1):
                with polling(lambda: meter.read(server.process.pid)) as readings:
                    outcome = server.run({**model, **_sampling(picture, seed)})
                peaks.append(max(readings))
                if model["model"]["class_type"] == "AnvilAccelerate":
                    _require_engine(picture, outcome.texts["model"][-1])
            timed = [server.run({**model, **_sampling(picture, seed, _TIMED_STEPS, 1.0)}) for seed in (2, 3, 4)]
            seconds = statistics.median(each.seconds["sampler"] for each in timed)
            yield Reading(peaks[0], peaks[1], seconds, server.latent(outcome))


def _require_engine(picture: Picture, said: str) -> None:
    if not re.match(r"\d+% " if picture.has_pag else "100% ", said):
        raise SystemExit(f"The engines missed blocks of {picture}, so its figures would be partly PyTorch's: {said}")


def _sampling(picture: Picture, seed: int, steps: int = _STEPS, control_ends: float = 0.6) -> Prompt:
    """The ControlNet ends early by default, so that there are steps without control too."""
    graph = prompts.with_frames(prompts.sampling("model", picture.pixels, picture.pixels, seed, steps), picture.frames)
    graph["latent"]["inputs"]["batch_size"] = picture.batch
    if picture.has_pag:
        graph["pag"] = node("PerturbedAttentionGuidance", model=("model", 0), scale=3.0)
        graph["sampler"]["inputs"]["model"] = ("pag", 0)
    if picture.has_control:
        graph["controlnet"] = node("ControlNetLoader", control_net_name=_CONTROLNET)
        graph["hint"] = node("EmptyImage", width=picture.pixels, height=picture.pixels, batch_size=1, color=0x808080)
        links = {name: (name, 0) for name in ("positive", "negative")}
        span = {"strength": 0.5, "start_percent": 0.0, "end_percent": control_ends}
        graph["controlled"] = node(
            "ControlNetApplyAdvanced", control_net=("controlnet", 0), image=("hint", 0), **links, **span
        )
        graph["sampler"]["inputs"].update(positive=("controlled", 0), negative=("controlled", 1))
    return graph
