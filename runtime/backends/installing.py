"""Commands that install packages into the Python that is running."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import NamedTuple


class Python(NamedTuple):
    executable: str
    has_pip: bool  # an environment made by uv has none
    is_embedded: bool  # as in ComfyUI's portable build for Windows

    @classmethod
    def at(cls, executable: str, has_pip: bool = True) -> "Python":
        return cls(executable, has_pip, any(Path(executable).parent.glob("python*._pth")))

    @classmethod
    def running(cls) -> "Python":
        return cls.at(sys.executable, importlib.util.find_spec("pip") is not None)

    def install(self, *requirements: str) -> str:
        wanted = " ".join(f'"{requirement}"' for requirement in requirements)
        # PowerShell takes a quoted program for a string, so quotes come only where they are needed.
        program = self.executable if re.fullmatch(r"[\w.:/\\-]+", self.executable) else f'"{self.executable}"'
        if not self.has_pip:
            return f"uv pip install --python {program} {wanted}"
        # The portable build runs with -s, so it would not see what pip found or put in the user's own packages.
        return f"{program}{' -s' if self.is_embedded else ''} -m pip install --upgrade {wanted}"

    def install_from_source(self, requirement: str) -> str:
        """An embedded Python ignores the build tools that pip fetches for a source package, so it needs its own."""
        tools = [self.install("setuptools", "wheel", "wheel-stub")] if self.is_embedded else []
        return "\n".join([*tools, self.install(requirement)])
