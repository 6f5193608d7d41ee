"""Engines without weights: found in memory, found on disk, or built. One serves every checkpoint of its kind."""

import dataclasses
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..arch.base import Architecture, Network
from ..export.build import LIVE, build_checked, planning_key
from ..export.graph import GraphSpec, network_key
from ..export.resources import needs_of_build, require_room
from ..export.twin import META
from ..runtime.bundle import Bundle, Manifest, open_bundle, write_bundle
from ..runtime.cache import LIVE_SUFFIX, DiskCache, key_of
from ..runtime.cut_engine import load_plan
from ..runtime.engine import Backend, Engine
from ..runtime.errors import BackendError, BundleError
from ..runtime.profile import Profile, Size
from .feedback import check_cancel, log, progress_bar

ANY, EXACT = "any", "exact"
USUAL_TOKENS = 1024
_SMALLEST_PIXELS = 64
_KEPT_LOADED = 4


@dataclass
class LiveEngine:
    path: Path
    manifest: Manifest
    engine: Engine
    bound_to: Mapping[str, torch.Tensor] | None = None  # models take turns on one engine

    def bind(self, weights: Mapping[str, torch.Tensor] | None) -> None:
        self.bound_to = None
        self.engine.bind({name: weights[name] for name in self.manifest.weights} if weights else {})
        self.bound_to = weights

    def close(self) -> None:
        self.bound_to = None
        self.engine.close()


_loaded: OrderedDict[tuple[Path, torch.device], LiveEngine] = OrderedDict()


def unload_live_engines() -> None:
    """All but those that a sampler is using."""
    for key in [key for key, live in _loaded.items() if live.bound_to is None]:
        _loaded.pop(key).close()


def profile_for(architecture: Architecture, size: Size, shapes: str) -> Profile:
    """Even an exact engine takes any prompt, as the positive and the negative one often differ in length."""
    if not architecture.has_ranges:
        return Profile(size, size, size)
    low = size._replace(tokens=1)
    # Rounded up, or every slightly longer prompt would cause another build.
    tokens = -(-max(size.tokens, USUAL_TOKENS + architecture.image_tokens) // USUAL_TOKENS) * USUAL_TOKENS
    high = size._replace(tokens=max(size.tokens, min(tokens, architecture.most_tokens)))
    if shapes == EXACT:
        return Profile(low, size, high)
    fewest, _, most = architecture.reference_tokens
    frames = (1, architecture.usual_frames) if architecture.usual_frames else (size.frames, size.frames)
    usual = Size(
        architecture.usual_rows, architecture.usual_pixels, architecture.usual_pixels, high.tokens, frames[1], most
    )
    low = Size(1, _SMALLEST_PIXELS, _SMALLEST_PIXELS, 1, frames[0], fewest)
    # Beyond the usual range, the largest of everything at once could outgrow TensorRT's largest tensor.
    high = usual if Profile(low, low, usual).covers(Size(*map(max, size, low))) else high._replace(rows=1)
    tuned = size._replace(rows=min(size.rows, high.rows))
    return Profile(Size(*map(min, low, tuned)), tuned, high)


class EngineFamily:
    """All live engines for one network, precision, backend version and GPU."""

    def __init__(
        self,
        architecture: Architecture,
        twin: Network,
        dtype: torch.dtype,
        weights: Mapping[str, torch.Tensor],
        backend: Backend,
        shapes: str,
        cache: DiskCache,
    ) -> None:
        self.architecture, self._twin, self._dtype = architecture, twin, dtype
        self._backend, self._shapes, self._cache = backend, shapes, cache
        self._layout = {
            name: torch.empty(weight.shape, dtype=weight.dtype, device=META) for name, weight in weights.items()
        }
        self._unusable: set[Path] = set()  # until a build replaces them
        network = network_key(architecture, twin, dtype, self._layout)
        self._key = key_of(network, shapes, planning_key(architecture, backend))

    def suits(self, manifest: Manifest, size: Size, control: bool) -> bool:
        rows_suit = self._shapes == ANY or size.rows == manifest.profile.opt.rows
        return rows_suit and manifest.profile.covers(size) and manifest.control >= control

    def build_key(self, size: Size, control: bool) -> str:
        """The same for all calls that one build would serve."""
        return key_of(self._key, profile_for(self.architecture, size, self._shapes).max, control)

    def obtain(
        self, size: Size, control: bool, weights: Mapping[str, torch.Tensor], announce: Callable[[str], None]
    ) -> LiveEngine:
        if found := self._find(size, control):
            return found
        waited = False

        def wait() -> None:
            nonlocal waited
            if not waited:
                announce("Waiting for another ComfyUI that is building this engine.")
            waited = True
            check_cancel()

        with self._cache.building(self.build_key(size, control), wait):
            return self._find(size, control) or self._load(self._build(size, control, weights, announce))

    def _find(self, size: Size, control: bool) -> LiveEngine | None:
        """An engine for a huge picture takes one row, so it is the last choice for the usual sizes."""
        usual_rows = profile_for(self.architecture, size, self._shapes).max.rows
        return self._find_with_rows(size, control, usual_rows) or self._find_with_rows(size, control, 1)

    def _find_with_rows(self, size: Size, control: bool, least_rows: int) -> LiveEngine | None:
        def serves(manifest: Manifest) -> bool:
            return manifest.profile.max.rows >= least_rows and self.suits(manifest, size, control)

        for (path, device), live in reversed(_loaded.items()):
            is_ours = path.parent == self._cache.folder and path.name.startswith(self._key)
            if is_ours and device == self._backend.device and serves(live.manifest):
                _loaded.move_to_end((path, device))
                self._cache.mark_used(live.path)
                return live
        for bundle in sorted(self._on_disk(), key=lambda bundle: bundle.manifest.control):
            if serves(bundle.manifest) and bundle.path not in self._unusable:
                try:
                    return self._load(bundle)
                except (BundleError, BackendError) as error:
                    log(f"A cached engine cannot be used, so it is built again. {error}", logging.WARNING)
                    self._unusable.add(bundle.path)
        return None

    def _on_disk(self) -> Iterator[Bundle]:
        for path in sorted(self._cache.folder.glob(f"{self._key}-*{LIVE_SUFFIX}")):
            try:
                yield open_bundle(path, self._cache)
            except BundleError:
                continue

    def _load(self, bundle: Bundle) -> LiveEngine:
        engine = load_plan(self._backend, bundle.section("plan"), bundle.manifest.graph["key"])
        self._cache.mark_used(bundle.path)
        live = _loaded[bundle.path, self._backend.device] = LiveEngine(bundle.path, bundle.manifest, engine)
        while len(_loaded) > _KEPT_LOADED:
            _loaded.popitem(last=False)[1].close()
        return live

    def _build(
        self, size: Size, control: bool, weights: Mapping[str, torch.Tensor], announce: Callable[[str], None]
    ) -> Bundle:
        architecture = dataclasses.replace(self.architecture, control=control)
        profile = profile_for(architecture, size, self._shapes)
        network = type(self._twin).__name__
        announce(f"Building an engine, once, for {network} at {profile.label()} with {self._backend.built_with}.")
        in_place = needs_of_build(plan_bytes=0, bound_bytes=0)
        require_room(in_place, self._backend.device, self._cache.folder)
        spec = GraphSpec(architecture, self._twin, self._dtype, profile, self._layout)
        built = build_checked(spec, weights, LIVE, self._backend, self._backend.device, self._cache, progress_bar())
        identity = key_of(profile.to_json(), control)
        shapes = {name: {"shape": list(weight.shape)} for name, weight in built.bound.items()}
        path = self._cache.folder / f"{self._key}-{identity}{LIVE_SUFFIX}"
        bundle = write_bundle(path, built.manifest(identity, shapes, {}, {}), {"plan": built.plan}, self._cache)
        self._unusable.discard(path)
        self._cache.trim(keep=path)
        return bundle
