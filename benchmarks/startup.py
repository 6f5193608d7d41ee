"""What loading the pack adds to ComfyUI's start, in seconds and in modules."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..cli.comfyui import FOLDER_NAME, command_calling, copy_pack, find_comfyui, import_comfyui


def startup_figures(runs: int, comfyui: Path) -> dict[str, float]:
    """The first start compiles the pack's bytecode."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base:
        first, *later = (start(Path(base), comfyui=comfyui) for _ in range(runs + 1))
    medians = {name: statistics.median(each[name] for each in later) for name in ("seconds", "comfyui_seconds")}
    return {**medians, "first_seconds": first["seconds"]}


def start(base: Path, environment: Mapping[str, str] | None = None, comfyui: Path | None = None) -> dict[str, Any]:
    """Load ComfyUI and then the pack in a new process."""
    if not (pack := base / "custom_nodes" / FOLDER_NAME).exists():
        copy_pack(pack)
    command = command_calling("benchmarks.startup.load_here", base, find_comfyui(comfyui))
    variables = {**os.environ, **(environment or {})}
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
    if result.returncode:
        raise RuntimeError(f"ComfyUI did not load the pack:\n{result.stderr[-4000:]}")
    return dict(json.loads(result.stdout.splitlines()[-1]))


def load_here(base: str, comfyui: str) -> None:
    started = time.perf_counter()
    import_comfyui(Path(base), cpu=True, comfyui=Path(comfyui))
    # In main.py's order: `nodes` puts a folder on sys.path whose `utils` would hide this one.
    __import__("utils.extra_config")
    import nodes
    import server

    loop = asyncio.new_event_loop()
    (Path(base) / "user").mkdir(exist_ok=True)
    server.args.front_end_root = str(Path(base) / "user")
    server.PromptServer(loop)
    loop.run_until_complete(nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False))
    modules, node_ids, pack = set(sys.modules), set(nodes.NODE_CLASS_MAPPINGS), Path(base, "custom_nodes", FOLDER_NAME)
    sys.dont_write_bytecode = False
    ready, busy = time.perf_counter(), time.process_time()
    if not loop.run_until_complete(nodes.load_custom_node(str(pack), node_ids)):
        sys.exit(1)
    times = {"seconds": time.perf_counter() - ready, "cpu_seconds": time.process_time() - busy}
    added = sorted(set(nodes.NODE_CLASS_MAPPINGS) - node_ids)
    own = nodes.NODE_CLASS_MAPPINGS["AnvilLoad"].__module__.partition(".")[0]
    imported = sorted(name for name in set(sys.modules) - modules if not name.startswith(own))
    print(json.dumps({**times, "comfyui_seconds": ready - started, "nodes": added, "imported": imported}))
