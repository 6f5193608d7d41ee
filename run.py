"""Runs the demo, the tests, the linters or the benchmark, in a virtual environment that it sets up in .venv.

`run.py trt-anvil` is that command for a copy that pip has not installed. It uses this Python as it is, as every
command does in the published pack, which has no set-up.
"""

import argparse
import importlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGE = "comfyui_tensorrt_anvil"
SET_UP, NEWER = ROOT / ".ci" / "set_up.py", ROOT / ".venv" / "newer"
SOURCE = (
    "__init__.py",
    "run.py",
    "nodes",
    "compat",
    "bridge",
    "export",
    "refit",
    "arch",
    "runtime",
    "benchmarks",
    "cli",
)


def import_pack() -> None:
    """Import this folder by the package's name. On sys.path, its `nodes` would hide ComfyUI's."""
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    if PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(PACKAGE, ROOT / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACKAGE])


def set_up() -> Path:
    steps = runpy.run_path(str(SET_UP))
    comfyui = importlib.import_module(f"{PACKAGE}.cli.comfyui").find_comfyui(unpack=steps["unpack_comfyui"])
    return Path(steps["install"](comfyui, NEWER))


def test(arguments: list[str]) -> int:
    """ComfyUI picks its device once per process, so the GPU tests get a run of their own."""
    import psutil
    import torch

    def pytest(*options: str, **variables: str) -> int:
        return subprocess.call([sys.executable, "-m", "pytest", *options], cwd=ROOT, env=os.environ | variables)

    # Each worker is a ComfyUI that builds engines, which takes about 4 GB of RAM.
    workers = ["-n", str(max(1, min(os.cpu_count() or 1, psutil.virtual_memory().total // 2**32 - 1, 14)))]
    if set(arguments) - {"--full"}:
        return pytest(*arguments)
    status = pytest(*workers, *arguments)
    if not status and NEWER.is_dir():
        again = ("--cards", "-k", "rtx_cards or test_kitchen.py")
        status = pytest(*workers, *again, *arguments, PYTHONPATH=str(NEWER))
    return status or (pytest("-m", "gpu", *workers, *arguments) if torch.cuda.is_available() else 0)


def lint(arguments: list[str]) -> int:
    status = subprocess.call([sys.executable, "-m", "ruff", "check", *arguments], cwd=ROOT)
    status |= subprocess.call([sys.executable, "-m", "ruff", "format", "--check"], cwd=ROOT)
    # mypy takes a package's name from its folder, so it gets a copy under the import name.
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary) / PACKAGE
        shutil.copytree(
            ROOT, copy, ignore=lambda folder, names: set(names) - set(SOURCE) if Path(folder) == ROOT else ()
        )
        shutil.copy(SET_UP, copy)
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        return status | subprocess.call([sys.executable, "-m", "mypy", *options, PACKAGE], cwd=temporary)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-setup", action="store_true", help="use this Python as it is")
    parser.add_argument("command", choices=["test", "lint", "bench", "demo", "trt-anvil"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the command: try `demo --help`")
    options = parser.parse_args()
    import_pack()
    if SET_UP.exists() and not options.no_setup and options.command != "trt-anvil":
        try:
            python = set_up()
        except subprocess.CalledProcessError:
            print("Set-up failed; pip's message is above. Run the command again to resume.", file=sys.stderr)
            return 1
        return subprocess.call([python, ROOT / "run.py", "--no-setup", options.command, *options.arguments])
    if options.command in ("bench", "trt-anvil"):
        subcommand = ["bench"] if options.command == "bench" else []
        return int(importlib.import_module(f"{PACKAGE}.cli").main([*subcommand, *options.arguments]))
    if options.command == "demo":
        return int(importlib.import_module(f"{PACKAGE}.benchmarks.demo").main(options.arguments))
    return {"test": test, "lint": lint}[options.command](options.arguments)


if __name__ == "__main__":
    sys.exit(main())
