"""Qwen-Image and its Edit models. Padding, patches, reference images and RoPE tables stay in ComfyUI's own code."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel

from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, for_rows, standing_in, unchanged
from .patches import patch_count
from .rope import once_per_size


class QwenImage(Architecture):
    name = "qwen_image"
    network_class = QwenImageTransformer2DModel
    arguments = frozenset({"x", "timestep", "context", "ref_latents", "ref_latents_method"})
    frames_per_latent = 4
    is_video = True  # the Layered model's frames are its layers
    usual_tokens = 128
    image_tokens = 2048  # Edit's text encoder turns a megapixel into 1369
    reference_tokens = (0, 0, 4 * 4096)  # each of up to three images is scaled to about a megapixel

    def size(self, call: Call) -> Size:
        tokens = sum(ref.shape[2] * patch_count(ref.shape[3], ref.shape[4], 2) for ref in call.get("ref_latents", ()))
        return super().size(call)._replace(reference_tokens=tokens)

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        channels = network.in_channels // 4
        call = self.basic_example(size, draw, channels, network.txt_in.in_features)
        if size.reference_tokens:
            call["ref_latents"] = [draw.normal(size.rows, channels, 1, 2, 2 * size.reference_tokens)]
        return call

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        rows = len(call["x"])

        def all_blocks(hidden_states: torch.Tensor, encoder_hidden_states: torch.Tensor, **others: Any) -> Any:
            tokens, first_at_zero = hidden_states.shape[1], others["timestep_zero_index"]
            at_zero = torch.arange(tokens, device=hidden_states.device) >= (first_at_zero or tokens)
            return None, core(
                {
                    "image": hidden_states,
                    "text": for_rows(encoder_hidden_states, rows),
                    "timestep": for_rows(call["timestep"], rows),
                    "rope": others["image_rotary_emb"][:1],
                    "at_timestep_zero": at_zero.to(hidden_states.dtype)[None, :, None],
                }
            )

        skipped = dict.fromkeys(("img_in", "txt_norm", "txt_in", "time_text_embed", "norm_out", "proj_out"), unchanged)
        arguments = {name: value for name, value in call.items() if name not in ("x", "timestep", "ref_latents")}
        if "ref_latents" in call:
            arguments["ref_latents"] = [for_rows(reference, rows) for reference in call["ref_latents"]]
        rope = once_per_size(call, network.pe_embedder, network.pe_embedder.axes_dim)
        view = standing_in(network, transformer_blocks=[all_blocks], pe_embedder=rope, **skipped)
        return QwenImageTransformer2DModel._forward(view, call["x"], call["timestep"], **arguments)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        image, text = network.img_in(inputs["image"]), network.txt_in(network.txt_norm(inputs["text"]))
        now, zero = (network.time_text_embed(time, image) for time in (inputs["timestep"], inputs["timestep"][:1] * 0))
        at_zero = inputs["at_timestep_zero"] > 0.5
        for block in network.transformer_blocks:
            text, image = _run_block(block, image, text, now, zero, at_zero, inputs["rope"], options)
        return network.proj_out(network.norm_out(image, now))


def _run_block(block: Network, *arguments: Any) -> Any:
    """Edit 2511 modulates its reference tokens for timestep 0. Choosing by token keeps that to one graph."""
    image, text, now, zero, at_zero, rope, options = arguments
    modulate = functools.partial(_modulate, at_zero, iter(block.img_mod(zero).chunk(2, dim=-1)))
    return standing_in(block, _modulate=modulate)(image, text, None, now, rope, None, options)


def _modulate(
    at_zero: torch.Tensor, for_zero: Iterator[torch.Tensor], x: torch.Tensor, modulation: torch.Tensor, *index: None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A block passes `index` for the image, once for attention and once for the MLP, and never for the text."""
    parts = modulation[:, None].chunk(3, dim=-1)
    if index:
        pairs = zip(next(for_zero)[:, None].chunk(3, dim=-1), parts, strict=True)
        parts = tuple(torch.where(at_zero, zero, now) for zero, now in pairs)
    shift, scale, gate = parts
    return x * (1 + scale) + shift, gate
