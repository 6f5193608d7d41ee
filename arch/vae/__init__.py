"""The VAEs that have engines. Each is written from its checkpoint's weight names, as ComfyUI's classes change often."""

import re
from collections.abc import Mapping

import torch

from ...runtime.engine import Backend
from ...runtime.errors import UnsupportedError
from ...runtime.vae.layout import VaeLayout
from .base import VaeFamily
from .graph import Graph
from .image import IMAGE
from .seedvr2 import SEEDVR2
from .wan import WAN

FAMILIES = (SEEDVR2, IMAGE, WAN)


def family_of(weights: Mapping[str, torch.Tensor]) -> VaeFamily | None:
    return next((family for family in FAMILIES if family.recognises(weights)), None)


def weights_for(family: VaeFamily, direction: str, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in weights.items() if not re.match(family.skipped[direction], name)}


def write_graph(
    family: VaeFamily,
    layout: VaeLayout,
    engine: str,
    weights: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
    backend: Backend,
) -> Graph:
    graph = Graph(weights, dtype, backend)
    family.write(graph, layout, engine)
    if unread := sorted(weights_for(family, layout.direction, weights).keys() - graph.weights_read):
        raise UnsupportedError(
            f"This VAE has {len(unread)} weights that a {family.title} VAE has not, such as '{unread[0]}', and an "
            "engine would leave them out. Connect the VAE without this node."
        )
    return graph
