"""Progress bars, Cancel, and messages on a node."""

import contextlib
import logging
import re
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.utils
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..runtime.errors import AnvilError
from ..runtime.progress import OnProgress
from .record import Record

logger = logging.getLogger(__name__)

_STEPS = 200
# The browser reads a node's text as HTML with automatic links, or with Nodes 2.0 as Markdown.
_MARKUP = re.compile(
    r"""(?P<setting>`[a-z]+(?:_[a-z]+)*`)
    | [&<\[*~`\\@] | ^[#>+-]
    | (?<![a-z0-9])_ | _(?![a-z0-9])  # within a word it means nothing
    | :(?=//) | (?<=www)\.""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)


_KEPT_PROMPTS = 1000
_records: OrderedDict[str, dict[str, Record]] = OrderedDict()  # by prompt, then by node
published: dict[str, dict[str, dict[str, Any]]] = {}  # the same as JSON, which other threads may read


def current_node() -> str | None:
    context = get_executing_context()
    return None if context is None else get_progress_state().dynprompt.get_display_node_id(context.node_id)


def current_prompt() -> str | None:
    context = get_executing_context()
    return None if context is None else context.prompt_id


def announce(text: str, node: str | None = None, level: int = logging.INFO) -> None:
    """Say it in the log, and on the given node or the one that is running."""
    Status(node or current_node()).note(text, level)


def log(text: str, level: int = logging.INFO) -> None:
    logger.log(level, "TensorRT Anvil: %s", text)


def show(text: str, node: str | None) -> None:
    server = prompt_server()
    if server is not None and node is not None:
        message = without_markup(text).encode(errors="replace")  # a file's name need not be valid Unicode
        # Only to whoever queued the prompt: in another browser, the same id is another node.
        server.send_progress_text(message, node, server.client_id)


def without_markup(text: str) -> str:
    """Messages quote files, whose names and contents must not become links, pictures or formatting."""
    return _MARKUP.sub(lambda found: found["setting"] or f"&#{ord(found[0])};", " ".join(text.split()))


def prompt_server() -> Any | None:
    # Scripts use the nodes without a server, and importing one is slow.
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


class Status:
    """A node's voice. It lives with the node's output, and writes to the record of whichever prompt is running."""

    def __init__(self, node: str | None) -> None:
        self._node, self._text = node, ""

    @contextlib.contextmanager
    def record(self) -> Iterator[Record]:
        """To change it."""
        prompt, server = get_progress_state().prompt_id, prompt_server()
        if server is None or self._node is None:
            yield Record()
            return
        yield (record := _records.setdefault(prompt, {}).setdefault(self._node, Record()))
        data = record.to_json()
        if published.get(prompt, {}).get(self._node) != data:
            published[prompt] = {**published.get(prompt, {}), self._node: data}
            server.send_sync("anvil.status", {"prompt_id": prompt, "node": self._node, **data}, server.client_id)
        if len(_records) > _KEPT_PROMPTS:
            del published[_records.popitem(last=False)[0]]

    def show(self, text: str) -> None:
        """What it is doing just now, or nothing."""
        with self.record() as record:
            record.doing = text
        self.say(text)

    def say(self, text: str) -> None:
        if text and text != self._text:
            self._text = text
            show(text, self._node)

    def announce(self, text: str) -> None:
        log(text)
        self.show(text)

    def note(self, text: str, level: int = logging.INFO) -> None:
        """Stays for the whole prompt, and is logged once in it."""
        with self.record() as record:
            if text not in record.notes:
                log(text, level)
            record.notes[text] = level >= logging.WARNING
        self.say(text)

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
