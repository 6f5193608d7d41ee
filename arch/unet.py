"""The Stable Diffusion UNets: SD1.x, SD2.x, SDXL and their variants."""

from collections.abc import Mapping
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, UNetModel

from ..runtime.engine import Inputs, Shape
from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, row_inputs
from .control import input_name, residual_input


class UNet(Architecture):
    name = "unet"
    network_class = UNetModel
    # crossattn_controlnet is meant for a ControlNet. The UNet ignores it in PyTorch too.
    arguments = frozenset({"x", "timestep", "context", "y", "crossattn_controlnet"})
    takes_control = True
    takes_fp8 = False
    repeats_prompts = True

    @classmethod
    def describes(cls, network: Network, config: Mapping[str, Any]) -> bool:
        return super().describes(network, config) and not config.get("use_temporal_attention")

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        call = self.basic_example(size, draw, self.config["in_channels"], self.config["context_dim"], 1000)
        if network.num_classes is not None:
            call["y"] = draw.normal(size.rows, self.config["adm_in_channels"])
        if self.control:
            call["control"] = {
                group: [draw.normal(*shape, scale=0.3) for shape in reversed(shapes)]
                for group, shapes in _residual_shapes(network, call["x"]).items()
            }
        return call

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        x = call["x"]
        inputs: Inputs = {**row_inputs(call, "x", "timestep", "context", "y")}
        if self.control:
            for group, shapes in _residual_shapes(network, x).items():
                # The UNet takes residuals from the end of each list, until the list runs out.
                residuals = reversed(call.get("control", {}).get(group, ()))
                for index, shape in enumerate(shapes):
                    name = input_name(group, index)
                    inputs[name] = residual_input(name, next(residuals, None), shape)
        return core(inputs)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        control = {
            group: [inputs[name] for name in reversed(inputs) if name.startswith(f"control_{group}_")]
            for group in ("input", "middle", "output")
        }
        return network._forward(inputs["x"], inputs["timestep"], inputs["context"], inputs.get("y"), control, options)


def _residual_shapes(network: Network, x: torch.Tensor) -> dict[str, list[Shape]]:
    """Per group, in the order in which the UNet meets them."""
    rows, _, height, width = x.shape
    skips: list[Shape] = []
    for block in network.input_blocks:
        if isinstance(block[0], Downsample):
            height, width = -(-height // 2), -(-width // 2)
        skips.append((rows, block[0].out_channels, height, width))
    return {"input": skips, "middle": skips[-1:], "output": skips[::-1]}
