"""What a subcommand hands back: one result, as data and as text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

DONE, FAILED, CANNOT_RUN_HERE, INTERRUPTED = 0, 1, 3, 130


class Reply(NamedTuple):
    data: dict[str, Any]
    text: str
    status: int = DONE


def labelled(rows: Mapping[str, str]) -> str:
    """Values may come from a file, so they do not get to send control codes to the terminal."""
    width = max(map(len, rows), default=0)
    lines = (f"{label:<{width}}  {value}" for label, value in rows.items())
    return "\n".join("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) for line in lines)
