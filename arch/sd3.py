"""SD3 and SD3.5."""

from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.mmdit import OpenAISignatureMMDITWrapper

from ..runtime.engine import Inputs
from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, row_inputs
from .control import input_name, residual_input
from .patches import cropped, from_patches, in_patches, patch_count


class SD3(Architecture):
    name = "sd3"
    network_class = OpenAISignatureMMDITWrapper
    arguments = frozenset({"x", "timestep", "context", "y"})
    takes_control = True
    usual_tokens = 154

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        call = self.basic_example(size, draw, network.in_channels, network.context_embedder.in_features, 1000)
        call["y"] = draw.normal(size.rows, self.config["adm_in_channels"])
        if self.control:
            shape = _tokens_shape(network, call["x"])
            call["control"] = {"output": [draw.normal(*shape, scale=0.1) for _ in network.joint_blocks]}
        return call

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        x = call["x"]
        inputs: Inputs = {"x": in_patches(x, network.patch_size), **row_inputs(call, "timestep", "context", "y")}
        residuals = iter(call.get("control", {}).get("output", ()))
        for index in range(len(network.joint_blocks) if self.control else 0):
            name = input_name("output", index)
            inputs[name] = residual_input(name, next(residuals, None), _tokens_shape(network, x))
        return cropped(core(inputs), x)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        control = {"output": [value for name, value in inputs.items() if name.startswith("control_")]}
        return network(from_patches(inputs["x"]), inputs["timestep"], inputs["context"], inputs["y"], control, options)


def _tokens_shape(network: Network, x: torch.Tensor) -> tuple[int, int, int]:
    return len(x), patch_count(x.shape[-2], x.shape[-1], network.patch_size), network.hidden_size
