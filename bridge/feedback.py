"""Progress bars, Cancel, and what a node says."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.utils
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..export.authors import title_of_node
from ..runtime.errors import AnvilError
from ..runtime.progress import OnProgress
from ..runtime.wording import plain
from . import prompts
from .record import Record

logger = logging.getLogger(__name__)

_STEPS = 200


def current_node() -> str | None:
    context = get_executing_context()
    return None if context is None else get_progress_state().dynprompt.get_display_node_id(context.node_id)


def current_prompt() -> str | None:
    context = get_executing_context()
    return None if context is None else context.prompt_id


def current_title(otherwise: str) -> str:
    entry = _running_prompt().get(current_node() or "")
    return title_of_node(entry) if entry else otherwise


def _running_prompt() -> prompts.Prompt:
    prompt: prompts.Prompt = get_progress_state().dynprompt.get_original_prompt()
    return prompt


def announce(text: str, level: int = logging.INFO) -> None:
    """Say it in the log, and on the node that is running."""
    Status(current_node()).note(text, level)


def log(text: str, level: int = logging.INFO) -> None:
    logger.log(level, "TensorRT Anvil: %s", plain(text))


def prompt_server() -> Any | None:
    # Scripts use the nodes without a server, and importing one is slow.
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


class Status:
    """The running node's voice. It lives on with that node's output, and writes to each later prompt's record."""

    def __init__(self, node: str | None) -> None:
        prompt, self._prompt_id = _running_prompt(), get_progress_state().prompt_id
        self._names = [node] if node in prompt and node else []
        self._kind, self._key = prompt.get(node or "", {}).get("class_type"), prompts.signature(prompt, node or "")
        self._made_in, self._sent = (self._prompt_id, node), dict[str, Any]()
        with prompts.lock:
            self._lasting = prompts.lasting_notes(self._key, self._prompt_id)

    @contextlib.contextmanager
    def record(self) -> Iterator[Record]:
        """To change it."""
        if (prompt_id := get_progress_state().prompt_id) != self._prompt_id:
            # ComfyUI's cache may have given the output to another workflow, where the node has another id.
            alike = [node for node, entry in _running_prompt().items() if entry["class_type"] == self._kind]
            self._names = [node for node in alike if prompts.signature(_running_prompt(), node) == self._key]
            self._prompt_id, self._sent = prompt_id, {}
        if (server := prompt_server()) is None or not self._names:
            yield Record()
            return
        with prompts.lock:
            yield (record := prompts.record_for(prompt_id, self._names, self._key))
            record.used_by, data = current_node(), record.to_json()
        if data != self._sent:
            self._sent = data
            server.send_sync("anvil.status", {"prompt_id": prompt_id, "node": self._names[0], **data}, server.client_id)

    def show(self, text: str) -> None:
        """What it is doing just now, or nothing."""
        with self.record() as record:
            record.doing = text

    def announce(self, text: str) -> None:
        log(text)
        self.show(text)

    def note(self, text: str, level: int = logging.INFO) -> None:
        """Stays for the whole prompt, and is logged once in it."""
        with self.record() as record:
            if text not in record.notes:
                log(text, level)
            record.notes[text] = level >= logging.WARNING
            if (self._prompt_id, current_node()) == self._made_in:
                self._lasting[text] = record.notes[text]

    @contextlib.contextmanager
    def building(self, text: str) -> Iterator[None]:
        self.announce(text)
        started = time.perf_counter()
        try:
            yield
        finally:
            with self.record() as record:
                record.doing, record.build_seconds = "", record.build_seconds + time.perf_counter() - started

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """Shows the pack's error on this node, where ComfyUI blames only the one that is running."""
        try:
            yield
        except AnvilError as error:
            with self.record() as record:
                record.error = str(error)
            raise


def check_cancel(fraction: float = 0.0) -> None:
    comfy.model_management.throw_exception_if_processing_interrupted()


def progress_bar() -> OnProgress:
    """A bar on the running node. It raises once Cancel has been pressed, and may be called from any thread."""
    bar = comfy.utils.ProgressBar(_STEPS, node_id=current_node())

    def update(fraction: float) -> None:
        check_cancel()
        if (step := round(fraction * _STEPS)) > bar.current:
            bar.update_absolute(step)

    return update
