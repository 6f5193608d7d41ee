"""A folder of files that can be made again, with a size cap, shared between processes."""

import contextlib
import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from .files import Stamp, remove_abandoned, written_whole

logger = logging.getLogger(__name__)

LIVE_SUFFIX = ".live"  # of an engine that AnvilAccelerateVAE built
# Only files that are named as the pack names them are ever deleted, in case the folder holds something of the user's.
_OWN_NAME = re.compile(
    r"""[0-9a-f]{20}\.(graph|plan|kernels|timings|checked)
    | (vae|[0-9a-f]{20})-[0-9a-f]{20}\.live  # a VAE's, or an earlier release's model
    | .+_[\d-]+x[\d-]+_[0-9a-f]{8}(_\d+)?\.live  # an earlier release's FP8 engine""",
    re.VERBOSE,
)
_CHECK_BYTES = 4
_BYTES = "bytes"  # the check of a file against its checksum


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def _record_name(path: Path, check: str) -> str:
    return f"{key_of(path.absolute(), check)}.checked"


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECK_BYTES, "little")


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    max_bytes: int

    def read(self, name: str) -> bytes | None:
        """What `write` stored, unless it is gone or damaged."""
        try:
            stored = (self.folder / name).read_bytes()
        except OSError:
            return None
        data = stored[:-_CHECK_BYTES]
        if stored[-_CHECK_BYTES:] != _checksum(data):
            logger.warning("TensorRT Anvil: %s is damaged, so it is made again.", self.folder / name)
            return None
        self.mark_used(self.folder / name)
        return data

    def write(self, name: str, data: bytes | memoryview) -> None:
        """Store `data` if the disk allows. Losing it costs time, never a result."""
        try:
            with written_whole(self.folder / name) as partial, partial.open("wb") as file:
                file.writelines((data, _checksum(data)))
        except OSError as error:
            logger.warning("TensorRT Anvil could not cache %s, so the next start will be slower: %s", name, error)
        else:
            self.trim(keep=self.folder / name)

    def was_checked(self, path: Path, stamp: Stamp, check: str = _BYTES) -> bool:
        return self.read(_record_name(path, check)) == repr(stamp).encode()

    def note_checked(self, path: Path, stamp: Stamp, check: str = _BYTES) -> None:
        self.write(_record_name(path, check), repr(stamp).encode())

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._clock_of(path))

    def _clock_of(self, path: Path) -> Path:
        """The file whose time says when `path` was last used. An engine's own times vouch for its bytes."""
        record = self.folder / _record_name(path, _BYTES)
        return record if path.suffix == LIVE_SUFFIX and record.exists() else path

    def entries(self) -> list[Entry]:
        """The least recently used first."""
        found = []
        for path in self.folder.glob("*") if os.path.isdir(self.folder) else ():
            # Another process may delete a file at any moment.
            with contextlib.suppress(OSError):
                if path.is_file() and _OWN_NAME.fullmatch(path.name):
                    found.append(Entry(self._clock_of(path).stat().st_mtime, path.stat().st_size, path))
        return sorted(found)

    def trim(self, keep: Path | None = None) -> None:
        """Delete the least recently used files until the rest fit under the cap."""
        remove_abandoned(self.folder)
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
            except (OSError, NotImplementedError) as error:
                # The lock only saves time, and what is in a read-only folder must stay usable.
                logger.debug("Going on without a lock in %s: %s", self.folder, error)
                break
        try:
            yield
        finally:
            lock.release()
