"""Notices copies of TensorRT's libraries that belong to something else. A process uses the first one that it loads."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

_LIBRARY = re.compile(r"lib(nvinfer|tensorrt_rtx)\.so[.\d]*|(nvinfer|tensorrt_rtx)[_\d]*\.dll", re.IGNORECASE)
_OWN_FOLDERS = ("tensorrt_libs", "tensorrt_rtx_libs")
_SEARCH_DEPTH = 4


def foreign_libraries_loaded(flavour: str) -> list[Path]:
    if importlib.util.find_spec(f"{flavour}_libs") is None:
        return []  # it was not installed by pip, so any copy may be its own
    try:
        return _foreign(Path(mapping.path) for mapping in psutil.Process().memory_maps())
    except (psutil.Error, OSError, AttributeError):  # some sandboxes, and macOS
        return []


def foreign_libraries_in(folder: Path) -> list[Path]:
    patterns = ("*/" * depth + "*nvinfer*" for depth in range(1, _SEARCH_DEPTH))
    return _foreign(path for pattern in patterns for path in folder.glob(pattern))


def conflict_notice(flavour: str) -> str:
    """Empty if this process holds no other copy."""
    if not (found := foreign_libraries_loaded(flavour)):
        return ""
    return (
        f"This process has also loaded {', '.join(map(str, found))}, which is not part of the {flavour} package and "
        "may be used in its place. If TensorRT fails, disable the node pack that loads it, or take its folder out "
        "of PATH, LD_LIBRARY_PATH and LD_PRELOAD."
    )


def _foreign(paths: Iterable[Path]) -> list[Path]:
    return sorted({path for path in paths if _LIBRARY.fullmatch(path.name) and path.parent.name not in _OWN_FOLDERS})
