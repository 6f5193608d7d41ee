"""Progress bars, Cancel, and messages on a node."""

import logging
import sys

import comfy.model_management
import comfy.utils
from comfy_execution.utils import get_executing_context

from ..runtime.progress import OnProgress

logger = logging.getLogger(__name__)

_STEPS = 200


def current_node() -> str | None:
    context = get_executing_context()
    return None if context is None else context.node_id


def announce(text: str, node: str | None = None, level: int = logging.INFO) -> None:
    """Say it in the log, and on the given node or the one that is running."""
    logger.log(level, "TensorRT Anvil: %s", text)
    show(text, node)


def show(text: str, node: str | None = None) -> None:
    node = node or current_node()
    # Scripts use the nodes without a server, and importing one is slow.
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is not None and node is not None:
        server.send_progress_text(text, node)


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
