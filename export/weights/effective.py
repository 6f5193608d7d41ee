"""The weights that an export takes from a MODEL: patched, on the CPU, and in the graph's dtypes."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from ...runtime.bundle.model import weight_digest
from ...runtime.errors import UnsupportedError
from ...runtime.packed import Packed
from ...runtime.progress import OnProgress
from ..spec import GraphSpec
from .packing import pack
from .sources import ModelWeight, WeightPatcher

_HASHED_AT_ONCE = 16


class EffectiveWeights(Mapping[str, torch.Tensor]):
    """Those that will be packed are converted anew at each use, so that the model is never in RAM in 16 bits."""

    def __init__(self, spec: GraphSpec, sources: Mapping[str, ModelWeight], patching: WeightPatcher) -> None:
        self._spec, self._sources, self._patching = spec, sources, patching
        self._held: dict[str, torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._held:
            return self._held[name]
        source, layout = self._sources.get(name), self._spec.weights[name]
        if source is None or source.stored.shape != layout.shape:
            found = "none" if source is None else f"one of shape {list(source.stored.shape)}"
            raise UnsupportedError(
                f"The model's configuration calls for a weight '{name}' of shape {list(layout.shape)}, but it has "
                f"{found}. Check that the file is complete, and load it with one of ComfyUI's own loaders."
            )
        if own := self._own_int8(name):  # ComfyUI would unpack it on the CPU, which takes minutes for a model
            weight = own.to(self._patching.device).unpacked().to(layout.dtype)
        else:
            weight = source.unpatched()
        if source.patches:
            weight = self._patching.patched(name, weight, source.patches)
        weight = weight.to("cpu", layout.dtype)
        if name not in self._spec.packed:
            self._held[name] = weight
        return weight

    def _own_int8(self, name: str) -> Packed | None:
        form = self._spec.packed.get(name)
        return self._sources[name].packed if form and form.packed == torch.int8 else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._spec.weights)

    def __len__(self) -> int:
        return len(self._spec.weights)

    def digests(self, on_progress: OnProgress) -> dict[str, str]:
        """Threads only hash: they would not be in inference mode, nor on the model's device."""
        found: dict[str, str] = {}
        names = list(self)
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(names), _HASHED_AT_ONCE):
                on_progress(start / len(names))
                some = names[start : start + _HASHED_AT_ONCE]
                found.update(zip(some, pool.map(weight_digest, map(self.__getitem__, some)), strict=True))
        return found

    def packed(self, on_progress: OnProgress) -> dict[str, Packed]:
        found: dict[str, Packed] = {}
        for name, form in self._spec.packed.items():
            on_progress(len(found) / len(self._spec.packed))
            source = self._sources[name]
            own = source.packed if source.packed and source.packed.values.dtype == form.packed else None
            if own is None or source.patches:
                is_rounded = bool(source.patches) and (own is not None or source.is_fp8)
                own = pack(name, self[name].to(self._patching.device), own, is_rounded)
            found[name] = own.to("cpu")
        return found
