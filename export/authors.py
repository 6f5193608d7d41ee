"""Finds the node that made a patch, so that a message can name it as the user sees it."""

import contextlib
import functools
import inspect
import types
from typing import Any

import nodes
from comfy_execution.progress import get_progress_state

from .trace.functions import origin


def title_of_node(entry: dict[str, Any]) -> str:
    """`entry` is a node of a prompt. One from an API client may have no title of its own."""
    kind = entry["class_type"]
    title = (entry.get("_meta") or {}).get("title") or nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind) or kind
    return str(title).removesuffix(" (TensorRT Anvil)")


def author_of(patch: Any, key: str = "") -> str:
    """The title of that node in the running prompt, or nothing. `key` is the name under which the patch is stored."""
    while isinstance(patch, functools.partial | types.MethodType):
        patch = patch.func if isinstance(patch, functools.partial) else patch.__func__
    name, module = getattr(patch, "__qualname__", type(patch).__name__).split(".")[0], origin(patch)
    pack = module.split(".")[0]
    helpers = [each for each in getattr(patch, "__globals__", {}).values() if inspect.isfunction(each)]
    clues = (
        lambda cls: cls.__module__ == module and cls.__name__ == name,
        lambda cls: cls.__module__ == module and name in _source(cls),
        lambda cls: key and any(f"{quote}{key}{quote}" in _source(cls) for quote in "'\""),
        lambda cls: cls.__module__ == module,
        lambda cls: _is_custom(cls) and cls.__module__.split(".")[0] == pack,
        lambda cls: any(f"{each.__name__}(" in _source(cls) for each in helpers if each.__module__ == module),
        lambda cls: "_" in key and all(word in cls.__name__.lower() for word in key.split("_")),
    )
    prompt = get_progress_state().dynprompt.get_original_prompt()
    classes = [(nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"]), entry) for entry in prompt.values()]
    patchers = [(cls, entry) for cls, entry in classes if cls and "MODEL" in cls.RETURN_TYPES]
    found = ([title_of_node(entry) for cls, entry in patchers if clue(cls)] for clue in clues)  # type: ignore[no-untyped-call]
    return " or ".join(dict.fromkeys(next(filter(None, found), ())))


def _is_custom(cls: type) -> bool:
    return str(getattr(cls, "RELATIVE_PYTHON_MODULE", "")).startswith("custom_nodes")


@functools.cache
def _source(cls: type) -> str:
    """Of the method that runs the node."""
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(getattr(cls, "execute", None) or getattr(cls, getattr(cls, "FUNCTION", ""), cls))
    return ""
