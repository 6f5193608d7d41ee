"""A folder of files that can be made again, with a size cap, shared between processes."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from .errors import AnvilError
from .files import written_whole

logger = logging.getLogger(__name__)

LIVE_SUFFIX = ".live"  # of an engine that an Accelerate node built
# Only these are ever deleted, in case the folder holds something of the user's.
CACHED_SUFFIXES = (".graph", LIVE_SUFFIX, ".kernels", ".timings")


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    max_bytes: int

    def read(self, name: str) -> bytes | None:
        try:
            data = (self.folder / name).read_bytes()
        except OSError:
            return None
        self.mark_used(self.folder / name)
        return data

    def write(self, name: str, data: bytes | memoryview) -> None:
        """Store `data` if the disk allows. Losing it costs time, never a result."""
        try:
            with written_whole(self.folder / name) as partial:
                partial.write_bytes(data)
        except OSError as error:
            logger.warning("TensorRT Anvil could not cache %s, so the next start will be slower: %s", name, error)
        else:
            self.trim(keep=self.folder / name)

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(path)

    def entries(self) -> list[Entry]:
        """The least recently used first."""
        found = []
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            # Another process may delete a file at any moment.
            with contextlib.suppress(OSError):
                if path.is_file() and path.suffix in CACHED_SUFFIXES:
                    status = path.stat()
                    found.append(Entry(status.st_mtime, status.st_size, path))
        return sorted(found)

    def trim(self, keep: Path | None = None) -> None:
        """Delete the least recently used files until the rest fit under the cap."""
        entries = self.entries()
        excess = sum(entry.size for entry in entries) - self.max_bytes
        for _, size, path in entries:
            if (excess > 0 or not size) and path != keep:
                # Windows refuses while another process has it open.
                with contextlib.suppress(OSError):
                    path.unlink()
                    excess -= size

    @contextlib.contextmanager
    def building(self, name: str, while_waiting: Callable[[], None]) -> Iterator[None]:
        """Be the only process that builds `name`. The system frees the lock if its holder is killed."""
        lock = filelock.FileLock(self.folder / f"{name}.lock")
        while True:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock.acquire(timeout=0.25)
                break
            except filelock.Timeout:
                while_waiting()
            except OSError as error:
                raise AnvilError(
                    f"Cannot write to the cache in {self.folder}: {error}. "
                    "Make it writable, or set ANVIL_CACHE_DIR to another folder."
                ) from error
        try:
            yield
        finally:
            lock.release()
