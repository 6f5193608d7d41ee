"""The file under every bundle: safetensors, with a versioned JSON manifest. docs/contributing describes it."""

import contextlib
import json
import mmap
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import blake3
import safetensors
import safetensors.torch
import torch

from ..cache import DiskCache
from ..dtypes import dtype_name
from ..errors import AnvilError, BundleError, DamagedError, ShortageError
from ..files import Stamp, stamp_of, written_whole
from ..wording import size_text
from .tensor_file import Header, map_read_only, read_header

FORMAT = 2
MODEL, VAE = "model", "vae"
_LOADERS = {MODEL: "a model's engine. Load it with AnvilLoad", VAE: "a VAE's engine. Load it with AnvilLoadVAE"}
_MANIFEST_KEY, _CHECKSUM_KEY = "anvil", "anvil_checksum"

T = TypeVar("T")
Tensors = Mapping[str, torch.Tensor]
Sections = Mapping[str, Tensors]
Check = Callable[[Tensors], None]


class Container:
    """Opening reads only the header. The bytes are checked when a section is first read, and again if they change."""

    def __init__(self, path: Path, cache: DiskCache | None = None) -> None:
        """`cache` remembers the check for later processes."""
        self.path, self._cache = path, cache
        with _reading(path) as file:
            self._header = _header_of(file, path)
        self._manifest = _manifest(self._header, path)
        self.kind: str = self._manifest["kind"]
        self.identity = self._manifest.get("identity")
        self.has_checksum = _CHECKSUM_KEY in self._header.metadata
        self._checked: Stamp | None = None
        self._map: Callable[[], mmap.mmap | None] = lambda: None  # weak, as Windows cannot delete a mapped file

    def manifest(self, kind: str, parse: Callable[[dict[str, Any]], T]) -> T:
        if self.kind != kind:
            raise BundleError(f"{self.path} is {_LOADERS[self.kind]}.")
        try:
            return parse(self._manifest)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, AnvilError) as error:
            raise damaged(self.path, f"its manifest is invalid: {error!r:.200}") from error

    def section(self, section: str, check_old: Check | None = None, writable: bool = False) -> dict[str, torch.Tensor]:
        """Views of the file. Whatever must outlast a change to it has to be copied."""
        mapped, prefix = self.check(check_old), f"{section}/"
        if writable:  # copy-on-write, which Windows charges to commit in full
            with _reading(self.path) as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        entries = (item for item in self._header.entries.items() if item[0].startswith(prefix))
        return {name.removeprefix(prefix): entry.tensor_in(mapped) for name, entry in entries}

    def check(self, check_old: Check | None = None) -> mmap.mmap:
        """`check_old` is for a file without a checksum."""
        with _reading(self.path) as file:
            stamp = stamp_of(self.path)
            if stamp == self._checked and (mapped := self._map()) is not None:
                return mapped
            if stamp != self._checked and _header_of(file, self.path) != self._header:
                raise self._replaced()
            mapped = map_read_only(file)
        if stamp != self._checked and not (self._cache and self._cache.was_checked(self.path, stamp)):
            metadata = self._header.metadata
            tensors = {name: entry.tensor_in(mapped) for name, entry in self._header.entries.items()}
            if self.has_checksum and _checksum(metadata[_MANIFEST_KEY], tensors) != metadata[_CHECKSUM_KEY]:
                raise damaged(self.path, "its bytes do not match its checksum")
            if not self.has_checksum and check_old:
                check_old(tensors)
            if self._cache:
                self._cache.note_checked(self.path, stamp)
        self._checked, self._map = stamp, weakref.ref(mapped)
        return mapped

    def is_unchanged(self) -> bool:
        """Since a section was last read."""
        try:
            return stamp_of(self.path) == self._checked
        except OSError:
            return False

    def require_unchanged(self) -> None:
        if not self.is_unchanged():
            raise self._replaced()

    def _replaced(self) -> BundleError:
        return BundleError(f"{self.path} was replaced while in use. Queue the prompt again.")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """For code that acts on a file's values, and that may fail in any way if they are wrong."""
    try:
        yield
    except AnvilError:
        raise
    except Exception as error:
        raise damaged(path, f"{type(error).__name__}: {error!s:.200}") from error


def typed(data: Mapping[str, Any], types: Mapping[str, type]) -> dict[str, Any]:
    """The named fields of a manifest, each checked to be of its type."""
    for name, expected in types.items():
        if type(data[name]) is not expected and (expected, type(data[name])) != (float, int):
            raise TypeError(f"{name} is {data[name]!r:.40}, not a {expected.__name__}")
    return {name: float(data[name]) if expected is float else data[name] for name, expected in types.items()}


def within(name: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is {value!r:.40}, not a whole number from {least} to {most}")
    return value


def write_container(path: Path, kind: str, manifest: Mapping[str, Any], sections: Sections) -> None:
    tensors, seen = {}, set()
    for section, members in sections.items():
        for name, tensor in members.items():
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses two names for one piece of memory.
            tensors[f"{section}/{name}"] = tensor.clone() if tensor.data_ptr() in seen else tensor
            seen.add(tensor.data_ptr())
    text = json.dumps({"format": FORMAT, "kind": kind, **manifest}, separators=(",", ":"))
    try:
        with written_whole(path) as partial:
            safetensors.torch.save_file(
                tensors, partial, {_MANIFEST_KEY: text, _CHECKSUM_KEY: _checksum(text, tensors)}
            )
    except (OSError, safetensors.SafetensorError) as error:
        raise unwritable(path, sum(tensor.nbytes for tensor in tensors.values()), error) from error


def unreadable(path: Path, error: Exception) -> BundleError:
    return BundleError(f"Could not read {path}: {error}. Restore the file, or export again.")


def unwritable(path: Path, size_bytes: int, error: Exception) -> ShortageError:
    return ShortageError(
        f"Could not write {path} ({size_text(size_bytes)}): {error}. Free some space or make the folder writable."
    )


def damaged(path: Path, reason: str) -> DamagedError:
    return DamagedError(f"{path} is damaged or is not an Anvil bundle ({reason}). Copy it again, or export again.")


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(manifest: str, tensors: Tensors) -> str:
    hasher = blake3.blake3(manifest.encode(errors="replace"), max_threads=blake3.blake3.AUTO)
    for name, tensor in sorted(tensors.items()):
        hasher.update(json.dumps([name, dtype_name(tensor.dtype), list(tensor.shape)]).encode())
        hasher.update(bytes_of(tensor))
    return str(hasher.hexdigest())


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from error


def _header_of(file: BinaryIO, path: Path) -> Header:
    try:
        return read_header(file)
    except ValueError as error:
        raise damaged(path, str(error)) from error


def _manifest(header: Header, path: Path) -> dict[str, Any]:
    text = header.metadata.get(_MANIFEST_KEY)
    if text is None:
        raise damaged(path, "it has no manifest")
    try:
        data: dict[str, Any] = json.loads(text)
        if typed(data, {"format": int})["format"] <= FORMAT:
            if data["kind"] not in _LOADERS:
                raise ValueError(f"its kind is {data['kind']!r:.40}")
            return data
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, f"its manifest is invalid: {error!r:.200}") from error
    raise BundleError(
        f"{path} has format {data['format']!r:.20}, and this release reads up to {FORMAT}. Update the pack."
    )
