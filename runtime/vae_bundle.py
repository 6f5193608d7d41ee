"""A VAE's bundle: the engines of one direction."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .bundle import built_with_from
from .container import VAE, read_manifest, read_section, typed, write_container
from .engine import BuiltWith, Plan
from .vae_layout import VaeLayout

VAE_SUFFIX = ".vaebundle"
_PLAIN_FIELDS = {"identity": str, "family": str, "dtype": str, "weights": str, "error": float}


@dataclass(frozen=True)
class VaeManifest:
    identity: str  # of the weights, the graphs and the backend
    family: str
    layout: VaeLayout
    dtype: str
    weights: str  # a digest of this direction's
    built_with: BuiltWith
    error: float  # relative to PyTorch, the worst of the sizes checked

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> VaeManifest:
        layout = VaeLayout(**typed(data["layout"], {"direction": str, "mode": str, "tile": int, "frames": int}))
        return cls(layout=layout, built_with=built_with_from(data["built_with"]), **typed(data, _PLAIN_FIELDS))


@dataclass(frozen=True)
class VaeBundle:
    path: Path
    manifest: VaeManifest

    def plans(self) -> dict[str, Plan]:
        return {name: read_section(self.path, name, self.manifest.identity) for name in self.manifest.layout.engines}


def open_vae_bundle(path: Path) -> VaeBundle:
    return VaeBundle(path, read_manifest(path, VAE, VaeManifest.from_json))


def write_vae_bundle(path: Path, manifest: VaeManifest, plans: dict[str, Plan]) -> VaeBundle:
    write_container(path, VAE, {**asdict(manifest), "built_with": manifest.built_with._asdict()}, plans)
    return VaeBundle(path, manifest)
