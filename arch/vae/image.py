"""The VAEs of SD1.5 and SDXL (4 latent channels), and of SD3 and Flux (16)."""

from collections.abc import Mapping

import torch

from ...runtime.onnx_writer import OnnxValue
from ...runtime.vae.layout import DECODER, ENCODER, INPUT, OUTPUT, VaeLayout
from .base import STILL_ATTENTION_PIECES, VaeFamily, numbered
from .graph import SIDES, Graph


def _recognises(weights: Mapping[str, torch.Tensor]) -> bool:
    upsampler = weights.get("decoder.up.3.upsample.conv.weight")
    is_plain = "decoder.mid.block_1.mix_factor" not in weights and "bn.running_mean" not in weights
    return (
        is_plain
        and upsampler is not None
        and upsampler.ndim == 4
        and "decoder.up.4.block.0.conv1.weight" not in weights
    )


def _write(graph: Graph, layout: VaeLayout, engine: str) -> None:
    channels = graph.weight(f"{layout.direction}.conv_in.weight").shape[1]
    if layout.direction == DECODER and graph.has("post_quant_conv"):
        channels = graph.weight("post_quant_conv.weight").shape[1]
    x = graph.take(INPUT, (1, channels, *SIDES))
    graph.give(OUTPUT, (_encode if layout.direction == ENCODER else _decode)(graph, x))


def _encode(graph: Graph, x: OnnxValue) -> OnnxValue:
    x = graph.conv(x, "encoder.conv_in")
    for stage in numbered(graph, "encoder.down.{}", "block.0.conv1"):
        x = _blocks(graph, x, stage)
        if graph.has(f"{stage}.downsample.conv"):
            x = graph.conv(x, f"{stage}.downsample.conv", halve=True)
    x = graph.silu(graph.norm(_middle(graph, x, "encoder.mid"), "encoder.norm_out"))
    last = "encoder.conv_out"
    if graph.has("quant_conv"):
        x, last = graph.conv(x, last), "quant_conv"
    # The other half is the variance, and ComfyUI does not sample.
    return graph.conv(x, last, channels=slice(len(graph.weight(f"{last}.bias")) // 2))


def _decode(graph: Graph, x: OnnxValue) -> OnnxValue:
    if graph.has("post_quant_conv"):
        x = graph.conv(x, "post_quant_conv")
    x = _middle(graph, graph.conv(x, "decoder.conv_in"), "decoder.mid")
    for stage in reversed(list(numbered(graph, "decoder.up.{}", "block.0.conv1"))):
        x = _blocks(graph, x, stage)
        if graph.has(f"{stage}.upsample.conv"):
            x = graph.conv(graph.doubled(x), f"{stage}.upsample.conv")
    return graph.conv(graph.silu(graph.norm(x, "decoder.norm_out")), "decoder.conv_out")


def _blocks(graph: Graph, x: OnnxValue, stage: str) -> OnnxValue:
    for block in numbered(graph, stage + ".block.{}", "conv1"):
        x = _residual(graph, x, block)
    return x


def _residual(graph: Graph, x: OnnxValue, block: str) -> OnnxValue:
    y = x
    for index in (1, 2):
        y = graph.conv(graph.silu(graph.norm(y, f"{block}.norm{index}")), f"{block}.conv{index}")
    return graph.op("Add", graph.conv(x, f"{block}.nin_shortcut") if graph.has(f"{block}.nin_shortcut") else x, y)


def _middle(graph: Graph, x: OnnxValue, middle: str) -> OnnxValue:
    x, layer = _residual(graph, x, f"{middle}.block_1"), f"{middle}.attn_1"
    normed = graph.norm(x, f"{layer}.norm")
    query, key, value = (graph.conv(normed, f"{layer}.{part}") for part in "qkv")
    mixed = graph.frame_attention(query, key, value, len(graph.weight(f"{layer}.q.bias")), STILL_ATTENTION_PIECES)
    return _residual(graph, graph.op("Add", x, graph.conv(mixed, f"{layer}.proj_out")), f"{middle}.block_2")


IMAGE = VaeFamily(
    "image",
    "SD1.5, SDXL, SD3 or Flux",
    _recognises,
    _write,
    {ENCODER: r"decoder\.|post_quant_conv\.", DECODER: r"encoder\.|quant_conv\."},
    {ENCODER: 600, DECODER: 1100},
)
