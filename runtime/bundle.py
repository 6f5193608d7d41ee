"""The bundle file: a safetensors container with a versioned JSON manifest. docs/bundle.md has the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from .engine import BuiltWith
from .errors import AnvilError, BundleError
from .files import written_whole
from .profile import Profile

FORMAT = 1
_MANIFEST_KEY = "anvil"
_MAX_HEADER_BYTES = 16 * 2**20

Sections = Mapping[str, Mapping[str, torch.Tensor]]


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

    def to_json(self) -> str:
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        data.update(format=FORMAT, profile=self.profile.to_json(), built_with=self.built_with._asdict())
        return json.dumps(data, separators=(",", ":"))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        values = {field.name: data[field.name] for field in fields(cls)}
        values.update(profile=Profile.from_json(data["profile"]), built_with=BuiltWith(**data["built_with"]))
        return cls(**values)


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    def section(self, section: str) -> dict[str, torch.Tensor]:
        """One section's tensors, mapped from the file rather than copied."""
        prefix = f"{section}/"
        with _open(self.path) as file:
            if _read_manifest(file, self.path).identity != self.manifest.identity:
                raise BundleError(f"{self.path} was replaced while in use. Queue the prompt again.")
            names = file.keys()
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}


def open_bundle(path: Path) -> Bundle:
    with _open(path) as file:
        return Bundle(path, _read_manifest(file, path))


def write_bundle(path: Path, manifest: Manifest, sections: Sections) -> Bundle:
    tensors, seen = {}, set()
    for section, members in sections.items():
        for name, tensor in members.items():
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses two names for one piece of memory.
            tensors[f"{section}/{name}"] = tensor.clone() if tensor.data_ptr() in seen else tensor
            seen.add(tensor.data_ptr())
    try:
        with written_whole(path) as partial:
            safetensors.torch.save_file(tensors, partial, {_MANIFEST_KEY: manifest.to_json()})
    except (OSError, safetensors.SafetensorError) as error:
        gigabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e9
        raise BundleError(
            f"Could not write {path} ({gigabytes:.2f} GB): {error}. Free some space or make the folder writable."
        ) from error
    return Bundle(path, manifest)


def _open(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise _damaged(path, f"its header claims {header_bytes} bytes")
        return safetensors.safe_open(path, framework="pt")
    except OSError as error:
        raise BundleError(f"Could not read {path}: {error}. Restore the file, or export again.") from error
    except safetensors.SafetensorError as error:
        raise _damaged(path, str(error)) from error


def _read_manifest(file: Any, path: Path) -> Manifest:
    text = (file.metadata() or {}).get(_MANIFEST_KEY)
    if text is None:
        raise _damaged(path, "it has no manifest")
    try:
        data = json.loads(text)
        if data["format"] <= FORMAT:
            return Manifest.from_json(data)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, AnvilError) as error:
        raise _damaged(path, f"its manifest is invalid: {error!r}") from error
    raise BundleError(f"{path} has format {data['format']}, and this release reads up to {FORMAT}. Update the pack.")


def _damaged(path: Path, reason: str) -> BundleError:
    return BundleError(f"{path} is damaged or is not an Anvil bundle ({reason}). Copy it again, or export again.")
