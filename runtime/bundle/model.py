"""A model's bundle."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..backends.ort import ONNXRUNTIME
from ..cache import DiskCache
from ..dtypes import named_dtype
from ..engine import CONSTANT, BuiltWith, Plan
from ..profile import Profile
from ..program.format_1 import LISTING
from ..program.runner import program_in
from ..program.stored import WEIGHT, subgraph_prefix
from .container import MODEL, Container, Sections, Tensors, bytes_of, damaged, typed, within, write_container

_PLAIN_FIELDS = {
    "identity": str, "architecture": str, "control": bool, "dtype": str, "weight_mode": str, "graph": dict,
    "error": float, "working_bytes": int, "weights": dict, "model": dict, "source": dict,
}  # fmt: skip
_PLACES_OF_WEIGHTS = ("bound/", "outside/", "kept/", f"plan/{CONSTANT}", f"plan/{WEIGHT}")
_ROTATIONS = (0, *(4**power for power in range(1, 7)))
_STORED_WEIGHT = {"shape": list, "digest": str, "patched": bool}


@dataclass(frozen=True)
class Manifest:
    identity: str  # of the weights and of every setting that shaped the file
    architecture: str
    control: bool
    dtype: str
    weight_mode: str  # refit or fixed
    profile: Profile
    built_with: BuiltWith
    graph: dict[str, Any]  # its key, which names its compiled kernels
    error: float  # relative to PyTorch, the worst of the sizes checked
    working_bytes: int  # at the size that the engine is tuned for
    weights: dict[str, Any]  # by name: shape, digest and patched
    model: dict[str, Any]  # what rebuilds ComfyUI's model object
    source: dict[str, Any]  # the checkpoint's name and fingerprint

    @property
    def precision(self) -> str:
        packed = [name for name in ("fp8", "int8") if any(name in weight for weight in self.weights.values())]
        return " and ".join([*packed, self.dtype])

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "profile": self.profile.to_json(), "built_with": self.built_with._asdict()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        profile, built_with = Profile.from_json(data["profile"]), built_with_from(data["built_with"])
        manifest = cls(profile=profile, built_with=built_with, **typed(data, _PLAIN_FIELDS))
        if manifest.weight_mode not in ("refit", "fixed"):
            raise ValueError(f"weight_mode is {manifest.weight_mode!r:.40}")
        named_dtype(manifest.dtype)
        typed(manifest.graph, {"key": str})
        within("working_bytes", manifest.working_bytes, 0, 2**50)
        for weight in manifest.weights.values():
            typed(weight, _STORED_WEIGHT)
            if weight.get("int8", 0) not in _ROTATIONS:
                raise ValueError(f"a rotation is {weight['int8']!r:.40}")
        if "dtype" in manifest.source and not named_dtype(manifest.source["dtype"]).is_floating_point:
            raise ValueError(f"no checkpoint is loaded in {manifest.source['dtype']}")
        for name in ("name", "fingerprint", "quantized"):
            if manifest.source.get(name) is not None:
                typed(manifest.source, {name: str})
        return manifest


def built_with_from(data: dict[str, Any]) -> BuiltWith:
    return BuiltWith(**typed(data, dict.fromkeys(BuiltWith._fields, str)))


def weight_digest(weight: torch.Tensor) -> str:
    """Covers every byte."""
    return hashlib.sha256(bytes_of(weight)).hexdigest()[:16]


def whole_plan(plan: Plan, path: Path, section: str, backend: str) -> Plan:
    """`plan`, once it is known to have every part that loading will ask for."""

    def bytes_under(name: str) -> torch.Tensor:
        if name not in plan or (plan[name].dtype, plan[name].ndim) != (torch.uint8, 1) or not len(plan[name]):
            raise damaged(path, f"it has no bytes under '{section}/{name}'")
        return plan[name]

    try:
        program = program_in(plan) if section == "plan" else None
    except ValueError as error:
        raise damaged(path, str(error)) from error
    prefixes = list(map(subgraph_prefix, program.subgraphs)) if program else [""]
    built = "graph" if backend == ONNXRUNTIME else "engine"
    for prefix in prefixes:
        bytes_under(prefix + (LISTING if prefix and prefix + LISTING in plan else built))
    return plan


@dataclass(frozen=True)
class Bundle:
    container: Container
    manifest: Manifest

    @property
    def path(self) -> Path:
        return self.container.path

    def section(self, section: str, writable: bool = False) -> dict[str, torch.Tensor]:
        tensors = self.container.section(section, self._check_digests, writable)
        return (
            whole_plan(tensors, self.path, section, self.manifest.built_with.backend) if section == "plan" else tensors
        )

    def _check_digests(self, tensors: Tensors) -> None:
        """The first release wrote no checksum, but a digest of each weight as it was before any rounding to FP8."""
        stored = [
            (name, tensors[place + name], weight["digest"])
            for name, weight in self.manifest.weights.items()
            for place in _PLACES_OF_WEIGHTS
            if place + name in tensors and tensors[place + name].itemsize > 1
        ]
        with ThreadPoolExecutor() as pool:
            is_intact = list(pool.map(lambda each: weight_digest(each[1]) == each[2], stored))
        if not all(is_intact):
            raise damaged(self.path, f"the weight {stored[is_intact.index(False)][0]!r:.200} does not match its digest")


def open_bundle(path: Path, cache: DiskCache | None = None) -> Bundle:
    container = Container(path, cache)
    return Bundle(container, container.manifest(MODEL, Manifest.from_json))


def write_bundle(path: Path, manifest: Manifest, sections: Sections, cache: DiskCache | None = None) -> Bundle:
    write_container(path, MODEL, manifest.to_json(), sections)
    return open_bundle(path, cache)
