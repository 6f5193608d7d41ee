"""A benchmark's results, on disk after every figure, so that one that was stopped can go on."""

import dataclasses
import json
import threading
from pathlib import Path
from typing import Any

from ...runtime.errors import AnvilError
from ...runtime.files import written_whole
from ..subjects import Settings, Subject
from . import Data
from .chart import chart
from .table import report
from .targets import targets

_FORMAT = 3


class Results:
    def __init__(self, folder: Path, machine: Data, settings: Settings) -> None:
        self.folder, self._file, self._recording = folder, folder / "results.json", threading.Lock()
        head = {"format": _FORMAT, "machine": machine, "settings": dataclasses.asdict(settings)}
        self.data: Data = self._read() if self._file.exists() else {**head, "models": {}}
        self._require_same(self.data, head)

    def enter(self, name: str, subject: Subject) -> dict[str, Data]:
        """What it has of that subject, by variant and part."""
        wanted = {"subject": json.loads(json.dumps(dataclasses.asdict(subject)))}
        self._require_same(model := self.data["models"].setdefault(name, {**wanted, "variants": {}}), wanted)
        return model["variants"]  # type: ignore[no-any-return]

    def record(self, name: str, variant: str, part: str, figures: Data) -> None:
        with self._recording:
            self.data["models"][name]["variants"].setdefault(variant, {})[part] = figures
            self.save()

    def save(self) -> None:
        self.data["targets"] = [target._asdict() for target in targets(self.data)]
        texts = {"results.json": json.dumps(self.data, indent=1), "table.md": report(self.data)}
        for name, text in {**texts, "chart.svg": chart(self.data)}.items():
            with written_whole(self.folder / name) as partial:
                partial.write_text(text + "\n", encoding="utf-8")

    def _read(self) -> Data:
        try:
            data = json.loads(self._file.read_text(encoding="utf-8"))
            if data["format"] != _FORMAT or not isinstance(data["models"], dict):
                raise ValueError(f"its format is {data['format']}")
        except (ValueError, KeyError, TypeError) as error:
            raise AnvilError(f"{self._file} holds no results ({error!r}). Give another --output.") from error
        return dict(data)

    def _require_same(self, found: Data, wanted: Data) -> None:
        """A ratio means something only within one machine and one set of settings."""
        if differences := "; ".join(_differences(found, wanted)):
            raise AnvilError(f"{self._file} was measured with {differences}. Give another --output, or delete it.")


def _differences(found: Data, wanted: dict[str, Any]) -> list[str]:
    lines = []
    for key, value in wanted.items():
        if value and isinstance(value, dict) and isinstance(found.get(key), dict):
            lines += _differences(found[key], value)
        elif found.get(key) != value:
            lines.append(f"{key} = {found.get(key)}, not {value}")
    return lines
