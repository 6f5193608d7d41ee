"""Peak VRAM of ComfyUI and of AnvilAccelerate, each in a server of its own that goes through several pictures."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from . import prompts
from .contest import graphs
from .contest.entries import ACCELERATE, PYTORCH, Settings
from .prompts import node
from .server import Prompt
from .vram import VramMeter
from .workbench import Workbench, model_options, polling, workbench

_STEPS = 4
_CONTROLNET = "random-controlnet.safetensors"


class Picture(NamedTuple):
    pixels: int
    batch: int
    has_control: bool

    def __str__(self) -> str:
        return f"{self.pixels}{f':{self.batch}' * (self.batch > 1)}{'+control' * self.has_control}"


class Reading(NamedTuple):
    first_bytes: int  # with any build, and with what the picture before has left
    second_bytes: int
    latent: torch.Tensor


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py bench-sizes", description=__doc__)
    model_options(parser, "sdxl", narrow=False, sized=False)
    parser.add_argument(
        "pictures",
        nargs="+",
        type=_picture,
        help="sides in pixels, in order; 1024:4+control is a batch of 4 with a random ControlNet",
    )
    options = parser.parse_args(arguments)
    needs_control = any(picture.has_control for picture in options.pictures)
    if needs_control and options.checkpoint:
        parser.error("+control draws a ControlNet for a --random UNet, and cannot for a --checkpoint.")
    with workbench(options) as bench:
        from ..export.verify import relative_error
        from .random_weights import random_controlnet, save

        if needs_control:
            weights = random_controlnet(options.random, full_size=not options.narrow)
            save(weights, bench.base / "models" / "controlnet" / _CONTROLNET)
        expected, actual = (list(_readings(bench, each, options.pictures)) for each in (PYTORCH, ACCELERATE))
    print("Picture, then the peak VRAM of its first and second sampler in ComfyUI and on the engine, and the error")
    for picture, plain, fast in zip(options.pictures, expected, actual, strict=True):
        peaks = "".join(f"{peak / 1e9:7.2f} GB" for each in (plain, fast) for peak in each[:2])
        print(f"{picture!s:<15}{peaks}  {relative_error(fast.latent, plain.latent):.2g}")
    return 0


def _picture(text: str) -> Picture:
    if not (found := re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?(\+control)?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a picture, such as 1024, 1024:4 or 1024+control")
    return Picture(int(found[1]), int(found[2] or 1), bool(found[3]))


def _readings(bench: Workbench, contender: str, pictures: Sequence[Picture]) -> Iterator[Reading]:
    meter, model = VramMeter(), graphs.model(contender, bench.checkpoint.name, "", Settings())
    with bench.server() as server:
        for picture in pictures:
            peaks = []
            for seed in (0, 1):
                with polling(lambda: meter.read(server.process.pid)) as readings:
                    outcome = server.run({**model, **_sampling(picture, seed)})
                peaks.append(max(readings))
            yield Reading(peaks[0], peaks[1], server.latent(outcome))


def _sampling(picture: Picture, seed: int) -> Prompt:
    graph = prompts.sampling("model", picture.pixels, picture.pixels, seed, _STEPS)
    graph["latent"]["inputs"]["batch_size"] = picture.batch
    if picture.has_control:
        graph["controlnet"] = node("ControlNetLoader", control_net_name=_CONTROLNET)
        graph["hint"] = node("EmptyImage", width=picture.pixels, height=picture.pixels, batch_size=1, color=0x808080)
        links = {name: (name, 0) for name in ("positive", "negative")}
        # It ends early, so that there are steps without control too.
        span = {"strength": 0.5, "start_percent": 0.0, "end_percent": 0.6}
        graph["controlled"] = node(
            "ControlNetApplyAdvanced", control_net=("controlnet", 0), image=("hint", 0), **links, **span
        )
        graph["sampler"]["inputs"].update(positive=("controlled", 0), negative=("controlled", 1))
    return graph
