"""Reads figures out of results in which any of them may be missing."""

import re
from typing import Any

from ..subjects import ACCELERATE, FORMATS, STEADY

Data = dict[str, Any]


def figure(model: Data, variant: str, part: str, name: str = "seconds") -> Any:
    return model["variants"].get(variant, {}).get(part, {}).get(name)


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or not below else above / below


def speed(model: Data, *peers: str, part: str = STEADY, name: str = "seconds", of: str = ACCELERATE) -> float | None:
    """Against the fastest of those peers that were measured."""
    theirs = [seconds for peer in peers if (seconds := figure(model, peer, part, name))]
    return ratio(min(theirs, default=None), figure(model, of, part, name))


def cause(failure: str) -> str:
    """One line. PyTorch's compiler follows its errors with lines of advice."""
    raised = re.findall(r"^(?:\w+\.)*(\w+: .+?)(?: \(e\.g\.|\. |$)", failure, re.MULTILINE)
    last = failure.splitlines()[-1]
    return str(raised[-1]) if raised and last.startswith(("Set TORCHDYNAMO", "torch.")) else last


def title(model: Data) -> str:
    subject = model["subject"]
    blocks = "+".join(map(str, subject["depth"].values()))
    more = blocks and f"{blocks} blocks", subject["narrow"] and "narrow", subject["vram"] and f"{subject['vram']:g} GB"
    form, lora = FORMATS.get(subject["formats"][0]), subject.get("lora") and "a LoRA"
    return ", ".join(filter(None, (subject["title"], form, lora, *more)))


def weights(data: Data) -> str:
    is_random = not all(model["subject"]["checkpoint"] for model in data["models"].values())
    return "Weights are random." if is_random else ""


def hardware(data: Data) -> str:
    machine = data["machine"]
    return f"{machine['gpu'] or 'No GPU (ONNX Runtime, not TensorRT)'}, {machine['cpu']}"
