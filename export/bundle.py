"""A MODEL to a bundle file."""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..refit.fingerprint import file_fingerprint
from ..runtime.bundle.model import Bundle, open_bundle, weight_digest, write_bundle
from ..runtime.cache import DiskCache, key_of
from ..runtime.dtypes import FP8, FROM_FP8, FROM_WIDER, dtype_name
from ..runtime.engine import Backend
from ..runtime.progress import OnProgress, part_of
from .activations import require_room_for_check
from .build import REFIT, build_checked, planning_key
from .description import describe_model
from .naming import SAME, Naming, by_identity, free_or_same
from .quantized import in_comfyui
from .resources import Needs, needs_of_build, require_room, with_streaming, within_memory
from .spec import GraphSpec
from .trace.holes import Form
from .weights.effective import EffectiveWeights
from .weights.sources import ModelWeight, WeightPatcher, model_weights


@within_memory("building the engine", "export a smaller size, range or batch")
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
    building: Callable[[str], contextlib.AbstractContextManager[None]],
    naming: Naming | None = None,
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
        spec.key, spec.profile.to_json(), weight_mode, digests, patched, description, model_digests,
        planning_key(backend),
    )  # fmt: skip
    formats = sorted({sources[name].quantization for name in weights} - {""})
    checkpoint = _checkpoint_of(patcher)
    model_name = re.sub(r"[^\w.-]+", "_", checkpoint.stem)[:40] if checkpoint else description["config"]
    naming = naming or by_identity((prefix, model_name, spec.profile.label("-to-")), identity, ".bundle")
    with cache.building(identity, lambda: on_progress(0.02)), contextlib.ExitStack() as stack:
        path, state = free_or_same(folder, naming, identity, cache)
        if state == SAME:
            announce("An earlier export of this model has the same settings, so nothing was built.")
            return open_bundle(path, cache)

        require_room(needs, backend.device, folder, path.name)
        require_room_for_check(spec, backend, patcher.load_device)
        stack.enter_context(building(f"Building the engine with {backend.built_with}."))
        packed = weights.packed(part_of(on_progress, 0.02, 0.04))
        reference = functools.partial(in_comfyui, patcher) if formats else None
        progress = part_of(on_progress, 0.04, 0.97)
        built = build_checked(
            spec, weights, weight_mode, backend, patcher.load_device, cache, progress, packed, reference
        )
        forms = {name: form for name, form in spec.packed.items() if name in built.bound}
        # No checkpoint has the weights that a LoRA or merge changed, and later LoRAs must be added to them.
        unrounded = {*built.bound, *built.outside} - {
            name for name in forms if _is_narrowed(sources[name], forms[name])
        }
        kept = {name: weights[name] for name in patched if weight_mode == REFIT and name not in unrounded}
        stored = {"bound": built.bound, "outside": built.outside, "kept": kept}
        section_of = {name: section for section, members in stored.items() for name in members}
        manifest = built.manifest(
            identity,
            weights={
                name: _entry(sources[name], digests[name], forms.get(name), section_of.get(name))
                for name in spec.weights
            },
            model=description,
            source={
                "name": checkpoint and checkpoint.name,
                "fingerprint": checkpoint and file_fingerprint(checkpoint),
                "dtype": dtype_name(patcher.model_dtype()),
                "quantized": " and ".join(formats),
            },
        )
        if path.exists():  # another process may have taken the name during the build
            path, _ = free_or_same(folder, naming, identity, cache)
        return write_bundle(path, manifest, {"plan": built.plan, **stored, "model": model_tensors}, cache)


def _entry(source: ModelWeight, digest: str, form: Form | None, section: str | None) -> dict[str, Any]:
    entry = {"shape": list(source.stored.shape), "digest": digest, "patched": bool(source.patches)}
    if form and form.packed == FP8:
        entry["fp8"] = FROM_FP8 if source.is_fp8 else FROM_WIDER
    elif form:
        entry["int8"] = form.rotation
    if section:
        entry["section"] = section
    return entry


def _is_narrowed(source: ModelWeight, form: Form | None) -> bool:
    return form is not None and form.packed == FP8 and not source.is_fp8


def _needs(spec: GraphSpec, sources: dict[str, ModelWeight], weight_mode: str, backend: Backend) -> Needs:
    in_plan = {name for name, weight in spec.weights.items() if weight.ndim > 3}  # the convolutions'
    bound = sum(map(spec.stored_bytes, spec.weights.keys() - in_plan))
    kept = sum(
        spec.weights[name].nbytes
        for name, source in sources.items()
        if weight_mode == REFIT and source.patches and (name in in_plan or _is_narrowed(source, spec.packed.get(name)))
    )
    needs = with_streaming(needs_of_build(sum(map(spec.stored_bytes, in_plan)), bound, kept), bound, backend.device)
    return needs._replace(ram=needs.ram + sum(map(spec.stored_bytes, spec.packed)))  # packed just before the build


def _conversion_bytes(spec: GraphSpec, sources: dict[str, ModelWeight]) -> int:
    """Of the weights that need a copy in RAM. The others are read where ComfyUI has them."""
    return sum(
        spec.weights[name].nbytes
        for name, source in sources.items()
        if name in spec.weights
        and name not in spec.packed
        and (source.patches or source.unpack or source.stored.dtype != spec.weights[name].dtype)
    )


def _checkpoint_of(patcher: Any) -> Path | None:
    _, arguments, *_ = patcher.cached_patcher_init or (None, ())
    if arguments and isinstance(arguments[0], str | Path) and Path(arguments[0]).is_file():
        return Path(arguments[0])
    return None
