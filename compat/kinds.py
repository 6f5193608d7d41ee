"""The earlier packs' model types. Their plans say nothing of the model, so the loader's model_type has to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_base
import comfy.supported_models
import torch

from ..runtime.errors import AnvilError


@dataclass(frozen=True)
class Kind:
    configs: Mapping[int, str]  # ComfyUI's config class, by the channels of the network's input
    channels: int = 4  # of its output
    pooled: bool = False  # whether it takes the vector y
    patch: int = 1  # latents are padded to a multiple of this
    rank: int = 4
    is_flux: bool = False
    is_clip: bool = False  # whether rows are the frames of clips
    v_prediction: bool = False

    @property
    def is_anima(self) -> bool:
        return self.rank == 5

    @property
    def is_image_unet(self) -> bool:
        return self.patch == 1 and not self.is_clip

    def describes(self, model: Any) -> bool:
        return isinstance(model.model_config, tuple(map(_config_class, self.configs.values())))

    def model_without_network(self, in_channels: int, dtype: torch.dtype) -> Any:
        config_class = _config_class(self.configs[in_channels])
        channels = {"in_channels": in_channels, "out_channels": self.channels}
        config = config_class({**config_class.unet_config, **channels, "dtype": dtype})
        if self.v_prediction and in_channels == self.channels:  # SD2's inpainting model is not
            config.model_type = lambda *checkpoint, **prefix: comfy.model_base.ModelType.V_PREDICTION
        return without_network(config, {}, "")


def without_network(config: Any, checkpoint: Mapping[str, torch.Tensor], prefix: str) -> Any:
    config.unet_config["disable_unet_model_creation"] = True
    return config.get_model(checkpoint, prefix)


def _config_class(name: str) -> Any:
    return getattr(comfy.supported_models, name)


_SD15 = Kind({4: "SD15", 9: "SD15", 8: "SD15_instructpix2pix"})
_SDXL = Kind({4: "SDXL", 9: "SDXL", 8: "SDXL_instructpix2pix"}, pooled=True)
_SVD = Kind({8: "SVD_img2vid"}, pooled=True, is_clip=True)
_SD3 = Kind({16: "SD3"}, 16, pooled=True, patch=2)
_AURAFLOW = Kind({4: "AuraFlow"}, patch=2)
FLUX_DEV = Kind({16: "Flux", 32: "Flux", 96: "FluxInpaint"}, 16, pooled=True, patch=2, is_flux=True)
FLUX_SCHNELL = Kind({16: "FluxSchnell"}, 16, pooled=True, patch=2, is_flux=True)
# Dev if the plan takes guidance, and otherwise schnell.
ANY_FLUX = Kind(FLUX_DEV.configs, 16, pooled=True, patch=2, is_flux=True)

ORIGINAL_TYPES = {
    "sdxl_base": _SDXL,
    "sdxl_refiner": Kind({4: "SDXLRefiner"}, pooled=True),
    "sd1.x": _SD15,
    "sd2.x-768v": Kind({4: "SD20", 9: "SD20"}, v_prediction=True),
    "svd": _SVD,
    "sd3": _SD3,
    "auraflow": _AURAFLOW,
    "flux_dev": FLUX_DEV,
    "flux_schnell": FLUX_SCHNELL,
    "flux": ANY_FLUX,  # SwarmUI's
}
REFORGE_TYPES = {
    "SD15": _SD15,
    "SDXL": _SDXL,
    "AuraFlow": _AURAFLOW,
    "Flux": ANY_FLUX,
    "SD3": _SD3,
    "Anima": Kind({16: "Anima"}, 16, patch=2, rank=5),
    "SVD": _SVD,
}


def kind_named(model_type: str) -> Kind:
    """Either loader takes either pack's names: Reforge's own default is one of the original's."""
    known = {**ORIGINAL_TYPES, **REFORGE_TYPES}
    if model_type not in known:
        raise AnvilError(f"There is no model_type '{model_type}'. Choose one of: {', '.join(known)}.")
    return known[model_type]
