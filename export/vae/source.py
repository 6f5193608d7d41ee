"""A VAE as its engines see it: a family, weights by their checkpoint names, and results to match."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import comfy.model_management as memory
import comfy.sd
import torch

from ...arch.vae import FAMILIES, family_of, weights_for
from ...runtime.bundle.model import weight_digest
from ...runtime.cache import key_of
from ...runtime.errors import UnsupportedError
from ...runtime.vae.layout import ENCODER
from ..resources import within_memory
from ..weights.sources import plain_data

# The other VAEs' engines are built and checked at one size, whatever the tile.
SMALLER_ENGINE = "for SeedVR2, choose a smaller `tile` or export fewer `frames`"


class VaeSource:
    def __init__(self, vae: Any) -> None:
        vae.throw_exception_if_invalid()
        family = family_of(vae.get_sd())
        if family is None:
            raise UnsupportedError(
                "There is no engine for this VAE, which has "
                f"{vae.latent_channels} latent channels and enlarges {vae.spacial_compression_decode()} times. "
                f"Engines exist for: {'; '.join(each.title for each in FAMILIES)}. "
                "To run it on engines, put AnvilAccelerateVAE in this node's place."
            )
        self.vae, self.family = vae, family
        self._digests: dict[tuple[str, torch.dtype], str] = {}

    def weights(self) -> dict[str, torch.Tensor]:
        """As PyTorch computes with them, and without what another branch has patched into the shared module."""
        keyed = self.vae.patcher.get_key_patches()
        return {name: plain_data(patches[0][0]).to("cpu", self.vae.vae_dtype) for name, patches in keyed.items()}

    def digest(self, direction: str, dtype: torch.dtype) -> str:
        if (direction, dtype) not in self._digests:
            weights = weights_for(self.family, direction, self.weights())
            with ThreadPoolExecutor() as pool:
                digests = pool.map(lambda weight: weight_digest(weight.to(dtype)), weights.values())
                self._digests[direction, dtype] = key_of(dict(zip(weights, digests, strict=True)))
        return self._digests[direction, dtype]

    def in_fp32(self, direction: str, frames: torch.Tensor) -> torch.Tensor:
        """As `in_pytorch`, on a copy of the VAE."""
        weights = {name: weight.float() for name, weight in self.weights().items()}
        exact = comfy.sd.VAE(sd=weights, device=self.vae.device, dtype=torch.float32)
        try:
            return in_pytorch(exact, direction, frames)
        finally:
            # Left to the garbage collector, it could leave ComfyUI's list of models while ComfyUI walks that.
            others = [each for each in memory.current_loaded_models.copy() if each.model is not exact.patcher]
            memory.free_memory(1e30, exact.device, keep_loaded=others)


class _Untiled:
    """When VRAM runs out, or would by its estimate, ComfyUI works in tiles, and that result is no reference."""

    comfy_decode_estimate_is_reliable = False

    def __init__(self, network: torch.nn.Module) -> None:
        self._network = network

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._network, name)
        guard = within_memory("running PyTorch to check the engine", SMALLER_ENGINE)
        return guard(found) if name in ("encode", "decode") else found


def in_pytorch(vae: Any, direction: str, frames: torch.Tensor) -> torch.Tensor:
    """Frames x channels x height x width in and out, as an engine has them, through the VAE's public methods."""
    unscaled = copy.copy(vae)
    unscaled.process_input = unscaled.process_output = lambda pixels: pixels
    unscaled.first_stage_model = _Untiled(vae.first_stage_model)
    is_video = vae.latent_dim == 3
    with torch.no_grad():
        if direction == ENCODER:
            latents = unscaled.encode(frames.movedim(1, -1))
            output = latents[0].movedim(0, 1) if is_video else latents
        else:
            pixels = unscaled.decode(frames.movedim(0, 1)[None] if is_video else frames)
            output = (pixels[0] if is_video else pixels).movedim(-1, 1)
    result: torch.Tensor = output.float().cpu()
    return result
