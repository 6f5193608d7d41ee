"""A real ComfyUI server on the loopback address, with this pack installed, driven through its prompt queue."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import safetensors.torch
import torch

from ..cli.comfyui import FOLDER_NAME, PACK, copy_pack, find_comfyui, this_python

Prompt = dict[str, dict[str, Any]]


@dataclass
class Outcome:
    prompt_id: str = ""
    status: str = ""  # success, error or interrupted
    error: str = ""
    outputs: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # by node
    texts: dict[str, list[str]] = field(default_factory=dict)
    progress: dict[str, list[int]] = field(default_factory=dict)
    records: dict[str, dict[str, Any]] = field(default_factory=dict)  # each node's last status


class Server:
    def __init__(self, base: Path, port: int, process: subprocess.Popen[bytes]) -> None:
        self.base, self.process = base, process
        self._address = f"127.0.0.1:{port}"

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def request(self, route: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{self._address}{route}", data, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"ComfyUI refused {route}: {error.read().decode()}") from error

    def run(self, prompt: Prompt) -> Outcome:
        outcome = self.attempt(prompt)
        if outcome.status != "success":
            raise RuntimeError(f"The prompt failed: {outcome.error}\n{self.log()[-4000:]}")
        return outcome

    def attempt(self, prompt: Prompt, on_progress: Callable[[str, int], None] | None = None) -> Outcome:
        return asyncio.run(self._follow(prompt, on_progress))

    def latent(self, outcome: Outcome, node: str = "save") -> torch.Tensor:
        (file,) = outcome.outputs[node]["latents"]
        path = self.base / "output" / file["subfolder"] / file["filename"]
        return safetensors.torch.load(path.read_bytes())["latent_tensor"]

    async def _follow(self, prompt: Prompt, on_progress: Callable[[str, int], None] | None) -> Outcome:
        client, outcome = uuid.uuid4().hex, Outcome()
        running: tuple[str, float] | None = None
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"ws://{self._address}/ws?clientId={client}") as events,
        ):
            outcome.prompt_id = self.request("/prompt", {"prompt": prompt, "client_id": client})["prompt_id"]
            async for message in events:
                if message.type == aiohttp.WSMsgType.BINARY:
                    continue
                event = message.json()
                kind, data = event["type"], event["data"]
                if data.get("prompt_id") != outcome.prompt_id:
                    continue
                if kind == "progress":
                    outcome.progress.setdefault(data["node"], []).append(data["value"])
                    if on_progress is not None:
                        on_progress(data["node"], data["value"])
                elif kind == "anvil.status":
                    outcome.records[data["node"]] = data
                    outcome.texts.setdefault(data["node"], []).append(" ".join([data["headline"], *data["notes"]]))
                elif kind in ("execution_success", "execution_error", "execution_interrupted"):
                    outcome.status, outcome.error = kind.removeprefix("execution_"), data.get("exception_message", "")
                elif kind == "executing":
                    if running is not None:
                        outcome.seconds[running[0]] = time.perf_counter() - running[1]
                    if data["node"] is None:
                        outcome.outputs = self.request(f"/history/{outcome.prompt_id}")[outcome.prompt_id]["outputs"]
                        return outcome
                    running = (data["node"], time.perf_counter())
        raise RuntimeError(f"ComfyUI stopped during the prompt:\n{self.log()[-4000:]}")


@contextlib.contextmanager
def running_server(
    base: Path,
    flags: Sequence[str] = (),
    *,
    comfyui: Path | None = None,
    environment: Mapping[str, str] | None = None,
    installs_pack: bool = True,
) -> Iterator[Server]:
    """No flag here touches memory or attention, so ComfyUI computes as it does by default."""
    if installs_pack:
        copy_pack(base / "custom_nodes" / FOLDER_NAME)
    shutil.copytree(PACK / "benchmarks" / "stand_ins", base / "custom_nodes" / "stand_ins", dirs_exist_ok=True)
    (base / "user").mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *this_python(),
        str((comfyui or find_comfyui()) / "main.py"),
        "--listen",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:", "--disable-api-nodes", *flags]
    if importlib.util.find_spec("comfyui_frontend_package") is None:
        command += ["--front-end-root", str(base / "user")]
    with (base / "server.log").open("wb") as log:
        variables = {**os.environ, **(environment or {})}
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=base, env=variables)
    try:
        server = Server(base, port, process)
        _wait_until_ready(server)
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_until_ready(server: Server, seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            server.request("/queue")
            return
        except OSError:
            time.sleep(0.25)
    raise RuntimeError(f"ComfyUI did not start:\n{server.log()[-4000:]}")
