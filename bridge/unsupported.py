"""Finds whatever a call asks for that an engine does not contain.

Every list here names what is known to be harmless, so that a feature we have never seen is noticed.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from comfy.patcher_extension import WrappersMP

from ..arch.base import Architecture
from ..export.authors import author_of, titled
from ..runtime.errors import UnsupportedError
from ..runtime.splitter import Call

OUR_KEY = "anvil"

# Bookkeeping that no network reads, or that only the harmless wrappers read.
_HARMLESS_OPTIONS = frozenset(
    {"cond_or_uncond", "uuids", "sigmas", "sample_sigmas", "prefetch_dynamic_vbars", "easycache", "context_window"}
)
# These wrap the sampler, and reach the network only by calling it.
_HARMLESS_WRAPPER_TYPES = frozenset(
    {
        WrappersMP.OUTER_SAMPLE,
        WrappersMP.PREPARE_SAMPLING,
        WrappersMP.SAMPLER_SAMPLE,
        WrappersMP.PREDICT_NOISE,
        WrappersMP.CALC_COND_BATCH,
    }
)
_HARMLESS_NETWORK_WRAPPERS = frozenset({OUR_KEY, "easycache"})
_HARMLESS_OBJECT_PATCHES = frozenset({"model_sampling", "latent_format", "manual_cast_dtype"})


def in_options(options: Mapping[str, Any], architecture: Architecture) -> Iterator[str]:
    for key, value in options.items():
        if key == "patches":
            for name, patches in value.items():
                yield from (named(patch, f"the patch '{name}'{_origin(patch)}") for patch in patches)
        elif key == "patches_replace":
            for name, by_block in value.items():
                yield from (named(each, f"the replacement for '{name}'{_origin(each)}") for each in by_block.values())
        elif key == "wrappers":
            yield from in_wrappers(value)
        elif key == "callbacks":
            for kind, owner, callback in registered(value):
                if owner != OUR_KEY:
                    yield named(callback, f"the '{kind}' callback{_origin(callback)}")
        elif key not in _HARMLESS_OPTIONS and key not in architecture.options:
            yield named(value, f"the transformer option '{key}'", key)


def in_wrappers(table: Mapping[str, Mapping[Any, list[Any]]]) -> Iterator[str]:
    for kind, owner, wrapper in registered(table):
        if kind not in _HARMLESS_WRAPPER_TYPES and owner not in _HARMLESS_NETWORK_WRAPPERS:
            yield named(wrapper, f"the '{kind}' wrapper{f' {owner!r}' if owner else ''}{_origin(wrapper)}")


def in_patcher(patcher: Any) -> Iterator[str]:
    for name, patch in patcher.object_patches.items():
        if name not in _HARMLESS_OBJECT_PATCHES:
            yield named(patch, f"the object patch '{name}'", name)
    for name, injections in patcher.injections.items():
        if injections:
            yield named(injections[0].inject, f"the injection '{name}'", name)
    for name in patcher.weight_wrapper_patches:
        yield f"a weight wrapper on '{name}'"
        break
    yield from in_hooks(patcher, patcher.current_hooks)


def in_hooks(patcher: Any, hooks: Any) -> Iterator[str]:
    if hooks is not None and any(patcher.hook_patches.get(hook.hook_ref) for hook in hooks.hooks):
        yield "a weight hook (a scheduled or masked LoRA)"


def in_arguments(call: Call, architecture: Architecture) -> Iterator[str]:
    for name in call:
        if name != "transformer_options" and not architecture.accepts(name):
            yield f"the input '{name}'"
    for group, residuals in call.get("control", {}).items() if architecture.takes_control else ():
        if residuals and group not in ("input", "middle", "output"):
            yield f"the ControlNet residuals '{group}'"


def in_model_options(patcher: Any, architecture: Architecture) -> Iterator[str]:
    """Before sampling, when ComfyUI has not yet copied wrappers and callbacks into the options."""
    yield from in_options(patcher.model_options["transformer_options"], architecture)
    yield from in_options({"wrappers": patcher.wrappers, "callbacks": patcher.callbacks}, architecture)


def refuse(unsupported: Iterable[str], advice: str = "") -> None:
    if distinct := list(dict.fromkeys(unsupported)):
        more = f" and {len(distinct) - 4} more" if len(distinct) > 4 else ""
        raise UnsupportedError(f"The engine does not contain {', '.join(distinct[:4])}{more}. {advice}".strip())


def registered(table: Mapping[str, Mapping[Any, list[Any]]]) -> Iterator[tuple[str, Any, Any]]:
    return (
        (kind, owner, item) for kind, by_owner in table.items() for owner, items in by_owner.items() for item in items
    )


def named(patch: Any, otherwise: str, key: str = "") -> str:
    """After the node that made it. Where that cannot be found, the technical name is the only clue."""
    return f"the patch from {titled(author)}" if (author := author_of(patch, key)) else otherwise


def _origin(patch: Any) -> str:
    """A function's outermost name is usually the node that made it."""
    name = getattr(patch, "__qualname__", type(patch).__name__)
    return f" from {name.split('.')[0]}"
