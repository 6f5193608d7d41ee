"""The engines of one direction of a VAE, as a bundle or as a bare plan."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..backends.trt_library import RTX
from ..cache import DiskCache, key_of
from ..dtypes import named_dtype
from ..engine import BuiltWith, Plan
from ..errors import BundleError
from ..files import written_whole
from ..vae.layout import PLAN_SUFFIX, WHOLE, VaeLayout, layout_of_plan
from .container import VAE, Container, typed, unreadable, unwritable, write_container
from .model import built_with_from, whole_plan

VAE_SUFFIX = ".vaebundle"
VAE_SUFFIXES = (VAE_SUFFIX, PLAN_SUFFIX)
HEADER_BYTES = 64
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
        if named_dtype(data["dtype"]) not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"no engine computes in {data['dtype']}")
        return cls(layout=layout, built_with=built_with_from(data["built_with"]), **typed(data, _PLAIN_FIELDS))


@dataclass(frozen=True)
class VaeFile:
    path: Path
    layout: VaeLayout
    key: str  # changes with the content
    size_bytes: int
    manifest: VaeManifest | None = None  # a bare plan has neither
    container: Container | None = None

    @property
    def has_checksum(self) -> bool:
        return self.container is not None and self.container.has_checksum

    @property
    def backend_name(self) -> str:
        return RTX if self.manifest is None else self.manifest.built_with.backend

    def header(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.read(HEADER_BYTES)
        except OSError as error:
            raise unreadable(self.path, error) from error

    def plans(self) -> dict[str, Plan]:
        if self.container is not None:
            section = self.container.section
            return {name: whole_plan(section(name), self.path, name, self.backend_name) for name in self.layout.engines}
        try:
            return {WHOLE: {"engine": torch.frombuffer(bytearray(self.path.read_bytes()), dtype=torch.uint8)}}
        except (OSError, ValueError) as error:
            raise unreadable(self.path, error) from error


def open_vae_file(path: Path, cache: DiskCache | None = None) -> VaeFile:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from error
    if path.suffix.lower() != PLAN_SUFFIX:
        container = Container(path, cache)
        manifest = container.manifest(VAE, VaeManifest.from_json)
        return VaeFile(path, manifest.layout, manifest.identity, status.st_size, manifest, container)
    layout = layout_of_plan(path.stem)
    if layout is None:
        raise BundleError(
            f"The name of {path} does not say what it holds. Give it back its original name, such as "
            f"vae_decoder_tile_256_21f{PLAN_SUFFIX} or vae_encoder_21f_tile512{PLAN_SUFFIX}."
        )
    if not status.st_size:
        raise BundleError(f"{path} is empty. Copy it again, or make it with AnvilExportVAE.")
    return VaeFile(path, layout, key_of(path, status.st_size, status.st_mtime_ns), status.st_size)


def write_vae_file(path: Path, manifest: VaeManifest, plans: dict[str, Plan]) -> VaeFile:
    if path.suffix != PLAN_SUFFIX:
        write_container(path, VAE, {**asdict(manifest), "built_with": manifest.built_with._asdict()}, plans)
        return open_vae_file(path)
    plan = plans[WHOLE]["engine"]
    try:
        with written_whole(path) as partial:
            partial.write_bytes(plan.numpy().data)
    except OSError as error:
        raise unwritable(path, plan.nbytes, error) from error
    return open_vae_file(path)
