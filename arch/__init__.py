"""The registry of architectures, one short file each."""

from collections.abc import Mapping
from typing import Any

from ..runtime.errors import BundleError, UnsupportedError
from .base import Architecture, Network
from .flux import Flux
from .unet import UNet

ARCHITECTURES: tuple[type[Architecture], ...] = (UNet, Flux)


def architecture_of(network: Network, config: Mapping[str, Any]) -> type[Architecture]:
    for architecture in ARCHITECTURES:
        if architecture.describes(network, config):
            return architecture
    raise UnsupportedError(
        f"There is no engine for a {type(network).__module__}.{type(network).__name__} network. "
        f"Supported architectures: {', '.join(known.name for known in ARCHITECTURES)}."
    )


def architecture_named(name: str) -> type[Architecture]:
    for architecture in ARCHITECTURES:
        if architecture.name == name:
            return architecture
    raise BundleError(f"This release does not know the architecture '{name}'. Update the pack.")
