"""The records of recent prompts, by node, joined with what ComfyUI knows of how each prompt ended."""

import dataclasses
import threading
from collections import OrderedDict
from typing import Any

import nodes
from comfy_execution.graph_utils import is_link

from ..export.authors import Prompt, feeding, title_of_node, titled
from .record import Record

_KEPT = 10_000  # as many as ComfyUI's history has prompts
_PACK = __name__.removesuffix("bridge.prompts")

lock = threading.RLock()  # prompts run in another thread than the routes
_records: dict[str, dict[str, Record]] = {}
# What a node said as it executed holds for as long as ComfyUI reuses its output. By signature, with the prompt's id.
_lasting: OrderedDict[int, tuple[str, dict[str, bool]]] = OrderedDict()


def signature(prompt: Prompt, node: str, known: dict[str, int] | None = None) -> int:
    """Equal for nodes whose outputs ComfyUI's cache would exchange, whichever workflows they are in."""
    known = {} if known is None else known
    if node in prompt and node not in known:
        known[node] = 0  # an unused part of a prompt may hold a cycle
        kind, given = prompt[node]["class_type"], sorted(prompt[node].get("inputs", {}).items())
        inputs = [
            (name, (signature(prompt, each[0], known), each[1]) if is_link(each) else each) for name, each in given
        ]
        own_id = getattr(nodes.NODE_CLASS_MAPPINGS.get(kind), "NOT_IDEMPOTENT", False) and node
        known[node] = hash(repr((kind, own_id, inputs)))
    return known.get(node, 0)


def lasting_notes(key: int, executing_in: str | None = None) -> dict[str, bool]:
    """A node that executes again starts afresh."""
    if key not in _lasting or executing_in not in (None, _lasting[key][0]):
        _lasting[key] = executing_in or "", {}
    _lasting.move_to_end(key)
    if len(_lasting) > _KEPT:
        _lasting.popitem(last=False)
    return _lasting[key][1]


def record_for(queue: Any, prompt_id: str, prompt: Prompt, names: list[str]) -> Record:
    """One for all of `names`, which are nodes that share an output. It is kept while its prompt is in the history."""
    if prompt_id not in _records:
        for forgotten in [each for each in _records if each not in queue.history]:
            del _records[forgotten]
    records = _records.setdefault(prompt_id, {})
    record = records.get(names[0]) or _new_record(prompt, names[0])
    records.update(dict.fromkeys(names, record))
    return record


def _new_record(prompt: Prompt, node: str, is_idle: bool = False) -> Record:
    notes = lasting_notes(signature(prompt, node)).items()
    return Record(notes={titled(text, feeding(prompt, node)): warns for text, warns in notes}, is_idle=is_idle)


def status_of(queue: Any, prompt_id: str) -> dict[str, Any] | None:
    """By node. None for a prompt that has not started, or that is forgotten."""
    with queue.mutex, lock:
        records, past = _records.get(prompt_id, {}), queue.history.get(prompt_id)
        if past is not None:
            return _concluded(records, past)
        if any(item[1] == prompt_id for item in queue.currently_running.values()):
            return {node: record.to_json() for node, record in records.items()}
        return None


def _concluded(records: dict[str, Record], past: dict[str, Any]) -> dict[str, Any]:
    prompt, events = past["prompt"][2], dict(past["status"]["messages"])
    end = events.get("execution_error") or events.get("execution_interrupted") or {}
    last, error = end.get("node_id"), end.get("exception_message", "").strip() or end.get("exception_type", "")
    records = {node: dataclasses.replace(record, doing="") for node, record in records.items()}
    for node in events.get("execution_cached", {}).get("nodes", ()):
        if _is_ours(prompt[node]) and node not in records:
            records[node] = _new_record(prompt, node, is_idle=True)
    if last is not None:
        stop = f"The run stopped with an error in {title_of_node(prompt[last])}." if error else "Cancelled."
        for record in records.values():
            record.stop = stop if record.used_by == last else ""
        if _is_ours(prompt[last]):
            records[last] = dataclasses.replace(records.get(last, Record()), error=error, stop=stop)
    status = {node: record.to_json() for node, record in records.items()}
    # For a loader that is linked to an export.
    files = {node: past["outputs"].get(node, {}).get("text") for node in prompt if _is_ours(prompt[node])}
    for node in files:
        links = ((name, each[0]) for name, each in prompt[node].get("inputs", {}).items() if is_link(each))
        if linked := {name: files[origin][0] for name, origin in links if files.get(origin)}:
            status.setdefault(node, Record(is_idle=True).to_json())["linked_files"] = linked
    return status


def _is_ours(entry: dict[str, Any]) -> bool:
    return bool(nodes.NODE_CLASS_MAPPINGS.get(entry["class_type"], object).__module__.startswith(_PACK))
