"""Anima. Its text adapter, which ComfyUI runs once per prompt, and its RoPE tables stay outside the engine."""

from typing import Any

import torch
from comfy.ldm.anima.model import Anima as AnimaModel

from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, row_inputs, standing_in
from .patches import cropped, from_patches, in_patches
from .rope import once_per_size


class Anima(Architecture):
    name = "anima"
    network_class = AnimaModel
    arguments = frozenset({"x", "timestep", "context"})
    frames_per_latent = 4
    usual_tokens = 512

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        return self.basic_example(size, draw, network.in_channels, self.config["crossattn_emb_channels"])

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        x = in_patches(call["x"], network.patch_spatial)
        rows, channels, frames, height, _, width, _ = x.shape
        embed = once_per_size(call, network.pos_embedder.generate_embeddings)
        rope = embed((rows, frames, height, width, channels), device=x.device)
        return cropped(core({"x": x, "rope": rope, **row_inputs(call, "timestep", "context")}), call["x"])

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        view = standing_in(network, pos_embedder=lambda tokens, **settings: inputs["rope"])
        return view._forward(
            from_patches(inputs["x"]), inputs["timestep"], inputs["context"], transformer_options=options
        )
