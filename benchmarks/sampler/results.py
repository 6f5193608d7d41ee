"""A benchmark's results, on disk after every part, so that one that was stopped can go on."""

import dataclasses
import json
import threading
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ...runtime.errors import AnvilError
from ...runtime.files import written_whole
from .chart import chart
from .entries import PYTORCH, STEADY, Settings, Subject
from .table import report
from .targets import targets

_FORMAT = 2


class Results:
    def __init__(self, folder: Path, machine: dict[str, Any], settings: Settings) -> None:
        self.folder, self.file = folder, folder / "results.json"
        self._recording = threading.Lock()
        head = {"format": _FORMAT, "machine": machine, "settings": dataclasses.asdict(settings)}
        self.data: dict[str, Any] = self._read() if self.file.exists() else {**head, "models": {}}
        self._require_same(self.data, head)

    def enter(self, name: str, subject: Subject) -> None:
        wanted = {"subject": dataclasses.asdict(subject)}
        self._require_same(self.data["models"].setdefault(name, {**wanted, "variants": {}}), wanted)

    def has(self, name: str, variant: str, part: str) -> bool:
        found = self.data["models"][name]["variants"].get(variant, {}).get(part)
        return found is not None and "failed" not in found

    def forget(self, name: str, variant: str, parts: Iterable[str]) -> None:
        for part in parts:
            self.data["models"][name]["variants"].get(variant, {}).pop(part, None)

    def record(self, name: str, variant: str, part: str, figures: dict[str, Any]) -> None:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        with self._recording:
            self.data["models"][name]["variants"].setdefault(variant, {})[part] = {**figures, "measured_at": now}
            self._compare_outputs(name)
            self.save()

    def keep_outputs(self, name: str, variant: str, outputs: dict[str, torch.Tensor]) -> None:
        with written_whole(self._outputs_file(name, variant)) as partial:
            partial.write_bytes(safetensors.torch.save(outputs))

    def save(self) -> None:
        self.data["targets"] = [target._asdict() for target in targets(self.data)]
        texts = {"results.json": json.dumps(self.data, indent=1), "table.md": report(self.data)}
        for name, text in {**texts, "chart.svg": chart(self.data)}.items():
            with written_whole(self.folder / name) as partial:
                partial.write_text(text + "\n", encoding="utf-8")

    def _compare_outputs(self, name: str) -> None:
        """Anew each time, as PyTorch may be measured after the others, or again."""
        from ...export.validate import relative_error

        outputs = {
            variant: safetensors.torch.load(file.read_bytes())
            for variant in self.data["models"][name]["variants"]
            if self.has(name, variant, STEADY) and (file := self._outputs_file(name, variant)).exists()
        }
        expected = outputs.pop(PYTORCH, {})
        for variant, actual in outputs.items():
            figures = self.data["models"][name]["variants"][variant][STEADY]
            figures.update({f"{kind}_error": relative_error(actual[kind], expected[kind]) for kind in expected})

    def _outputs_file(self, name: str, variant: str) -> Path:
        return self.folder / "outputs" / f"{name}-{variant}.safetensors"

    def _read(self) -> dict[str, Any]:
        try:
            data = json.loads(self.file.read_text(encoding="utf-8"))
            if data["format"] != _FORMAT or not isinstance(data["models"], dict):
                raise ValueError(f"its format is {data['format']}")
        except (ValueError, KeyError, TypeError) as error:
            raise AnvilError(f"{self.file} holds no results ({error!r}). Give another --output.") from error
        return dict(data)

    def _require_same(self, found: dict[str, Any], wanted: dict[str, Any]) -> None:
        """A ratio means something only within one machine and one set of settings."""
        if differences := _differences(found, wanted):
            raise AnvilError(
                f"{self.file} was measured with {'; '.join(differences)}. Give another --output, or delete that folder."
            )


def _differences(found: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    lines = []
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(found.get(key), dict):
            lines += _differences(found[key], value)
        elif found.get(key) != value:
            lines.append(f"{key} = {found.get(key)}, not {value}")
    return lines
