"""Notices when an exported file is deleted, so that ComfyUI does not answer from its cache with its name."""

from pathlib import Path

_written: set[Path] = set()
_deleted = 0


def remember_export(path: Path) -> None:
    _written.add(path)


def deleted_exports() -> int:
    """How many of this process's exports have been deleted so far."""
    global _deleted
    gone = {path for path in _written if not path.exists()}
    _written.difference_update(gone)
    _deleted += len(gone)
    return _deleted
