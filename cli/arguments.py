"""Types of argument that several subcommands take."""

import argparse
from pathlib import Path

from ..runtime.errors import AnvilError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def require_checkpoint(path: Path) -> None:
    if not path.is_file():
        raise AnvilError(f"There is no file {path.absolute()}. Give the path of a checkpoint.")
