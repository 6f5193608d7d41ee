"""Reads a safetensors file through a read-only map.

The library's own map is copy-on-write, and Windows charges each such map to the commit limit in full.
"""

import json
import math
import mmap
import os
import warnings
from typing import Any, BinaryIO, NamedTuple

import torch

_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 16 * 2**20
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I64": torch.int64, "I32": torch.int32,
    "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class Entry(NamedTuple):
    start: int  # in the file
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tensor_in(self, mapped: mmap.mmap) -> torch.Tensor:
        """It keeps the map open. Writing to it would crash the process."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            flat = torch.frombuffer(mapped, dtype=self.dtype, count=math.prod(self.shape), offset=self.start)
        return flat.view(self.shape)


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def map_read_only(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError unless the tensors that it lists fill the rest of the file."""
    if not (size := os.fstat(file.fileno()).st_size):
        raise ValueError("it is empty")
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length} bytes")
    end, entries = _LENGTH_BYTES + length, {}
    try:
        listed = json.loads(file.read(length))
        metadata = dict(listed.pop("__metadata__", None) or {})
        for name, each in sorted(listed.items(), key=lambda item: item[1]["data_offsets"]):
            entry = entries[name] = Entry(end, _DTYPES[each["dtype"]], tuple(each["shape"]))
            is_shape = all(type(side) is int and 0 <= side <= size for side in entry.shape)
            offset = end - _LENGTH_BYTES - length
            if not is_shape or each["data_offsets"] != [offset, offset + entry.nbytes] or end % entry.dtype.itemsize:
                raise ValueError(f"{name!r:.100} is out of place")
            end += entry.nbytes
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is invalid: {error!s:.200}") from error
    if end != size:
        raise ValueError(f"it has {size} bytes, and should have {end}")
    return Header(metadata, entries)
