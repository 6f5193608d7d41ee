"""Put this copy of the pack into a ComfyUI's custom_nodes, as a link that follows pip's upgrades."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from ..runtime.errors import AnvilError
from .comfyui import FOLDER_NAME, PACK, find_comfyui
from .host import add_folder_arguments
from .reply import Reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", action="store_true", help="take the link away again")
    add_folder_arguments(parser, models=False)


def run(options: argparse.Namespace) -> Reply:
    custom_nodes = (options.base_directory or find_comfyui(options.comfyui)).absolute() / "custom_nodes"
    if not custom_nodes.is_dir():
        raise AnvilError(f"There is no folder {custom_nodes}. Check the path, or make that folder.")
    link = custom_nodes / FOLDER_NAME
    if os.path.lexists(link) and not _is_link(link):
        raise AnvilError(f"{link} is not a link, so it was left alone. Keep using it, or move it away and try again.")
    return _remove(link) if options.remove else _create(link)


def copies_in(custom_nodes: Path) -> list[Path]:
    """The copies of this pack that ComfyUI would load, whatever their folders are called."""
    return sorted(
        project.parent
        for project in custom_nodes.glob("*/pyproject.toml")
        if project.parent.suffix != ".disabled" and b'name = "comfyui-tensorrt-anvil"' in project.read_bytes()
    )


def _create(link: Path) -> Reply:
    if others := [copy for copy in copies_in(link.parent) if copy != link or copy.resolve() != PACK]:
        raise AnvilError(
            f"ComfyUI has the pack already, in {others[0]}, and would load it twice. "
            "Keep using that copy, or move it away and try again."
        )
    changed = link.resolve() != PACK
    if changed:
        _unlink(link)
        try:
            _make_link(link)
        except OSError as error:
            raise AnvilError(f"Could not make the link {link}: {error}. Copy {PACK} to that name instead.") from error
    text = f"Linked {link} to {PACK}. Restart ComfyUI." if changed else f"{link} is linked to {PACK} already."
    if importlib.util.find_spec("torch") is None:
        text += f"\n{sys.executable} has no PyTorch, so it is not ComfyUI's Python. Install the pack with that one."
    return Reply({"link": link, "target": PACK, "changed": changed}, text)


def _remove(link: Path) -> Reply:
    changed = os.path.lexists(link)
    _unlink(link)
    return Reply({"link": link, "changed": changed}, f"Removed {link}." if changed else f"There is no {link}.")


def _make_link(link: Path) -> None:
    if sys.platform == "win32":
        import _winapi

        # A symbolic link would need administrator rights.
        _winapi.CreateJunction(str(PACK), str(link))
    else:
        link.symlink_to(PACK, target_is_directory=True)


def _is_link(path: Path) -> bool:
    """Unlike is_symlink(), this knows a junction."""
    try:
        return bool(os.readlink(path))
    except (OSError, ValueError):
        return False


def _unlink(link: Path) -> None:
    # On Windows too this removes a link to a folder, and not what is in the folder.
    link.unlink(missing_ok=True)
