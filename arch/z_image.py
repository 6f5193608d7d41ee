"""Z-Image. Its embeddings, padding tokens and RoPE tables stay in ComfyUI's own code, outside the engine."""

from typing import Any

import torch
from comfy.ldm.lumina.model import NextDiT

from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, for_rows, standing_in, unchanged
from .rope import once_per_size


class ZImage(Architecture):
    name = "z_image"
    network_class = NextDiT
    # The network takes num_tokens and attention_mask, but reads neither.
    arguments = frozenset({"x", "timestep", "context", "num_tokens", "attention_mask", "clip_text_pooled"})
    options = frozenset({"rope_options"})
    usual_tokens = 128

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        return {
            **self.basic_example(size, draw, network.in_channels, self.config["cap_feat_dim"]),
            "num_tokens": size.tokens,
        }

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        parts = {}

        def noting(name: str) -> Any:
            def note(
                tokens: torch.Tensor, mask: None, rope: torch.Tensor, *others: Any, **options: Any
            ) -> torch.Tensor:
                parts.update({name: tokens, f"{name}_rope": rope})
                return tokens

            return [note]

        def all_layers(tokens: torch.Tensor, mask: None, rope: torch.Tensor, time: torch.Tensor, **options: Any) -> Any:
            return core({**parts, "time": for_rows(time, len(tokens))})

        view = standing_in(
            network,
            rope_embedder=once_per_size(call, network.rope_embedder, network.rope_embedder.axes_dim),
            context_refiner=noting("text"),
            noise_refiner=noting("image"),
            layers=[all_layers],
            final_layer=unchanged,
        )
        arguments = {name: value for name, value in call.items() if name not in ("x", "timestep")}
        return NextDiT._forward(view, call["x"], call["timestep"], **arguments)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        text, image, time = inputs["text"], inputs["image"], inputs["time"]
        for layer in network.context_refiner:
            text = layer(text, None, inputs["text_rope"], transformer_options=options)
        for layer in network.noise_refiner:
            image = layer(image, None, inputs["image_rope"], time, transformer_options=options)
        tokens, rope = torch.cat((text, image), dim=1), torch.cat((inputs["text_rope"], inputs["image_rope"]), dim=1)
        for layer in network.layers:
            tokens = layer(tokens, None, rope, time, transformer_options=options)
        return network.final_layer(tokens, time)
