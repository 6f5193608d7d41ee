"""Show, trim or empty the cache of the Accelerate nodes' engines, kernels and timings. Exports are left alone."""

import argparse
import dataclasses
import math
from datetime import datetime
from pathlib import Path

from .host import add_folder_arguments, enter_comfyui
from .reply import DONE, FAILED, Reply, labelled

_KINDS = {
    ".plan": "Engines of blocks",
    ".live": "Engines of VAEs",
    ".kernels": "Compiled kernels",
    ".timings": "Timings",
    ".checked": "Records of checked bundles",
}
_LEFT_OVER = "From earlier releases"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--trim", type=gigabytes, metavar="GB", help="delete the least recently used files beyond this")
    change.add_argument("--clear", dest="trim", action="store_const", const=0, help="delete all of them")
    add_folder_arguments(parser)


def gigabytes(text: str) -> int:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a size. Give gigabytes, such as 2.5.")
    return int(float(text) * 1e9)


def run(options: argparse.Namespace) -> Reply:
    enter_comfyui(options, cpu=True)
    from ..bridge import folders

    cache = folders.cache()
    before = cache.entries()
    if options.trim is not None:
        dataclasses.replace(cache, max_bytes=options.trim).trim()
    entries = cache.entries()
    total, freed = (sum(entry.size for entry in some) for some in (entries, set(before) - set(entries)))
    files = [
        {"name": path.name, "bytes": size, "last_used": datetime.fromtimestamp(used).astimezone().isoformat()}
        for used, size, path in entries
    ]
    data = {"folder": cache.folder, "bytes": total, "limit_bytes": cache.max_bytes, "freed_bytes": freed}

    rows = {"Folder": str(cache.folder)}
    for kind in dict.fromkeys([*_KINDS.values(), *(_kind_of(entry.path) for entry in entries)]):
        sizes = [entry.size for entry in entries if _kind_of(entry.path) == kind]
        rows[kind] = f"{len(sizes)}, {_megabytes(sum(sizes))}"
    rows["In all"] = f"{_megabytes(total)} of {cache.max_bytes / 1e9:g} GB"
    if options.trim is not None:
        rows["Freed"] = _megabytes(freed)
        if total > options.trim:
            rows["Failed"] = data["error"] = (
                f"{_megabytes(total - options.trim)} could not be deleted. Stop ComfyUI, and make the folder writable."
            )
    return Reply({**data, "files": files}, labelled(rows), FAILED if "error" in data else DONE)


def _kind_of(path: Path) -> str:
    """Earlier releases also kept ONNX graphs, and whole models under the suffix of the VAEs."""
    is_model = path.suffix == ".live" and not path.name.startswith("vae-")
    return _LEFT_OVER if is_model else _KINDS.get(path.suffix, _LEFT_OVER)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
