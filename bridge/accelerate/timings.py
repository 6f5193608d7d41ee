"""How long a kind of block takes in each way on this GPU, remembered so that a restart chooses the same."""

import json
import time
from collections.abc import Mapping, Sequence

from ...runtime.cache import DiskCache

# Another program may have had the GPU meanwhile. Uneven samples are a sign of that, but not the only one.
_TRUSTED_SECONDS, _DOUBTED_SECONDS = 7 * 24 * 3600, 600
_EVEN = 1.2


class Timings:
    def __init__(self, key: str, cache: DiskCache) -> None:
        self._name, self._cache = f"{key}.timings", cache
        self.until, seconds = json.loads(cache.read(self._name) or "[0, {}]")
        self.seconds: dict[str, float] = seconds if time.time() < self.until else {}

    def record(self, samples: Mapping[str, Sequence[float]], lacks_some: bool = False) -> None:
        self.seconds = {name: min(each) for name, each in samples.items()}
        is_even = all(sorted(each)[1] < _EVEN * min(each) for each in samples.values())
        self.until = time.time() + (_TRUSTED_SECONDS if is_even and not lacks_some else _DOUBTED_SECONDS)
        self._cache.write(self._name, json.dumps([self.until, self.seconds]).encode())

    def __str__(self) -> str:
        return ", ".join(f"{seconds * 1e3:.2f} ms with {name}" for name, seconds in self.seconds.items())
