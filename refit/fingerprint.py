"""Recognising checkpoint files by their content."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 32, 2**15


def file_fingerprint(path: Path) -> str:
    """The size and samples from across the file: enough to find it. Each weight's digest then proves it."""
    size = path.stat().st_size
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size}:{digest.hexdigest()[:16]}"


def files_with_fingerprint(paths: Iterable[Path], fingerprint: str) -> Iterator[Path]:
    for path in paths:
        try:
            found = fingerprint.startswith(f"{path.stat().st_size}:") and file_fingerprint(path) == fingerprint
        except OSError:
            continue
        if found:
            yield path
