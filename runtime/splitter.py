"""Runs any number of batch rows on an engine that takes only some."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .errors import UnsupportedError

Call = dict[str, Any]
"""A network's arguments by name. `x` is the latent, and its leading dimension is the batch."""


def plan_chunks(rows: int, min_rows: int, max_rows: int) -> list[int]:
    """How many real rows each engine call gets: the fewest calls, then the least padding."""
    calls = -(-rows // max_rows)
    if rows < calls * min_rows:
        return [min_rows] * (calls - 1) + [rows - (calls - 1) * min_rows]
    # Equal chunks keep one shape, and so one CUDA graph.
    return [rows // calls + (index < rows % calls) for index in range(calls)]


def run_in_chunks(
    run: Callable[[Call], torch.Tensor], call: Call, min_clips: int, max_clips: int, rows_per_clip: int = 1
) -> torch.Tensor:
    """`run(call)`, with every chunk holding `min_clips` to `max_clips` whole clips. A still image is a clip of one."""
    if not isinstance(call["x"], torch.Tensor):
        return run(call)
    rows = require_row_counts(call)
    if rows % rows_per_clip:
        raise UnsupportedError(
            f"The batch has {rows} rows, which is not a whole number of {rows_per_clip}-frame clips. "
            f"Give the latent a multiple of {rows_per_clip} frames."
        )
    clips = rows // rows_per_clip
    if min_clips <= clips <= max_clips:
        return run(call)
    outputs, start = [], 0
    for count in plan_chunks(clips, min_clips, max_clips):
        real = list(range(start, start + count * rows_per_clip))
        padding = real[-rows_per_clip:] * max(0, min_clips - count)
        outputs.append(run(take_rows(call, real + padding))[: len(real)])
        start += len(real)
    return torch.cat(outputs)


def require_row_counts(call: Call) -> int:
    """The batch size, after checking that every tensor has that many rows or one."""
    rows: int = call["x"].shape[0]
    for name, value in call.items():
        if name == "transformer_options":
            continue
        for path, tensor in tensors_in(value, name):
            if tensor.ndim and tensor.shape[0] not in (1, rows):
                raise UnsupportedError(
                    f"Input '{path}' has shape {list(tensor.shape)}, but the batch has {rows} rows, so its rows "
                    f"cannot be matched to latents. Give it a batch size of 1 or {rows}."
                )
    return rows


def take_rows(call: Call, rows: Sequence[int]) -> Call:
    """The call for just these rows, in this order. Containers are new, so the callee may empty them."""
    batch = call["x"].shape[0]

    def take(tensor: torch.Tensor) -> torch.Tensor:
        return _gather(tensor, rows) if tensor.ndim and tensor.shape[0] == batch else tensor

    return {
        name: _take_options(value, rows, batch) if name == "transformer_options" else map_tensors(take, value)
        for name, value in call.items()
    }


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, change, value)


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    leaves = pytree.tree_leaves_with_path(value)
    return ((path + pytree.keystr(keys), leaf) for keys, leaf in leaves if isinstance(leaf, torch.Tensor))


def _take_options(options: Mapping[str, Any], rows: Sequence[int], batch: int) -> dict[str, Any]:
    # ComfyUI lists these per chunk of the batch, and sigmas for one chunk. A chunk may cut a chunk,
    # so each of its rows gets an entry of its own.
    taken = dict(options)
    for name in ("cond_or_uncond", "uuids"):
        if per_chunk := options.get(name):
            taken[name] = [per_chunk[row * len(per_chunk) // batch] for row in rows]
    sigmas = options.get("sigmas")
    if isinstance(sigmas, torch.Tensor) and sigmas.ndim:
        taken["sigmas"] = _gather(sigmas, [row % len(sigmas) for row in rows])
    return taken


def _gather(tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    if list(rows) == list(range(rows[0], rows[0] + len(rows))):
        return tensor[rows[0] : rows[0] + len(rows)]
    # Indexing with a list would upload it and wait for the GPU.
    return torch.cat([tensor[row : row + 1] for row in rows])
