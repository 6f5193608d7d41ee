"""The results as Markdown that also reads well in a terminal."""

from collections.abc import Iterator, Sequence

from .entries import COLD, EXPORTED, KERNEL_KINDS, KERNELS, PYTORCH, STEADY, VARIANTS, WARM
from .figures import Data, figure, hardware, model_title, ratio, variant_title, weights
from .targets import targets

_HEADINGS = ("Variant", "Call", "Speed", "Sampler", "Peak VRAM", "Error, call", "Error, latent", "Cold", "Warm")
_VERDICTS = {True: "met", False: "**missed**", None: "-"}


def report(data: Data) -> str:
    machine, settings = data["machine"], data["settings"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    host = f", driver {machine['driver']}; {machine['cpu']}" if machine["gpu"] else ""
    blocks = [
        f"{hardware(data)}{host}; {machine['system']}.\n{versions}.\n"
        f"The engines have backend `{settings['backend']}` and precision `{settings['precision']}`.\n"
        f"A call is the median of {settings['calls']}, and a sampler of "
        f"{settings['steps']} steps the median of {settings['runs']}. A dash was not measured."
    ]
    for model in data["models"].values():
        if model["variants"]:
            subject = model["subject"]
            blocks.append(f"## {model_title(model)}")
            blocks.append(f"With {weights(model)}, {subject['tokens']} prompt tokens and CFG {subject['cfg']:g}.")
            blocks.append(_table(_HEADINGS, [_row(data, model, each) for each in _measured(model)]))
            blocks.append("\n".join(f"- {note}" for note in _notes(data, model)))
    rows = [(t.model, t.what, f"{t.value:.3g}{t.unit}", t.goal, _VERDICTS[t.met]) for t in targets(data)]
    if rows:
        blocks += ["## Targets", _table(("Model", "What", "Measured", "Target", "Verdict"), rows)]
    return "\n\n".join(filter(None, blocks))


def _measured(model: Data) -> list[str]:
    return [variant for variant in VARIANTS if variant in model["variants"]]


def _row(data: Data, model: Data, variant: str) -> tuple[str, ...]:
    call = figure(model, variant, STEADY, "call_seconds")
    return (
        variant_title(data, variant),
        _shown(ratio(call, 1e-3), "{:.1f} ms"),
        _shown(ratio(figure(model, PYTORCH, STEADY, "call_seconds"), call), "{:.2f}x"),
        _shown(figure(model, variant, STEADY, "sampler_seconds"), "{:.2f} s"),
        _gigabytes(figure(model, variant, STEADY, "peak_vram_bytes")),
        *(_shown(figure(model, variant, STEADY, f"{kind}_error"), "{:.2g}") for kind in ("call", "latent")),
        *(_shown(figure(model, variant, part, "seconds"), "{:.1f} s") for part in (COLD, WARM)),
    )


def _notes(data: Data, model: Data) -> Iterator[str]:
    for variant in _measured(model):
        title = variant_title(data, variant)
        if variant in EXPORTED and (export := figure(model, variant, COLD, "export")):
            vram = "" if export["peak_vram_bytes"] is None else f" and {_gigabytes(export['peak_vram_bytes'])} of VRAM"
            size, ram = _gigabytes(export["weight_bytes"]), _gigabytes(export["peak_ram_bytes"])
            yield (
                f"{title}: {export['built_with']} exported {size} of weights, to run in {export['precision']}. "
                f"It took {export['seconds']:.0f} s, and at most {ram} of RAM{vram}."
            )
        if (calls := figure(model, variant, STEADY, "calls_per_step") or 1) > 1:
            yield f"{title}: ComfyUI made {calls} calls for a step's rows, and their times are added up."
        if figure(model, variant, KERNELS, KERNEL_KINDS[0]) is not None:
            times = (f"{kind} {figure(model, variant, KERNELS, kind) * 1e3:.1f}" for kind in KERNEL_KINDS)
            yield f"{title}: kernels in a call, in ms: {', '.join(times)}."
        for part, figures in model["variants"][variant].items():
            if "failed" in figures:
                yield f"{title}: **{part} failed.** {figures['failed']}"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _gigabytes(size: int | None) -> str:
    return _shown(ratio(size, 1e9), "{:.2f} GB")


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
