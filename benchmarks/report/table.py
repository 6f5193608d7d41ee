"""The results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from ..subjects import COLD, KERNEL_KINDS, KERNELS, LORA, NO_TRITON, PYTORCH, STARTUP, STEADY, VARIANTS, WARM
from . import Data, cause, figure, hardware, ratio, speed, title, weights
from .targets import Target, targets

_MISSING = "-"


def report(data: Data) -> str:
    machine, settings = data["machine"], data["settings"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    chosen = ", ".join(f"{name} {value}" for name, value in settings.items())
    sections = [f"{hardware(data)}, {machine['system']}. {versions}. Settings: {chosen}."]
    models = [model for model in data["models"].values() if model["variants"]]
    if rows := [row for model in models for row in _rows(model, settings["steps"])]:
        columns = [name for name in rows[0] if any(row[name] != _MISSING for row in rows)]
        sections.append(_table(columns, ([row[name] for name in columns] for row in rows)))
        sections.append(
            "Time is a whole sampler, node or workflow. GPU time is the sum of the kernels of one step, or of a node. "
            f"Speeds and errors are against ComfyUI as it comes. A * marks a busy machine. {weights(data)}"
        )
    if judged := sorted(targets(data), key=lambda target: target.what):
        sections.append(_table(["Target", "Subject", "Measured", "Floor", "Goal", "Verdict"], map(_target, judged)))
    if data.get("lacks_triton"):
        sections.append(NO_TRITON)
    if start := data.get(STARTUP):
        sections.append(
            f"The pack adds {start['seconds']:.2f} s to ComfyUI's start of {start['comfyui_seconds']:.1f} s, "
            f"and {start['first_seconds']:.2f} s the first time."
        )
    return "\n\n".join(filter(None, [*sections, "\n".join(note for model in models for note in _notes(model))]))


def _rows(model: Data, steps: int) -> Iterator[dict[str, str]]:
    subject = model["subject"]
    clip = f"x{subject['frames']}" * (subject["frames"] > 1) + f", batch {subject['batch']}" * (subject["batch"] > 1)
    label = f"**{title(model)}**, {subject['width']}x{subject['height']}{clip}"
    for variant in filter(model["variants"].__contains__, VARIANTS):
        steady, kernels = (model["variants"][variant].get(part, {}) for part in (STEADY, KERNELS))
        seconds, call = steady.get("seconds"), steady.get("call_seconds")
        kinds = "/".join(f"{kernels[kind] * 1e3:.1f}" for kind in KERNEL_KINDS if kind in kernels)
        yield {
            "Subject": label,
            "Variant": VARIANTS[variant],
            "Time": "failed" if "failed" in steady else _cell(seconds, "{:.2f} s"),
            "Speed": _cell(speed(model, PYTORCH, of=variant), "{:.2f}x"),
            "GPU time": _cell(kernels.get("seconds"), "{:.1f} ms", 1e3),
            "GPU speed": _cell(speed(model, PYTORCH, part=KERNELS, of=variant), "{:.2f}x"),
            "/".join(KERNEL_KINDS).capitalize(): kinds or _MISSING,
            "A call": _cell(call, "{:.1f} ms", 1e3),
            "Sampler / its calls": _cell(ratio(seconds, call), "{:.2f}", 1 / steps),
            "Error": _cell(steady.get("error"), "{:.2g}"),
            "Peak VRAM": _cell(steady.get("peak_vram_bytes"), "{:.1f} GB", 2**-30),
            "First picture": _first_picture(model, variant, COLD),
            "After a restart": _first_picture(model, variant, WARM),
            "Another LoRA": _cell(figure(model, variant, LORA), "{:.2f} s"),
            "On engines": _cell(steady.get("share"), "{:.0%}"),
        }
        label = ""


def _first_picture(model: Data, variant: str, part: str) -> str:
    mark = "*" if figure(model, variant, part, "machine_was_busy") else ""
    return _cell(figure(model, variant, part), "+{:.0f} s" + mark)


def _notes(model: Data) -> Iterator[str]:
    for variant, parts in model["variants"].items():
        errors = dict.fromkeys(cause(figures["failed"]) for figures in parts.values() if "failed" in figures)
        reasons = figure(model, variant, STEADY, "reasons")
        for note in filter(None, [*(f"Failed: {error}" for error in errors), reasons]):
            yield f"- {title(model)}, {VARIANTS[variant]}. {note}"


def _target(target: Target) -> list[str]:
    values = (_cell(value, "{:.3g}" + target.unit) for value in (target.value, target.floor, target.goal))
    return [target.what, target.model, *values, target.verdict]


def _cell(value: float | None, form: str, scale: float = 1) -> str:
    return _MISSING if value is None else form.format(value * scale)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
