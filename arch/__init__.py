"""The registry of architectures, one short file each."""

from typing import Any

from ..runtime.errors import ACCELERATE_INSTEAD, BundleError, UnsupportedError
from .anima import Anima
from .auraflow import AuraFlow
from .base import Architecture, Network
from .flux import Flux
from .qwen_image import QwenImage
from .sd3 import SD3
from .svd import SVD
from .unet import UNet
from .wan import Wan
from .z_image import ZImage

ARCHITECTURES: tuple[type[Architecture], ...] = (
    UNet,
    SVD,
    SD3,
    AuraFlow,
    Flux,
    Anima,
    Wan,
    QwenImage,
    ZImage,
)


def architecture_of(model: Any, network: Network, control: bool = False) -> Architecture:
    """`model` is ComfyUI's model object, and `network` its diffusion model."""
    config = model.model_config.unet_config
    declared = next((known for known in ARCHITECTURES if known.describes(network, config)), None)
    if declared is None:
        raise UnsupportedError(
            f"AnvilExport does not know the network of this {type(model.model_config).__name__} model. "
            f"To run it on engines, {ACCELERATE_INSTEAD}, which tries any network."
        )
    return declared(config, model.latent_format.spacial_downscale_ratio, control)


def architecture_named(name: str, model: Any, control: bool) -> Architecture:
    network, config = model.diffusion_model, model.model_config.unet_config
    if not any(known.name == name and known.describes(network, config) for known in ARCHITECTURES):
        raise BundleError(f"The engine is for the architecture '{name}', which this release lacks. Update the pack.")
    return architecture_of(model, network, control)
