"""Where an export goes: to a free name, or in the place of its own damaged file. No other file is overwritten."""

import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ..runtime.bundle.container import Container
from ..runtime.cache import DiskCache
from ..runtime.errors import BundleError, DamagedError

logger = logging.getLogger(__name__)

Naming = Callable[[int], str]
"""A file's name at the first attempt, the second and so on."""
FREE, SAME, TAKEN = "free", "same", "taken"
_DIGITS = 8


def by_identity(parts: tuple[str, ...], identity: str, suffix: str) -> Naming:
    stem = "_".join(filter(None, (*parts, identity[:_DIGITS])))
    return lambda attempt: stem + f"_{attempt}" * (attempt > 1) + suffix


def state_of(path: Path, identity: str, cache: DiskCache) -> str:
    if not os.path.exists(path):
        return FREE
    is_own = f"_{identity[:_DIGITS]}" in path.name  # all that tells, if the header is damaged
    try:
        container = Container(path, cache)
        if not (is_own := container.identity == identity):
            return TAKEN
        container.check()
    except BundleError as error:
        if not (is_own and isinstance(error, DamagedError)):
            return TAKEN
        logger.warning("TensorRT Anvil: %s is damaged, so this export replaces it.", path)
        return FREE
    return SAME


def free_or_same(folder: Path, naming: Naming, identity: str, cache: DiskCache) -> tuple[Path, str]:
    paths = (folder / naming(attempt) for attempt in itertools.count(1))
    return next((path, state) for path in paths if (state := state_of(path, identity, cache)) != TAKEN)
