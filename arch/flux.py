"""Flux.1. Padding, patches, reference images and RoPE tables stay in ComfyUI's own code, outside the engine."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.flux.model import Flux as FluxModel

from ..runtime.engine import Inputs
from ..runtime.errors import UnsupportedError
from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, for_rows, standing_in
from .control import input_name, residual_input
from .patches import patch_count
from .rope import once_per_size


class Flux(Architecture):
    name = "flux"
    network_class = FluxModel
    arguments = frozenset({"x", "timestep", "context", "y", "guidance", "ref_latents", "ref_latents_method"})
    options = frozenset({"rope_options"})
    takes_control = True
    usual_tokens = 256
    reference_tokens = (0, 0, 3 * 4096)  # three images of a megapixel

    def size(self, call: Call) -> Size:
        tokens = sum(self._patches(*reference.shape[-2:]) for reference in call.get("ref_latents", ()))
        return super().size(call)._replace(reference_tokens=tokens)

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        rows, params, patch = size.rows, network.params, network.patch_size
        call = self.basic_example(size, draw, params.in_channels, params.context_in_dim)
        if params.vec_in_dim is not None:
            call["y"] = draw.normal(rows, params.vec_in_dim)
        if params.guidance_embed:
            # A power of two, so that 1000 times it is the same number in every precision.
            call["guidance"] = torch.full((rows,), 4.0, device=draw.device, dtype=draw.dtype)
        if size.reference_tokens:
            call["ref_latents"] = [draw.normal(rows, params.in_channels, patch, patch * size.reference_tokens)]
        if self.control:
            shape = (rows, self._patches(*self.latent_size(size)), params.hidden_size)
            call["control"] = {
                group: [draw.normal(*shape, scale=0.1) for _ in range(depth)]
                for group, depth in _depths(network).items()
            }
        return call

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        def embed(*ids: torch.Tensor) -> Any:
            return network.pe_embedder(torch.cat([each[:1] for each in ids], dim=1))

        rope = once_per_size(call, embed, network.params, network.pe_embedder.axes_dim)
        view = standing_in(network, forward_orig=functools.partial(self._call_core, network, core, rope))
        call = dict(call)
        if "ref_latents" in call:
            call["ref_latents"] = [for_rows(reference, len(call["x"])) for reference in call["ref_latents"]]
        return FluxModel._forward(view, **call)

    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
        view = standing_in(network, pe_embedder=lambda ids: inputs["rope"])
        if "guidance" in inputs:
            view = standing_in(view, guidance_in=lambda embedding: network.guidance_in(embedding) * inputs["guided"])
        if self.control:
            # Flux adds its own residuals to a slice in place, which would export as a slow scatter.
            blocks = {}
            for group, kind in (("input", "double_block"), ("output", "single_block")):
                for index in range(_depths(network)[group]):
                    text_tokens = inputs["text"].shape[1] if group == "output" else None
                    blocks[kind, index] = functools.partial(_add_after, inputs[input_name(group, index)], text_tokens)
            options = {**options, "patches_replace": {"dit": blocks}}
        image, text, unused_ids = inputs["image"], inputs["text"], inputs["timestep"][:, None]
        return view.forward_orig(
            image, unused_ids, text, unused_ids, inputs["timestep"], inputs.get("y"), inputs.get("guidance"),
            transformer_options=options,
        )  # fmt: skip

    def _call_core(
        self,
        network: Network,
        core: Core,
        rope: Callable[..., torch.Tensor],
        image: torch.Tensor,
        image_ids: torch.Tensor,
        text: torch.Tensor,
        text_ids: torch.Tensor,
        timestep: torch.Tensor,
        y: torch.Tensor | None,
        guidance: torch.Tensor | None,
        control: dict[str, list[torch.Tensor | None]] | None,
        timestep_zero_index: Any = None,
        **checked_by_name: Any,
    ) -> torch.Tensor:
        if timestep_zero_index is not None:
            raise UnsupportedError(
                "The engine does not contain the reference method 'index_timestep_zero'. Choose another method."
            )
        rows, params = len(image), network.params
        inputs: Inputs = {
            "image": image,
            "text": for_rows(text, rows),
            "timestep": for_rows(timestep, rows),
            "rope": rope(text_ids, image_ids),
        }
        if params.vec_in_dim is not None:
            y = image.new_zeros(1, params.vec_in_dim) if y is None else y[:, : params.vec_in_dim]
            inputs["y"] = for_rows(y, rows)
        if params.guidance_embed:
            inputs["guided"] = image.new_full((rows, 1), guidance is not None)
            # PyTorch rounds 1000 * guidance to 16 bits, and that shows. A fused kernel would skip the rounding.
            rounded = image.new_zeros(1) if guidance is None else guidance * 1000
            inputs["guidance"] = for_rows(rounded.float() / 1000, rows)
        for group, depth in _depths(network).items() if self.control else ():
            residuals = iter((control or {}).get(group, ()))
            for index in range(depth):
                name, residual = input_name(group, index), next(residuals, None)
                if residual is not None and residual.shape[1] < image.shape[1]:
                    residual = torch.nn.functional.pad(residual, (0, 0, 0, image.shape[1] - residual.shape[1]))
                inputs[name] = residual_input(name, residual, (rows, image.shape[1], params.hidden_size))
        return core(inputs)

    def _patches(self, height: int, width: int) -> int:
        return patch_count(height, width, self.config["patch_size"])


def _depths(network: Network) -> dict[str, int]:
    return {"input": network.params.depth, "output": network.params.depth_single_blocks}


def _add_after(residual: torch.Tensor, text_tokens: int | None, args: Any, extra: Any) -> Any:
    result = extra["original_block"](args)
    tokens = result["img"]
    if text_tokens is None:
        return {**result, "img": tokens + residual}
    return {"img": torch.cat((tokens[:, :text_tokens], tokens[:, text_tokens:] + residual), dim=1)}
