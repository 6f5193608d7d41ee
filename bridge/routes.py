"""What the pack's browser scripts and API clients ask of the server."""

import asyncio
import dataclasses
import functools
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.supported_models
from aiohttp import web

from ..runtime.bundle.model import open_bundle
from ..runtime.bundle.summary import Summary, summarize
from ..runtime.bundle.vae import open_vae_file
from ..runtime.errors import AnvilError, BundleError
from ..runtime.vae.layout import DIRECTIONS
from . import folders, prompts
from .feedback import prompt_server


def register_routes() -> None:
    if (server := prompt_server()) is not None:
        server.routes.get("/anvil/summary")(_get_summary)
        server.routes.get("/anvil/status/{prompt_id}")(functools.partial(_get_status, server.prompt_queue))


async def _get_status(queue: Any, request: web.Request) -> web.Response:
    prompt_id = request.match_info["prompt_id"]
    if (status := prompts.status_of(queue, prompt_id)) is None:
        return web.json_response({"error": f"No prompt '{prompt_id}' is running or in the history."}, status=404)
    return web.json_response(status, headers={"Cache-Control": "no-store"})


async def _get_summary(request: web.Request) -> web.Response:
    """`name` is the value of the loader's input that `input` names."""
    # It reads the disk and may import TensorRT, and the event loop also carries progress and Cancel.
    summary = await asyncio.to_thread(_summary_of, request.query.get("input", ""), request.query.get("name", ""))
    return web.json_response(dataclasses.asdict(summary), headers={"Cache-Control": "no-store"})


def _summary_of(input_name: str, name: str) -> Summary:
    """A file that is missing, damaged or another loader's has a reason and no rows."""
    try:
        if input_name in DIRECTIONS:
            return _summarize(_vae_path(input_name, name))
        return _model_summary(folders.engine_path(name))
    except AnvilError as error:
        return Summary({}, False, str(error))
    except OSError as error:
        return Summary({}, False, f"Could not read '{name}': {error.strerror}. Choose an engine from the list.")


def _summarize(path: Path) -> Summary:
    return summarize(path, comfy.model_management.get_torch_device(), folders.cache())


def _model_summary(path: Path) -> Summary:
    summary, config = _summarize(path), open_bundle(path).manifest.model.get("config")
    if summary.runs_here and not any(config == known.__name__ for known in comfy.supported_models.models):
        return Summary(summary.rows, False, "This ComfyUI does not have that kind of model. Update ComfyUI.")
    return summary


def _vae_path(direction: str, names: str) -> Path:
    """AnvilExportVAE's output has a line for each direction."""
    for name in names.splitlines():
        file = open_vae_file(folders.engine_path(name, direction))
        if file.layout.direction == direction:
            return file.path
    raise BundleError(f"{names!r} holds no {direction}. Choose one from the list.")
