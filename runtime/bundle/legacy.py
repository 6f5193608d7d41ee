"""Reads the earlier packs' files: a bare TensorRT plan, and Reforge's bundle.

A Reforge bundle has no magic number, and is read from its end:

    repeated:  payload | payload length (u64 LE) | type (u8)
    then:      metadata JSON, possibly empty | metadata length (u64 LE)
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ..errors import BundleError
from .container import unreadable
from .tensor_file import Entry, map_read_only

_BUNDLE_SUFFIXES = (".bundle", ".onnx_and_engine")
SUFFIXES = (".engine", *_BUNDLE_SUFFIXES)

_PLAN, _ONNX, _WEIGHT_MAP = 1, 2, 3
_LENGTH_BYTES, _TRAILER_BYTES = 8, 9
_MAX_JSON_BYTES = 16 * 2**20
_MAX_ONNX_BYTES = 2**31 - 1  # protobuf's own limit
_MAX_ENTRIES = 64  # Reforge writes three at most
_MAX_RANK, _MAX_LENGTH = 8, 2**31


class Span(NamedTuple):
    start: int
    length: int


class MappedWeight(NamedTuple):
    plan_name: str
    shape: tuple[int, ...]  # as the plan has it
    transposed: bool


@dataclass(frozen=True)
class LegacyFile:
    path: Path
    stamp: tuple[int, int]  # the size and time that the spans hold for
    plan: Span
    adapter: Span | None = None  # Anima's text adapter, in ONNX
    weight_map: dict[str, MappedWeight] = field(default_factory=dict)  # by ComfyUI's key
    source_model: str | None = None  # a path on the machine that exported

    def read(self, span: Span) -> torch.Tensor:
        """Bytes that are mapped from the file rather than copied."""
        with _reading(self.path) as file:
            if _stamp(file) != self.stamp:
                raise BundleError(f"{self.path} was replaced while in use. Queue the prompt again.")
            return Entry(span.start, torch.uint8, (span.length,)).tensor_in(map_read_only(file))


def starts_as_anvil_bundle(path: Path) -> bool:
    """By content, as the earlier packs' nodes write Anvil bundles under those packs' file names."""
    with _reading(path) as file:
        start = file.read(_LENGTH_BYTES + 1)
    return start[4:] == b"\0\0\0\0{" and not starts_as_plan(start)


def starts_as_plan(start: bytes) -> bool:
    """The letter before these three differs between flavours and versions."""
    return start[1:4] == b"trt"


def is_legacy_file(path: Path) -> bool:
    """Whether it is an earlier pack's file, as far as can be told without TensorRT."""
    try:
        if starts_as_anvil_bundle(path):
            return False
        file = open_legacy_file(path)
        return starts_as_plan(file.read(file.plan)[:4].numpy().tobytes())
    except BundleError:
        return False


def refuse_legacy_file(path: Path) -> None:
    if is_legacy_file(path):
        raise BundleError(
            f"{path.name} comes from an earlier TensorRT pack, and does not say which kind of model it is. "
            "Load it with TensorRTLoader or TensorRTLoaderNode, or export the model again with AnvilExport."
        )


def open_legacy_file(path: Path) -> LegacyFile:
    """Reads the lengths and the JSON, and none of the plan."""
    with _reading(path) as file:
        stamp = _stamp(file)
        size = stamp[0]
        if not size:
            raise BundleError(f"{path} is empty. Copy it again, or export again.")
        if not path.name.lower().endswith(_BUNDLE_SUFFIXES):
            return LegacyFile(path, stamp, Span(0, size))
        try:
            return _parse_bundle(file, path, stamp)
        except (ValueError, RecursionError) as error:
            raise BundleError(
                f"{path} is damaged, or is neither an Anvil nor a Reforge bundle ({error}). "
                "Copy it again, or export again."
            ) from error


def _parse_bundle(file: BinaryIO, path: Path, stamp: tuple[int, int]) -> LegacyFile:
    metadata_span = _span_before(file, stamp[0], _LENGTH_BYTES, "its metadata")
    metadata = _json_object(file, metadata_span, "its metadata") if metadata_span.length else {}
    source_model = metadata.get("source_model")
    if not isinstance(source_model, str | None):
        raise ValueError("its source_model is not text")

    entries = _entries(file, metadata_span.start)
    plan, adapter = entries.get(_PLAN), entries.get(_ONNX)
    if plan is None or not plan.length:
        raise ValueError("it holds no engine")
    if adapter is not None and not 0 < adapter.length <= _MAX_ONNX_BYTES:
        raise ValueError(f"its ONNX model claims {adapter.length} bytes")
    tables = _json_object(file, entries[_WEIGHT_MAP], "its weight map") if _WEIGHT_MAP in entries else {}
    return LegacyFile(path, stamp, plan, adapter, _weight_map(tables), source_model)


def _entries(file: BinaryIO, end: int) -> dict[int, Span]:
    entries: dict[int, Span] = {}
    for _ in range(_MAX_ENTRIES):
        if not end:
            return entries
        span = _span_before(file, end, _TRAILER_BYTES, "an entry")
        (kind,) = _bytes(file, Span(end - 1, 1))
        if kind not in (_PLAN, _ONNX, _WEIGHT_MAP):
            raise ValueError(f"it has an entry of the unknown type {kind}")
        entries.setdefault(kind, span)  # the last in the file wins
        end = span.start
    raise ValueError(f"it has {_MAX_ENTRIES} entries or more")


def _span_before(file: BinaryIO, end: int, trailer_bytes: int, what: str) -> Span:
    """The payload of the trailer that ends at `end`."""
    room = end - trailer_bytes
    if room < 0:
        raise ValueError(f"the length of {what} is cut off")
    length = int.from_bytes(_bytes(file, Span(room, _LENGTH_BYTES)), "little")
    if length > room:
        raise ValueError(f"{what} claims {length} bytes, where there are {room}")
    return Span(room - length, length)


def _json_object(file: BinaryIO, span: Span, what: str) -> dict[str, Any]:
    if span.length > _MAX_JSON_BYTES:
        raise ValueError(f"{what} claims {span.length} bytes, and the limit is {_MAX_JSON_BYTES}")
    try:
        value = json.loads(_bytes(file, span).decode())
    except ValueError as error:
        raise ValueError(f"{what} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def _weight_map(tables: dict[str, Any]) -> dict[str, MappedWeight]:
    names, shapes = tables.get("weights_name", {}), tables.get("weights_shape", {})
    if not isinstance(names, dict) or not isinstance(shapes, dict):
        raise ValueError("its weight map does not hold two tables")
    weights = {}
    for key, name in names.items():
        match name, shapes.get(key):
            case str(), [list(shape), bool(transposed)] if _is_shape(shape) and name.isprintable():
                weights[key] = MappedWeight(name, tuple(shape), transposed)
            case _:
                raise ValueError(f"its weight map has no valid name and shape for {key!r:.100}")
    return weights


def _is_shape(shape: list[Any]) -> bool:
    return len(shape) <= _MAX_RANK and all(type(length) is int and 0 <= length < _MAX_LENGTH for length in shape)


def _bytes(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.start)
    return file.read(span.length)


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from error
