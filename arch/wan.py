"""Wan 2.1 and 2.2. RoPE tables and the small text and image projections stay outside the engine."""

import functools
from typing import Any

import torch
from comfy.ldm.wan.model import WanModel

from ..runtime.engine import Inputs
from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, for_rows, standing_in, unchanged
from .patches import from_patches, in_patches
from .rope import once_per_size

_CLIP_TOKENS, _CLIP_WIDTH = 257, 1280


class Wan(Architecture):
    name = "wan"
    network_class = WanModel
    # ComfyUI has folded denoise_mask into the timestep by now.
    arguments = frozenset({"x", "timestep", "context", "clip_fea", "denoise_mask"})
    options = frozenset({"rope_options"})
    is_video = True
    frames_per_latent = 4
    usual_tokens = 512

    @property
    def reference_tokens(self) -> tuple[int, int, int]:
        # Twice as many with a first and a last frame.
        return (1, _CLIP_TOKENS, 2 * _CLIP_TOKENS) if self._attends_to_image else (0, 0, 0)

    def size(self, call: Call) -> Size:
        tokens = call["clip_fea" if "clip_fea" in call else "context"].shape[1] if self._attends_to_image else 0
        return super().size(call)._replace(reference_tokens=tokens)

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        call = self.basic_example(size, draw, network.in_dim, network.text_dim, 1000)
        if self._attends_to_image:
            call["clip_fea"] = draw.normal(size.rows, size.reference_tokens, _CLIP_WIDTH)
        if self._times_each_frame:
            call["timestep"] = draw.timesteps(size.rows * call["x"].shape[2], 1000).view(size.rows, -1)
        return call

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        view = standing_in(
            network,
            rope_encode=once_per_size(call, network.rope_encode, network.rope_embedder.axes_dim),
            forward_orig=functools.partial(self._call_core, network, core),
        )
        return WanModel._forward(view, **call)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        view = standing_in(network, text_embedding=unchanged, img_emb=unchanged)
        x = from_patches(inputs["x"])
        return view.forward_orig(x, inputs["timestep"], inputs["text"], inputs.get("image"), inputs["rope"], options)

    def _call_core(
        self,
        network: Network,
        core: Core,
        x: torch.Tensor,
        timestep: torch.Tensor,
        context: torch.Tensor,
        **others: Any,
    ) -> torch.Tensor:
        rows, clip = len(x), others["clip_fea"]
        timestep = for_rows(timestep, rows)
        if self._times_each_frame:
            timestep = timestep.reshape(rows, -1).expand(rows, x.shape[2])
        text = for_rows(network.text_embedding(context), rows)
        inputs: Inputs = {
            "x": in_patches(x, network.patch_size[-1]),
            "timestep": timestep,
            "text": text,
            "rope": others["freqs"],
        }
        if self._attends_to_image:
            # Without CLIP vision, ComfyUI's image attention reads the text.
            inputs["image"] = text if clip is None else for_rows(network.img_emb(clip), rows)
        return core(inputs)

    @property
    def _attends_to_image(self) -> bool:
        return bool(self.config["model_type"] == "i2v")

    @property
    def _times_each_frame(self) -> bool:
        """Wan 2.2's 5B model marks the given frames by their timestep."""
        return bool(self.config["out_dim"] == 48)
