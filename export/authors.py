"""Finds the node that made a patch, so that a message can name it as the user sees it."""

import contextlib
import functools
import inspect
import re
import types
from typing import Any

import nodes
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from .trace.functions import origin

Prompt = dict[str, dict[str, Any]]

# Results that seldom bring a model along.
_DATA = frozenset({"LATENT", "IMAGE", "MASK", "CONDITIONING", "AUDIO", "SIGMAS", "STRING", "INT", "FLOAT"})


def current_node() -> str | None:
    context = get_executing_context()
    return None if context is None else get_progress_state().dynprompt.get_display_node_id(context.node_id)


def running_prompt() -> Prompt:
    prompt: Prompt = get_progress_state().dynprompt.get_original_prompt()
    return prompt


def feeding(prompt: Prompt, node: str | None, stops_at: frozenset[str] = _DATA) -> Prompt:
    """`node` and those that its models come through. All of them if there is no such node."""
    if node is None or node not in prompt:
        return prompt
    found = [node]
    for each in found:
        for source, slot in filter(is_link, prompt[each].get("inputs", {}).values()):
            if source in prompt and source not in found:
                outputs = getattr(nodes.NODE_CLASS_MAPPINGS.get(prompt[source]["class_type"]), "RETURN_TYPES", ())
                if slot >= len(outputs) or str(outputs[slot]) not in stops_at:
                    found.append(source)
    return {each: prompt[each] for each in found}


def title_of_node(entry: dict[str, Any]) -> str:
    """`entry` is a node of a prompt. One from an API client may have no title of its own."""
    kind = entry["class_type"]
    title = (entry.get("_meta") or {}).get("title") or nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind) or kind
    return str(title).removesuffix(" (TensorRT Anvil)")


def titled(text: str, among: Prompt | None = None) -> str:
    """With titles for the marks of `author_of`. Caches ignore titles, so a text gets them only as it is shown."""

    def titles(mark: re.Match[str]) -> str:
        entries = (among or feeding(running_prompt(), current_node())).values()
        alike = [entry for entry in entries if entry["class_type"] == mark[1]] or [{"class_type": mark[1]}]
        return " or ".join(dict.fromkeys(map(title_of_node, alike)))

    return re.sub("\0(.*?)\0", titles, text)


def outermost_name(patch: Any) -> str:
    """Of a function, which is usually the class of the node that made it."""
    patch = _unwrapped(patch)
    return str(getattr(patch, "__qualname__", type(patch).__name__)).split(".")[0]


def author_of(patch: Any, key: str = "") -> str:
    """A mark of that node's class for `titled`, or nothing. `key` is the name under which the patch is stored."""
    name, module = outermost_name(patch), origin(patch)
    pack = module.split(".")[0]
    helpers = [each for each in getattr(_unwrapped(patch), "__globals__", {}).values() if inspect.isfunction(each)]
    clues = (
        lambda cls: cls.__module__ == module and cls.__name__ == name,
        lambda cls: cls.__module__ == module and name in _source(cls),
        lambda cls: key and any(f"{quote}{key}{quote}" in _source(cls) for quote in "'\""),
        lambda cls: cls.__module__ == module,
        lambda cls: _is_custom(cls) and cls.__module__.split(".")[0] == pack,
        lambda cls: any(f"{each.__name__}(" in _source(cls) for each in helpers if each.__module__ == module),
        lambda cls: "_" in key and all(word in cls.__name__.lower() for word in key.split("_")),
    )
    kinds = (entry["class_type"] for entry in feeding(running_prompt(), current_node()).values())
    classes = {kind: nodes.NODE_CLASS_MAPPINGS.get(kind) for kind in kinds}
    patchers = {kind: cls for kind, cls in classes.items() if cls and "MODEL" in cls.RETURN_TYPES}
    found = ([f"\0{kind}\0" for kind, cls in patchers.items() if clue(cls)] for clue in clues)  # type: ignore[no-untyped-call]
    return " or ".join(next(filter(None, found), ()))


def _unwrapped(patch: Any) -> Any:
    while isinstance(patch, functools.partial | types.MethodType):
        patch = patch.func if isinstance(patch, functools.partial) else patch.__func__
    return patch


def _is_custom(cls: type) -> bool:
    return str(getattr(cls, "RELATIVE_PYTHON_MODULE", "")).startswith("custom_nodes")


@functools.cache
def _source(cls: type) -> str:
    """Of the method that runs the node."""
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(getattr(cls, "execute", None) or getattr(cls, getattr(cls, "FUNCTION", ""), cls))
    return ""
