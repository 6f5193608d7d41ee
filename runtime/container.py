"""The file under every bundle: safetensors, with a versioned JSON manifest. docs/bundle.md has the format."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch

from .errors import AnvilError, BundleError, ShortageError
from .files import written_whole

FORMAT = 1
MODEL, VAE = "model", "vae"
_LOADERS = {MODEL: "a model's engine. Load it with AnvilLoad", VAE: "a VAE's engine. Load it with AnvilLoadVAE"}
_MANIFEST_KEY = "anvil"
_MAX_HEADER_BYTES = 16 * 2**20

T = TypeVar("T")
Sections = Mapping[str, Mapping[str, torch.Tensor]]


def kind_of(path: Path) -> str:
    with _open(path) as file:
        return str(_manifest(file, path)["kind"])


def read_manifest(path: Path, kind: str, parse: Callable[[dict[str, Any]], T]) -> T:
    with _open(path) as file:
        data = _manifest(file, path)
    if data["kind"] != kind:
        raise BundleError(f"{path} is {_LOADERS[data['kind']]}.")
    try:
        return parse(data)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, AnvilError) as error:
        raise damaged(path, f"its manifest is invalid: {error!r:.200}") from error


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


def read_section(path: Path, section: str, identity: str) -> dict[str, torch.Tensor]:
    """One section's tensors, mapped from the file rather than copied."""
    prefix = f"{section}/"
    with _open(path) as file:
        if _manifest(file, path).get("identity") != identity:
            raise BundleError(f"{path} was replaced while in use. Queue the prompt again.")
        names = file.keys()
        with blaming(path):
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}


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
            safetensors.torch.save_file(tensors, partial, {_MANIFEST_KEY: text})
    except (OSError, safetensors.SafetensorError) as error:
        raise unwritable(path, sum(tensor.nbytes for tensor in tensors.values()), error) from error


def unreadable(path: Path, error: Exception) -> BundleError:
    return BundleError(f"Could not read {path}: {error}. Restore the file, or export again.")


def unwritable(path: Path, size_bytes: int, error: Exception) -> ShortageError:
    return ShortageError(
        f"Could not write {path} ({size_bytes / 1e9:.2f} GB): {error}. Free some space or make the folder writable."
    )


def damaged(path: Path, reason: str) -> BundleError:
    return BundleError(f"{path} is damaged or is not an Anvil bundle ({reason}). Copy it again, or export again.")


def _open(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if not start:
            raise damaged(path, "it is empty")
        header_bytes = int.from_bytes(start, "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged(path, f"its header claims {header_bytes} bytes")
        return safetensors.safe_open(path, framework="pt")
    except AnvilError:
        raise
    except safetensors.SafetensorError as error:
        raise damaged(path, f"{error!s:.200}") from error
    except (OSError, RuntimeError, MemoryError, UnicodeError) as error:  # PyTorch maps the file
        raise unreadable(path, error) from error


def _manifest(file: Any, path: Path) -> dict[str, Any]:
    text = (file.metadata() or {}).get(_MANIFEST_KEY)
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
