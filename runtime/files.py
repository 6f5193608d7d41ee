"""Writing a file whole or not at all, even if the process is killed."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

# Narrow, because browsers give unfinished downloads this suffix too.
_TEMPORARY_FOLDERS = "[0-9a-f]" * 12 + ".partial"

Stamp = tuple[int, ...]


def stamp_of(path: Path) -> Stamp:
    """Changes whenever the file is written or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` only if the block succeeds."""
    with temporary_folder_in(path.parent) as temporary_folder:
        partial = temporary_folder / "file"
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        # Or a power cut could leave the new name on a file of zeros.
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        # safetensors makes its file private, which would hide it from other users' ComfyUI.
        with contextlib.suppress(OSError):
            partial.chmod(mode)
        os.replace(partial, path)


def try_writing(path: Path) -> None:
    """Raise the OSError that the folder's permissions or the length of the path would cause later."""
    with temporary_folder_in(path.parent) as temporary_folder:
        (temporary_folder / "file").touch()
        as_long = path.with_name(f"{path.name[:-7]}~{temporary_folder.name[:6]}")
        as_long.touch()
        as_long.unlink()


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers have left. A writer that is alive holds its lock."""
    with contextlib.suppress(OSError):
        for temporary_folder in list(folder.glob(_TEMPORARY_FOLDERS)):
            # filelock's Timeout is an OSError. It raises the other where the file system has no locks.
            with contextlib.suppress(OSError, NotImplementedError), _locked(temporary_folder):
                shutil.rmtree(temporary_folder)


@contextlib.contextmanager
def temporary_folder_in(folder: Path) -> Iterator[Path]:
    """A temporary folder, which `remove_abandoned` deletes if this process is killed.

    Even one file needs a folder, as safetensors writes under yet another name beside the one that it is given.
    """
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    temporary_folder = folder / f"{uuid.uuid4().hex[:12]}.partial"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(NotImplementedError):
            stack.enter_context(_locked(temporary_folder))
        temporary_folder.mkdir()
        stack.callback(shutil.rmtree, temporary_folder, ignore_errors=True)
        yield temporary_folder


@contextlib.contextmanager
def _locked(temporary_folder: Path) -> Iterator[None]:
    lock = temporary_folder.with_suffix(".lock")
    with filelock.FileLock(lock, timeout=0):
        try:
            yield
        finally:
            # Its name is never used again. Windows refuses, and there filelock deletes it.
            with contextlib.suppress(OSError):
                lock.unlink()
