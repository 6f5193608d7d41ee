"""What a family of VAEs declares."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ...runtime.vae.layout import VaeLayout
from .graph import Graph

# At 2048 x 2048, a piece's scores then take 1 GB.
STILL_ATTENTION_PIECES = 16


@dataclass(frozen=True)
class VaeFamily:
    name: str  # in manifests
    title: str
    recognises: Callable[[Mapping[str, torch.Tensor]], bool]
    write: Callable[[Graph, VaeLayout, str], None]  # the graph of one of the layout's engines
    # By direction, a pattern for the weights that it leaves out. Any other that is not read stops the build.
    skipped: Mapping[str, str]
    # By direction, the values alive at once for each pixel, by TensorRT-RTX's builder: scratch, and caches twice.
    values_per_pixel: Mapping[str, int]
    takes_clips: bool = False
    latent_scale: float = 1.0  # which the VAE object applies itself


def numbered(graph: Graph, pattern: str, member: str) -> Iterator[str]:
    """`pattern` with 0, 1, 2 and so on, for as long as that block has the layer `member`."""
    return itertools.takewhile(lambda block: graph.has(f"{block}.{member}"), map(pattern.format, itertools.count()))
