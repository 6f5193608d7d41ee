"""Progress bars, Cancel, and messages on a node."""

import logging
import re
import sys
from typing import Any

import comfy.model_management
import comfy.utils
from comfy_execution.utils import get_executing_context

from ..runtime.progress import OnProgress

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


def current_node() -> str | None:
    context = get_executing_context()
    return None if context is None else context.node_id


def current_prompt() -> str | None:
    context = get_executing_context()
    return None if context is None else context.prompt_id


def announce(text: str, node: str | None = None, level: int = logging.INFO) -> None:
    """Say it in the log, and on the given node or the one that is running."""
    log(text, level)
    show(text, node)


def log(text: str, level: int = logging.INFO) -> None:
    logger.log(level, "TensorRT Anvil: %s", text)


def show(text: str, node: str | None = None) -> None:
    node = node or current_node()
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
    """What one node is doing. It may be set at every denoiser call, as only changes are sent."""

    def __init__(self, node: str | None) -> None:
        self._node, self._text = node, ""

    def show(self, text: str) -> None:
        if text != self._text:
            self._text = text
            show(text, self._node)

    def announce(self, text: str) -> None:
        log(text)
        self.show(text)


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
