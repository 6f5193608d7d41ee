"""The loaders' lists of files. ComfyUI checks them itself, as it repeats a node's own refusal for each input."""

from collections.abc import Callable, Iterable
from typing import Any

from comfy_api.latest import io

from ..bridge import folders
from ..runtime.errors import AnvilError


class Names(list[str]):
    """Holds whatever `check` accepts, such as a file's name with the other slash."""

    def __init__(self, listed: Iterable[str], check: Callable[[str], Any] = folders.engine_path) -> None:
        super().__init__(listed)
        self._check = check

    def __contains__(self, value: object) -> bool:
        try:
            return super().__contains__(value) or all(map(self._check, str(value).splitlines() or [""]))
        except AnvilError:
            return False


class _ComboOrString(str):
    def __ne__(self, linked: object) -> bool:
        """ComfyUI compares a link's type in this way."""
        return linked not in ("COMBO", "STRING")


class FileInput(io.Combo.Input):
    """An export's output, which is a STRING, may be linked to it."""

    def get_io_type(self) -> Any:
        return _ComboOrString("COMBO")
