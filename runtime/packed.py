"""Matrices in one byte a weight."""

import functools
from typing import NamedTuple

import torch

from .dtypes import FP8

LARGEST = {FP8: 448.0, torch.int8: 127.0}
_HADAMARD = [[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]


def rotation_matrix(size: int) -> torch.Tensor:
    """ConvRot's, for groups of this size. It is its own inverse."""
    return functools.reduce(torch.kron, [torch.tensor(_HADAMARD) / 2] * (size.bit_length() // 2))


def rotated(rows: torch.Tensor, size: int) -> torch.Tensor:
    return (rows.unflatten(-1, (-1, size)) @ rotation_matrix(size).to(rows)).flatten(-2) if size else rows


class Packed(NamedTuple):
    """The matrix is `values` times `scale`, rotated."""

    values: torch.Tensor  # fp8 or int8
    scale: torch.Tensor  # fp32: one, or one for each row
    rotation: int = 0  # the size of ConvRot's groups

    def to(self, device: torch.device | str) -> "Packed":
        return Packed(self.values.to(device), self.scale.to(device), self.rotation)

    def unpacked(self) -> torch.Tensor:
        return rotated(self.values.float() * self.scale[:, None], self.rotation)
