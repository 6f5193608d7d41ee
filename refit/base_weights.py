"""The weights that an engine was built with, which later patches are added to."""

from collections.abc import Callable, Collection, Mapping

import torch

from ..runtime.bundle.model import Bundle, weight_digest
from ..runtime.dtypes import FP8, FROM_WIDER, scale_name
from ..runtime.errors import AnvilError
from ..runtime.packed import Packed

_SAMPLES = 16

Source = Callable[[], Mapping[str, Callable[[], torch.Tensor]]]
"""Opens the checkpoint: a getter for each of its weights."""


class BaseWeights:
    """From the bundle where it has them, and otherwise from the source, each proven by its digest."""

    def __init__(self, bundle: Bundle, source: Source, source_label: str) -> None:
        self._bundle, self._open_source, self._source_label = bundle, source, source_label
        self._stored: dict[str, torch.Tensor] | None = None
        self._source: Mapping[str, Callable[[], torch.Tensor]] | None = None
        self._proven: set[str] = set()

    @property
    def stored(self) -> dict[str, torch.Tensor]:
        if self._stored is None or not self._bundle.container.is_unchanged():
            self._stored = self._read_stored(writable=False)
        return self._stored

    def get(self, name: str, device: torch.device | str = "cpu") -> torch.Tensor:
        """An 8-bit matrix is unpacked on `device`."""
        return self._get(name, self.stored, device)

    def writable(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """For other nodes, where a write to a read-only view would end the process."""
        if len(names) == 1:  # nodes that ask for them one by one would map the file for each
            return {name: self.get(name).clone() for name in names}
        stored = self._read_stored(writable=True)
        return {name: self._get(name, stored) for name in names}

    def _read_stored(self, writable: bool) -> dict[str, torch.Tensor]:
        sections = (self._bundle.section(part, writable) for part in ("bound", "outside", "kept"))
        return {name: weight for section in sections for name, weight in section.items()}

    def _get(self, name: str, stored: Mapping[str, torch.Tensor], device: torch.device | str = "cpu") -> torch.Tensor:
        weight, origin = stored.get(name), self._bundle.manifest.weights[name].get("fp8")
        if weight is None or (weight.dtype == FP8 and origin == FROM_WIDER):  # a sum is to be rounded only once
            return self._from_source(name)
        return matrix.to(device).unpacked() if weight.itemsize == 1 and (matrix := self.packed(name)) else weight

    def packed(self, name: str) -> Packed | None:
        """None unless the engine has this weight in one byte."""
        entry = self._bundle.manifest.weights[name]
        if "fp8" not in entry and "int8" not in entry:
            return None
        values = self.stored.get(name, torch.empty(0, dtype=FP8))
        return Packed(values, self.stored[scale_name(name)], entry.get("int8", 0))

    def prove_source(self) -> None:
        """Refuse another checkpoint early, by a sample of its weights."""
        weights = self._bundle.manifest.weights.items()  # An int8 matrix's digest depends on who unpacks it.
        names = [name for name, weight in weights if not weight["patched"] and "int8" not in weight]
        for name in names[:: len(names) // _SAMPLES + 1]:
            self._from_source(name)

    def close_source(self) -> None:
        """ComfyUI may move or patch the source's weights before the next refit, so they are looked up anew."""
        self._source = None

    def _from_source(self, name: str) -> torch.Tensor:
        manifest = self._bundle.manifest
        if manifest.weights[name]["patched"]:
            raise AnvilError(
                f"{self._bundle.path.name} was exported with a patch to '{name}' and with `lora` off, so that weight "
                "cannot be read back. Export again with `lora` on."
            )
        if self._source is None:
            self._source = self._open_source()
        weight = self._source[name]() if name in self._source else None
        if weight is None or (name not in self._proven and weight_digest(weight) != manifest.weights[name]["digest"]):
            raise AnvilError(
                f"{self._source_label} is not the model that {self._bundle.path.name} was exported from: "
                f"'{name}' {'is missing' if weight is None else 'differs'}. "
                f"Load the engine with AnvilLoad, and give its `model` input "
                f"{manifest.source['name'] or 'the one that was exported'}."
            )
        self._proven.add(name)
        return weight
