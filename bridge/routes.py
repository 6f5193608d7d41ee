"""What the pack's browser scripts ask of the server."""

import asyncio
import dataclasses

import comfy.model_management
from aiohttp import web

from ..runtime.errors import AnvilError
from ..runtime.summary import Summary, summarize
from . import folders
from .feedback import prompt_server


def register_routes() -> None:
    if (server := prompt_server()) is not None:
        server.routes.get("/anvil/summary")(_get_summary)


async def _get_summary(request: web.Request) -> web.Response:
    # It reads the disk and may import TensorRT, and the event loop also carries progress and Cancel.
    summary = await asyncio.to_thread(_summary_of, request.query.get("name", ""))
    return web.json_response(dataclasses.asdict(summary), headers={"Cache-Control": "no-store"})


def _summary_of(name: str) -> Summary:
    """A file that is missing or damaged is one more engine that cannot run here."""
    try:
        return summarize(folders.engine_path(name), comfy.model_management.get_torch_device(), folders.cache())
    except AnvilError as error:
        return Summary({}, False, str(error))
    except OSError as error:
        return Summary({}, False, f"Could not read '{name}': {error.strerror}. Choose an engine from the list.")
