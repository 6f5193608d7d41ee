"""SeedVR2's video VAE. Only its convolutions cross time, so with their last input frames a clip can go on exactly."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...runtime.onnx_writer import OnnxValue
from ...runtime.vae.layout import (
    CELL,
    DECODER,
    ENCODER,
    FRAMES_PER_LATENT,
    INPUT,
    ONE_PASS,
    ONE_PASS_TENSORS,
    OUTPUT,
    PAST,
    PRESENT,
    STEP,
    VaeLayout,
    frames_for,
    latents_for,
)
from .base import VaeFamily, numbered
from .graph import SIDES, Graph, Side

# A one-pass plan streams inside itself, in pieces of this many pixels times latents, to stay below 2^31 elements.
_PIECE = 2**20
_ATTENTION_PIECES = 2  # so that the scores of the largest untiled frame stay below 2^31 elements


@dataclass(frozen=True)
class _Frames:
    parts: Sequence[OnnxValue]  # values that hold equally many of them
    count: int
    level: int = 0  # how often the sides have been doubled, or if negative halved

    def each(self, change: Callable[..., OnnxValue], *arguments: Any) -> "_Frames":
        return replace(self, parts=[change(part, *arguments) for part in self.parts])


class _Network(ABC):
    """One direction. Each call of `run` continues the clip of the one before."""

    def __init__(self, graph: Graph, direction: str, resumes: bool = False) -> None:
        self._graph, self._direction = graph, direction
        self._at_start = not resumes
        self.caches: dict[str, OnnxValue] = {}

    def run(self, x: _Frames) -> _Frames:
        side = self._direction
        x = self._conv(x, f"{side}.conv_in")
        if side == DECODER:
            x = self._middle(x)
        stages = "encoder.down_blocks.{}" if side == ENCODER else "decoder.up_blocks.{}"
        for stage in numbered(self._graph, stages, "resnets.0.conv1"):
            for block in numbered(self._graph, stage + ".resnets.{}", "conv1"):
                x = self._residual(x, block)
            if self._graph.has(f"{stage}.downsamplers.0.conv"):
                x = self._conv(x, f"{stage}.downsamplers.0.conv", halve=True)
            if self._graph.has(f"{stage}.upsamplers.0.conv"):
                x = self._conv(self._upsample(x, f"{stage}.upsamplers.0.upscale_conv"), f"{stage}.upsamplers.0.conv")
        if side == ENCODER:
            x = self._middle(x)
        x = self._conv(self._activated(x, f"{side}.conv_norm_out"), f"{side}.conv_out")
        self._at_start = False
        return x

    @abstractmethod
    def _across_time(self, x: _Frames, layer: str, kernel: torch.Tensor, bias: torch.Tensor, halve: bool) -> _Frames:
        """A causal convolution, which also notes the frames that the next call needs."""

    @abstractmethod
    def _doubled_in_time(self, x: _Frames, channels: int) -> _Frames:
        """Each of these frames holds two, along its channels. A clip's first frame is not doubled."""

    def _conv(self, x: _Frames, layer: str, halve: bool = False) -> _Frames:
        kernel, bias = self._graph.weight(f"{layer}.weight"), self._graph.weight(f"{layer}.bias")
        if kernel.shape[2] == 1:
            return replace(x.each(self._graph.conv, layer, halve), level=x.level - halve)
        return replace(self._across_time(x, layer, kernel, bias, halve), level=x.level - halve)

    def _activated(self, x: _Frames, norm: str) -> _Frames:
        return x.each(self._graph.norm, norm).each(self._graph.silu)

    def _added(self, x: _Frames, y: _Frames) -> _Frames:
        return replace(x, parts=[self._graph.op("Add", *pair) for pair in zip(x.parts, y.parts, strict=True)])

    def _residual(self, x: _Frames, block: str) -> _Frames:
        y = x
        for index in (1, 2):
            y = self._conv(self._activated(y, f"{block}.norm{index}"), f"{block}.conv{index}")
        if self._graph.has(f"{block}.conv_shortcut"):
            x = self._conv(x, f"{block}.conv_shortcut")
        return self._added(x, y)

    def _middle(self, x: _Frames) -> _Frames:
        middle = f"{self._direction}.mid_block"
        x = self._residual(x, f"{middle}.resnets.0")
        return self._residual(self._added(x, x.each(self._attention, f"{middle}.attentions.0")), f"{middle}.resnets.1")

    def _attention(self, x: OnnxValue, layer: str) -> OnnxValue:
        graph = self._graph
        normed = graph.norm(x, f"{layer}.group_norm")
        query, key, value = (graph.conv(normed, f"{layer}.to_{part}") for part in "qkv")
        mixed = graph.frame_attention(query, key, value, len(graph.weight(f"{layer}.to_q.bias")), _ATTENTION_PIECES)
        return graph.conv(mixed, f"{layer}.to_out.0")

    def _upsample(self, x: _Frames, layer: str) -> _Frames:
        graph = self._graph
        widened, channels = graph.weight(f"{layer}.weight").shape[:2]
        # The channels' order is height, width, time, channel.
        x = x.each(lambda part: graph.op("DepthToSpace", graph.conv(part, layer), blocksize=2, mode="DCR"))
        return replace(x if widened == 4 * channels else self._doubled_in_time(x, channels), level=x.level + 1)


class _FrameByFrame(_Network):
    """Each frame is a value of its own, so no history is copied in front of a convolution's input."""

    def _across_time(self, x: _Frames, layer: str, kernel: torch.Tensor, bias: torch.Tensor, halve: bool) -> _Frames:
        graph, taps, stride = self._graph, kernel.shape[2], 1 + halve
        names = [f"{layer}/{index}" for index in range(taps - stride)]
        if self._at_start:  # one frame, which every tap sees
            self.caches |= dict.fromkeys(names, x.parts[0])
            return x.each(graph.convolve, f"{layer}/sum", kernel.float().sum(2), bias, halve)
        shape = (1, kernel.shape[1], Side("height", x.level), Side("width", x.level))
        frames = [*(graph.take(PAST + name, shape) for name in names), *x.parts]
        self.caches.update(zip(names, frames[-len(names) :], strict=True))
        if graph.stacks_frames and self._direction == ENCODER and len(frames) == taps:
            # As a sum, at some fixed sizes, TensorRT-RTX is wrong from the attention on.
            stacked = graph.op("Concat", *frames, axis=1)
            return _Frames([graph.convolve(stacked, layer, kernel.transpose(1, 2).flatten(1, 2), bias, halve)], 1)
        results = []
        for start in range(0, len(frames) - taps + 1, stride):
            first, *others = (
                graph.convolve(frames[start + tap], f"{layer}/{tap}", kernel[:, :, tap], None if tap else bias, halve)
                for tap in range(taps)
            )
            results.append(functools.reduce(lambda total, term: graph.op("Add", term, total), others, first))
        return _Frames(results, len(results))

    def _doubled_in_time(self, x: _Frames, channels: int) -> _Frames:
        starts = (0,) if self._at_start else (0, channels)
        frames = [self._graph.slice(part, start, start + channels, axis=1) for part in x.parts for start in starts]
        return _Frames(frames, len(frames))


class _AllFramesAtOnce(_Network):
    """One value holds all frames, which keeps the graph of a long clip small."""

    def _across_time(self, x: _Frames, layer: str, kernel: torch.Tensor, bias: torch.Tensor, halve: bool) -> _Frames:
        graph, taps, stride, (frames,) = self._graph, kernel.shape[2], 1 + halve, x.parts
        kept = taps - stride
        if self._at_start and x.count == 1:  # every tap sees the same frame
            self.caches[layer] = graph.op("Concat", *[frames] * kept, axis=0)
            return x.each(graph.convolve, f"{layer}/sum", kernel.float().sum(2), bias, halve)
        if self._at_start:
            before, length = [graph.slice(frames, 0, 1)] * (taps - 1), x.count + taps - 1
        else:
            before, length = [self.caches[layer]], x.count + kept
        padded = graph.op("Concat", *before, frames, axis=0)
        self.caches[layer] = graph.slice(padded, length - kept, length)
        clip = graph.op("Unsqueeze", graph.op("Transpose", padded, perm=[1, 0, 2, 3]), graph.integers(0))
        clip = graph.op("Squeeze", graph.convolve(clip, layer, kernel, bias, halve), graph.integers(0))
        return _Frames([graph.op("Transpose", clip, perm=[1, 0, 2, 3])], (length - taps) // stride + 1)

    def _doubled_in_time(self, x: _Frames, channels: int) -> _Frames:
        graph, count = self._graph, 2 * x.count
        spread = graph.op("Reshape", *x.parts, graph.integers(count, channels, 0, 0))
        if not self._at_start:
            return _Frames([spread], count)
        rest = [graph.slice(spread, 2)] if count > 2 else []
        return _Frames([graph.op("Concat", graph.slice(spread, 0, 1), *rest, axis=0)], count - 1)


def _write(graph: Graph, layout: VaeLayout, engine: str) -> None:
    channels = graph.weight(f"{layout.direction}.conv_in.weight").shape[1]
    if layout.mode == ONE_PASS:
        _write_one_pass(graph, layout, channels)
        return
    count = FRAMES_PER_LATENT if engine == STEP and layout.direction == ENCODER else 1
    network = _FrameByFrame(graph, layout.direction, resumes=engine == STEP)
    frames = graph.take(INPUT, (count, channels, *SIDES))
    results = network.run(_Frames([graph.slice(frames, index, index + 1) for index in range(count)], count))
    output = graph.op("Concat", *results.parts, axis=0)
    if layout.direction == ENCODER:  # the other half is the variance
        output = graph.slice(output, 0, len(graph.weight("encoder.conv_out.bias")) // 2, axis=1)
    graph.give(OUTPUT, output)
    for name, frame in network.caches.items():
        graph.give(PRESENT + name, frame)


def _write_one_pass(graph: Graph, layout: VaeLayout, channels: int) -> None:
    latents = latents_for(layout.frames)
    step = max(_PIECE // layout.tile**2, 1)
    ends = [*range(step, latents, step), latents]
    if layout.direction == ENCODER:
        ends = [frames_for(end) for end in ends]
    side = layout.tile if layout.direction == ENCODER else layout.tile // CELL
    input_name, output_name = ONE_PASS_TENSORS[layout.direction]
    clip = graph.cast(graph.take(input_name, (1, channels, ends[-1], side, side), torch.float16), graph.dtype)
    clip = graph.op("Transpose", graph.op("Squeeze", clip, graph.integers(0)), perm=[1, 0, 2, 3])
    network = _AllFramesAtOnce(graph, layout.direction)
    pieces = [
        network.run(_Frames([graph.slice(clip, start, end)], end - start)).parts[0]
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    output = graph.op("Transpose", graph.op("Concat", *pieces, axis=0), perm=[1, 0, 2, 3])
    graph.give(output_name, graph.op("Unsqueeze", output, graph.integers(0)), torch.float16, rank=5)


def _recognises(weights: Mapping[str, torch.Tensor]) -> bool:
    return "decoder.up_blocks.2.upsamplers.0.upscale_conv.weight" in weights


SEEDVR2 = VaeFamily(
    "seedvr2",
    "SeedVR2",
    _recognises,
    _write,
    {ENCODER: r"decoder\.", DECODER: r"encoder\."},
    {ENCODER: 9000, DECODER: 17500},
    takes_clips=True,
    latent_scale=0.9152,
)
