"""AuraFlow. Its position table stays outside the engine, because it is cropped or stretched depending on the size."""

from typing import Any

import torch
from comfy.ldm.aura.mmdit import MMDiT

from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, row_inputs, standing_in
from .patches import cropped, from_patches, in_patches


class AuraFlow(Architecture):
    name = "auraflow"
    network_class = MMDiT
    arguments = frozenset({"x", "timestep", "context"})
    usual_tokens = 256

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        return self.basic_example(size, draw, network.out_channels, network.cond_seq_linear.in_features)

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        x = call["x"]
        positions = network.apply_pos_embeds(x.new_zeros(1), *x.shape[-2:])
        output = core(
            {"x": in_patches(x, network.patch_size), "positions": positions, **row_inputs(call, "timestep", "context")}
        )
        return cropped(output, x)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        view = standing_in(network, apply_pos_embeds=lambda tokens, height, width: tokens + inputs["positions"])
        return view._forward(from_patches(inputs["x"]), inputs["timestep"], inputs["context"], options)
