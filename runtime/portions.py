"""How many of a call's rows an engine gets at once, where it cannot launch as many as its profile allows."""

import logging

from .profile import Profile, Size

logger = logging.getLogger(__name__)


class Portions:
    def __init__(self) -> None:
        self._launchable: dict[tuple[Profile, Size], int] = {}

    def most_rows(self, profile: Profile, size: Size) -> int:
        return self._launchable.get(_key(profile, size), profile.max.rows)

    def reduce(self, profile: Profile, size: Size, rows: int) -> bool:
        """After the engine has failed to launch that many. False if it takes no fewer."""
        if rows <= profile.min.rows:
            return False
        fewer = self._launchable[_key(profile, size)] = max(-(-rows // 2), profile.min.rows)
        logger.warning(
            "TensorRT Anvil: the engine could not launch a batch at %dx%d, so it takes at most %d rows at a time.",
            size.width,
            size.height,
            fewer,
        )
        return True


def _key(profile: Profile, size: Size) -> tuple[Profile, Size]:
    return profile, size._replace(rows=0, tokens=0)
