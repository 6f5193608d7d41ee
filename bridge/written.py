"""Notices when an exported file is deleted or changed, so that ComfyUI does not answer from its cache with its name."""

from pathlib import Path

from ..runtime.files import Stamp, stamp_of

_written: dict[Path, Stamp] = {}
_lost = 0


def remember_export(path: Path) -> None:
    _written[path] = stamp_of(path)


def lost_exports() -> int:
    """How many of this process's exports have been deleted or changed so far."""
    global _lost
    for path in [path for path, stamp in _written.items() if not path.exists() or stamp_of(path) != stamp]:
        del _written[path]
        _lost += 1
    return _lost
