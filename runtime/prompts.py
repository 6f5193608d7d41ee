"""Undoes ComfyUI's repetition of prompts to a common length, when that length is too much for an engine."""

from collections.abc import Callable

import torch

from .splitter import Call, require_row_counts, take_rows


def own_lengths(context: torch.Tensor) -> list[int]:
    """For each row, the shortest run of tokens that it repeats."""
    tokens = context.shape[1]
    divisors = [length for length in range(1, tokens + 1) if tokens % length == 0]
    return [next((n for n in divisors if torch.equal(row[n:], row[: tokens - n])), tokens) for row in context]


def run_at_own_lengths(run: Callable[[Call], torch.Tensor], call: Call) -> torch.Tensor:
    """Run rows apart, grouped by their prompt's own length. Cross-attention gives the same result either way."""
    batch = require_row_counts(call)
    lengths = own_lengths(call["context"])
    lengths *= batch // len(lengths)
    outputs: dict[int, torch.Tensor] = {}
    for length in dict.fromkeys(lengths):
        rows = [row for row in range(batch) if lengths[row] == length]
        piece = take_rows(call, rows)
        piece["context"] = piece["context"][:, :length]
        outputs.update(zip(rows, run(piece), strict=True))
    return torch.stack([outputs[row] for row in range(batch)])
