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

from ..export.authors import current_node as current_node
from ..export.authors import feeding, running_prompt, title_of_node, titled
from ..runtime.errors import AnvilError
from ..runtime.progress import OnProgress
from ..runtime.wording import plain
from . import prompts
from .record import Record

logger = logging.getLogger(__name__)

_STEPS = 200


def current_prompt() -> str | None:
    context = get_executing_context()
    return None if context is None else context.prompt_id


def announce(text: str, level: int = logging.INFO) -> None:
    """Say it in the log, and on the node that is running."""
    Status(current_node()).note(text, level)


def log(text: str, level: int = logging.INFO) -> None:
    logger.log(level, "TensorRT Anvil: %s", plain(text))


def prompt_server() -> Any | None:
    # Scripts use the nodes without a server, and importing one is slow.
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _now() -> tuple[str, str | None]:
    return get_progress_state().prompt_id, current_node()


class Status:
    """The running node's voice. It lives on with that node's output, and writes to each later prompt's record."""

    def __init__(self, node: str | None) -> None:
        prompt, self._asked_in = running_prompt(), _now()
        self._names = [node] if node in prompt and node else []
        self._kind, self._key = prompt.get(node or "", {}).get("class_type"), prompts.signature(prompt, node or "")
        self._made_in, self._sent = self._asked_in, dict[str, Any]()
        with prompts.lock:
            self._lasting = prompts.lasting_notes(self._key, self._made_in[0])

    def _nodes(self) -> list[str]:
        """ComfyUI's cache gives the output to each node that is alike, in any workflow and under any id or title."""
        if (now := _now()) != self._asked_in:
            prompt = running_prompt()
            kin = [node for node, entry in prompt.items() if entry["class_type"] == self._kind]
            alike = [node for node in kin if prompts.signature(prompt, node) == self._key]
            # A ControlNet's VAE comes with the conditioning.
            chains = feeding(prompt, now[1]), feeding(prompt, now[1], stops_at=frozenset())
            self._names = next(filter(None, ([node for node in chain if node in alike] for chain in chains)), [])
            self._asked_in, self._sent = now, {}
        return self._names

    def title(self, otherwise: str) -> str:
        return title_of_node(running_prompt()[names[0]]) if (names := self._nodes()) else otherwise

    @contextlib.contextmanager
    def record(self) -> Iterator[Record]:
        """To change it."""
        prompt_id, names = get_progress_state().prompt_id, self._nodes()
        if (server := prompt_server()) is None or not names:
            yield Record()
            return
        with prompts.lock:
            yield (record := prompts.record_for(server.prompt_queue, prompt_id, running_prompt(), names))
            record.used_by, data = current_node(), record.to_json()
        if data != self._sent:
            self._sent = data
            server.send_sync("anvil.status", {"prompt_id": prompt_id, "node": names[0], **data}, server.client_id)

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
            if (shown := titled(text)) not in record.notes:
                log(shown, level)
            record.notes[shown] = level >= logging.WARNING
            if _now() == self._made_in:
                self._lasting[text] = record.notes[shown]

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
