"""Stable Video Diffusion. Its rows are frames, so the engine's batch axis counts clips."""

from collections.abc import Mapping
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, row_inputs


class SVD(Architecture):
    name = "svd"
    network_class = UNetModel
    arguments = frozenset({"x", "timestep", "context", "y", "num_video_frames"})
    is_video = True
    takes_fp8 = False
    usual_tokens = most_tokens = 1  # one image embedding

    @classmethod
    def describes(cls, network: Network, config: Mapping[str, Any]) -> bool:
        return super().describes(network, config) and bool(config.get("use_temporal_attention"))

    def size(self, call: Call) -> Size:
        frames = call.get("num_video_frames") or len(call["x"])
        return super().size(call)._replace(rows=max(len(call["x"]) // frames, 1), frames=frames)

    def rows_per_clip(self, size: Size) -> int:
        return size.frames

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        rows = size.rows * size.frames
        call = self.basic_example(size._replace(rows=rows), draw, network.in_channels, self.config["context_dim"])
        return {**call, "y": draw.normal(rows, self.config["adm_in_channels"]), "num_video_frames": size.frames}

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        clips = (-1, self.size(call).frames)
        return core(
            {name: rows.unflatten(0, clips) for name, rows in row_inputs(call, "x", "timestep", "context", "y").items()}
        )

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        x, timestep, context, y = (inputs[name].flatten(0, 1) for name in ("x", "timestep", "context", "y"))
        return network._forward(x, timestep, context, y, None, options, num_video_frames=int(inputs["x"].shape[1]))
