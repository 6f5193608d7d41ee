"""How many of a call's rows an engine gets at once, where that is fewer than its profile allows."""

import logging
import math
from collections.abc import Iterable

import torch

from .profile import Profile, Size
from .splitter import Call, tensors_in

logger = logging.getLogger(__name__)

# Of the weights' values. SDXL reaches it with two rows of 1330x1330.
_RESIDUALS_SHARE = 0.035


class Portions:
    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        """Without the network's `weights`, only a failed launch reduces the rows."""
        self._most_residuals = _RESIDUALS_SHARE * sum(weight.numel() for weight in weights) or math.inf
        self._launchable: dict[tuple[Profile, Size], int] = {}

    def most_rows(self, profile: Profile, size: Size, call: Call) -> int:
        """PyTorch frees a ControlNet's residuals as it adds them. An engine makes up for that with fewer rows."""
        rows = min(size.rows, self._launchable.get(_key(profile, size), profile.max.rows))
        residuals = sum(each.numel() for _, each in tensors_in(call.get("control"), "control"))
        while rows > 1 and residuals * rows > self._most_residuals * size.rows:
            rows = _half(rows)
        return max(rows, profile.min.rows)

    def reduce(self, profile: Profile, size: Size, rows: int) -> bool:
        """After the engine has failed to launch that many. False if it takes no fewer."""
        if rows <= profile.min.rows:
            return False
        fewer = self._launchable[_key(profile, size)] = max(_half(rows), profile.min.rows)
        logger.warning(
            "TensorRT Anvil: the engine could not launch a batch at %dx%d, so it takes at most %d rows at a time.",
            size.width,
            size.height,
            fewer,
        )
        return True


def _key(profile: Profile, size: Size) -> tuple[Profile, Size]:
    return profile, size._replace(rows=0, tokens=0)


def _half(rows: int) -> int:
    return -(-rows // 2)
