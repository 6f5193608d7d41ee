"""A model's bundle."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .container import MODEL, Sections, read_manifest, read_section, typed, write_container
from .engine import BuiltWith
from .profile import Profile

_PLAIN_FIELDS = {
    "identity": str, "architecture": str, "control": bool, "dtype": str, "weight_mode": str, "graph": dict,
    "error": float, "working_bytes": int, "weights": dict, "model": dict, "source": dict,
}  # fmt: skip


@dataclass(frozen=True)
class Manifest:
    identity: str  # of the weights and of every setting that shaped the file
    architecture: str
    control: bool
    dtype: str
    weight_mode: str  # refit, fixed or live
    profile: Profile
    built_with: BuiltWith
    graph: dict[str, Any]  # key, exporter, opset
    error: float  # relative to PyTorch, the worst of the sizes checked
    working_bytes: int  # at the size that the engine is tuned for
    weights: dict[str, Any]  # by name: shape, and unless live, digest and patched
    model: dict[str, Any]  # what rebuilds ComfyUI's model object
    source: dict[str, Any]  # the checkpoint's name and fingerprint

    @property
    def precision(self) -> str:
        return f"fp8 and {self.dtype}" if any(weight.get("fp8") for weight in self.weights.values()) else self.dtype

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "profile": self.profile.to_json(), "built_with": self.built_with._asdict()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        profile, built_with = Profile.from_json(data["profile"]), built_with_from(data["built_with"])
        return cls(profile=profile, built_with=built_with, **typed(data, _PLAIN_FIELDS))


def built_with_from(data: dict[str, Any]) -> BuiltWith:
    return BuiltWith(**typed(data, dict.fromkeys(BuiltWith._fields, str)))


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    def section(self, section: str) -> dict[str, torch.Tensor]:
        return read_section(self.path, section, self.manifest.identity)


def open_bundle(path: Path) -> Bundle:
    return Bundle(path, read_manifest(path, MODEL, Manifest.from_json))


def write_bundle(path: Path, manifest: Manifest, sections: Sections) -> Bundle:
    write_container(path, MODEL, manifest.to_json(), sections)
    return Bundle(path, manifest)
