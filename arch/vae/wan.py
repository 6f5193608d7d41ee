"""Wan 2.1's VAE, which Anima and Qwen-Image use too, for one frame. No layer that crosses time runs then."""

import itertools
from collections.abc import Mapping

import torch

from ...runtime.onnx_writer import OnnxValue
from ...runtime.vae.layout import DECODER, ENCODER, INPUT, OUTPUT, VaeLayout
from .base import STILL_ATTENTION_PIECES, VaeFamily
from .graph import SIDES, Graph


def _recognises(weights: Mapping[str, torch.Tensor]) -> bool:
    # Wan 2.2's blocks are nested one level deeper.
    return "decoder.upsamples.0.residual.0.gamma" in weights


def _write(graph: Graph, layout: VaeLayout, engine: str) -> None:
    first = "encoder.conv1" if layout.direction == ENCODER else "conv2"
    x = graph.conv(graph.take(INPUT, (1, graph.weight(f"{first}.weight").shape[1], *SIDES)), first)
    if layout.direction == ENCODER:
        x = _head(graph, _layers(graph, _layers(graph, x, "encoder.downsamples"), "encoder.middle"), "encoder.head")
        # The other half is the variance.
        x = graph.conv(x, "conv1", channels=slice(len(graph.weight("conv1.bias")) // 2))
    else:
        x = _layers(graph, graph.conv(x, "decoder.conv1"), "decoder.middle")
        x = _head(graph, _layers(graph, x, "decoder.upsamples"), "decoder.head")
    graph.give(OUTPUT, x)


def _layers(graph: Graph, x: OnnxValue, sequence: str) -> OnnxValue:
    for layer in map((sequence + ".{}").format, itertools.count()):
        if graph.has(f"{layer}.residual.2"):
            y = graph.conv(graph.silu(_norm(graph, x, f"{layer}.residual.0")), f"{layer}.residual.2")
            y = graph.conv(graph.silu(_norm(graph, y, f"{layer}.residual.3")), f"{layer}.residual.6")
            x = graph.op("Add", graph.conv(x, f"{layer}.shortcut") if graph.has(f"{layer}.shortcut") else x, y)
        elif graph.has(f"{layer}.to_qkv"):
            x = graph.op("Add", x, _attention(graph, _norm(graph, x, f"{layer}.norm"), layer))
        elif graph.has(f"{layer}.resample.1"):
            halve = sequence.startswith(ENCODER)
            x = graph.conv(x if halve else graph.doubled(x), f"{layer}.resample.1", halve)
        else:
            break
    return x


def _attention(graph: Graph, x: OnnxValue, layer: str) -> OnnxValue:
    width = len(graph.weight(f"{layer}.proj.bias"))
    thirds = (slice(index * width, (index + 1) * width) for index in range(3))
    query, key, value = (graph.conv(x, f"{layer}.to_qkv", channels=third) for third in thirds)
    return graph.conv(graph.frame_attention(query, key, value, width, STILL_ATTENTION_PIECES), f"{layer}.proj")


def _head(graph: Graph, x: OnnxValue, head: str) -> OnnxValue:
    return graph.conv(graph.silu(_norm(graph, x, f"{head}.0")), f"{head}.2")


def _norm(graph: Graph, x: OnnxValue, layer: str) -> OnnxValue:
    """Each pixel's channels to a length of √channels, in fp32, as their squares would overflow fp16."""
    gamma = graph.weight(f"{layer}.gamma").float().reshape(1, -1, 1, 1)
    wide = graph.cast(x, torch.float32)
    least = graph.parameter("least_length", torch.full((1, 1, 1, 1), 1e-12), torch.float32)
    length = graph.op("Max", graph.op("ReduceL2", wide, graph.integers(1)), least)
    scale = graph.parameter(f"{layer}/scale", gamma * gamma.numel() ** 0.5, torch.float32)
    return graph.cast(graph.op("Mul", graph.op("Div", wide, length), scale), graph.dtype)


WAN = VaeFamily(
    "wan",
    "Wan 2.1, Anima or Qwen-Image",
    _recognises,
    _write,
    {ENCODER: r"decoder\.|conv2\.|.*\.time_conv\.", DECODER: r"encoder\.|conv1\.|.*\.time_conv\."},
    {ENCODER: 600, DECODER: 1100},
)
