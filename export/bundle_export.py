"""A MODEL to a bundle file."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..refit.fingerprint import file_fingerprint, weight_digest
from ..runtime.bundle import Bundle, open_bundle, write_bundle
from ..runtime.cache import DiskCache, key_of
from ..runtime.dtypes import FROM_FP8, FROM_WIDER, dtype_name
from ..runtime.engine import Backend
from ..runtime.errors import BundleError
from ..runtime.legacy_file import starts_as_anvil_bundle
from ..runtime.progress import OnProgress, part_of
from .build import REFIT, build_checked, input_weights
from .cut_choice import cut_settings, may_cut
from .description import describe_model
from .effective_weights import EffectiveWeights
from .graph import GraphSpec
from .resources import Needs, needs_of_build, require_room, with_streaming, within_memory
from .weights import ModelWeight, WeightPatcher, model_weights

logger = logging.getLogger(__name__)

Naming = Callable[[int], str]
"""A file's name at the first attempt, the second and so on."""


@within_memory("building the engine", "export a smaller size, range or batch_size")
def export_bundle(
    patcher: Any,
    spec: GraphSpec,
    weight_mode: str,
    backend: Backend,
    folder: Path,
    prefix: str,
    cache: DiskCache,
    on_progress: OnProgress,
    announce: Callable[[str], None],
    naming: Naming | None = None,
    suffix: str = ".bundle",
) -> Bundle:
    """The same export twice builds once. Without `naming`, the name ends in a digest of the weights and settings."""
    description, model_tensors = describe_model(patcher, spec.dtype)
    sources = model_weights(patcher)
    needs = _needs(spec, sources, weight_mode, backend)
    require_room(Needs(_conversion_bytes(spec, sources), 0, 0), backend.device, folder)
    patching = WeightPatcher(patcher.load_device)
    weights = EffectiveWeights(spec, sources, patching)
    digests = weights.digests(part_of(on_progress, 0, 0.02))
    model_digests = {name: weight_digest(tensor) for name, tensor in model_tensors.items()}
    patched = [name for name in weights if sources[name].patches]
    if patched:
        announce(patching.report(len(patched)))
    identity = key_of(
        spec.key, spec.fp8, spec.profile.to_json(), weight_mode, backend.built_with, digests, patched, description,
        model_digests, cut_settings(spec.architecture),
    )  # fmt: skip
    if widened := [name for name in weights if sources[name].is_fp8 and not spec.fp8]:
        count = sum(spec.weights[name].numel() for name in widened)
        announce(
            f"The model's {count / 1e9:.1f} GB of FP8 weights take {sum(map(spec.stored_bytes, widened)) / 1e9:.1f} GB "
            "in this engine." + " Set `precision` to fp8 to keep their size." * spec.architecture.takes_fp8
        )

    checkpoint = _checkpoint_of(patcher)
    model_name = re.sub(r"[^\w.-]+", "_", checkpoint.stem)[:40] if checkpoint else description["config"]
    stem = "_".join(filter(None, (prefix, model_name, spec.profile.label(), identity[:8])))
    naming = naming or (lambda attempt: stem + suffix if attempt == 1 else f"{stem}_{attempt}{suffix}")
    with cache.building(identity, lambda: on_progress(0.02)):
        path, existing = _free_or_same(folder, naming, identity)
        if existing is not None:
            announce("An earlier export of this model has the same settings, so nothing was built.")
            return existing

        require_room(needs, backend.device, folder, path.name)
        packed = weights.packed(part_of(on_progress, 0.02, 0.04))
        built = build_checked(
            spec, weights, weight_mode, backend, patcher.load_device, cache, part_of(on_progress, 0.04, 0.97), packed
        )
        in_fp8 = packed.keys() - built.outside.keys()
        # No checkpoint has the weights that a LoRA or merge changed, and later LoRAs must be added to them.
        unrounded = {*built.bound, *built.outside} - {name for name in in_fp8 if not sources[name].is_fp8}
        kept = {name: weights[name] for name in patched if weight_mode == REFIT and name not in unrounded}
        stored = {"bound": built.bound, "outside": built.outside, "kept": kept}
        section_of = {name: section for section, members in stored.items() for name in members}
        manifest = built.manifest(
            identity,
            weights={
                name: _entry(sources[name], digests[name], name in in_fp8, section_of.get(name))
                for name in spec.weights
            },
            model=description,
            source={
                "name": checkpoint and checkpoint.name,
                "fingerprint": checkpoint and file_fingerprint(checkpoint),
                "dtype": dtype_name(patcher.model_dtype()),
            },
        )
        if path.exists():  # another process has taken the name during the build
            path, _ = _free_or_same(folder, naming, identity)
        return write_bundle(path, manifest, {"plan": built.plan, **stored, "model": model_tensors})


def _entry(source: ModelWeight, digest: str, in_fp8: bool, section: str | None) -> dict[str, Any]:
    entry = {"shape": list(source.stored.shape), "digest": digest, "patched": bool(source.patches)}
    if in_fp8:
        entry["fp8"] = FROM_FP8 if source.is_fp8 else FROM_WIDER
    if section:
        entry["section"] = section
    return entry


def _needs(spec: GraphSpec, sources: dict[str, ModelWeight], weight_mode: str, backend: Backend) -> Needs:
    in_plan = spec.weights.keys() - input_weights(spec, weight_mode, backend.device)
    bound = sum(map(spec.stored_bytes, spec.weights.keys() - in_plan))
    kept = sum(
        spec.weights[name].nbytes
        for name, source in sources.items()
        if weight_mode == REFIT and source.patches and (name in in_plan or (name in spec.fp8 and not source.is_fp8))
    )
    constants = sum(map(spec.stored_bytes, in_plan))
    # Few of a cut graph's constants enter the builder.
    may_be_cut = may_cut(backend) and not spec.fp8
    needs = needs_of_build(0, constants + bound, kept) if may_be_cut else needs_of_build(constants, bound, kept)
    needs = with_streaming(needs, bound, backend.device)
    return needs._replace(ram=needs.ram + sum(map(spec.stored_bytes, spec.fp8)))  # packed just before the build


def _conversion_bytes(spec: GraphSpec, sources: dict[str, ModelWeight]) -> int:
    """Of the weights that need a copy in RAM. The others are read where ComfyUI has them."""
    return sum(
        spec.weights[name].nbytes
        for name, source in sources.items()
        if name in spec.weights
        and name not in spec.fp8
        and (source.patches or source.unpack or source.stored.dtype != spec.weights[name].dtype)
    )


def _checkpoint_of(patcher: Any) -> Path | None:
    _, arguments, *_ = patcher.cached_patcher_init or (None, ())
    if arguments and isinstance(arguments[0], str | Path) and Path(arguments[0]).is_file():
        return Path(arguments[0])
    return None


def _free_or_same(folder: Path, naming: Naming, identity: str) -> tuple[Path, Bundle | None]:
    attempt = 1
    while os.path.exists(path := folder / naming(attempt)):
        try:
            if starts_as_anvil_bundle(path) and (existing := open_bundle(path)).manifest.identity == identity:
                return path, existing
        except BundleError as error:
            logger.warning("%s", error)
        attempt += 1
    return path, None
