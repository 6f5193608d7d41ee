"""Time the pack against ComfyUI and torch.compile, with the same attention kernel."""

import argparse
import importlib.util
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..benchmarks.subjects import (
    COLD,
    COMPILE_GRAPH,
    COMPILED,
    EXPORTED,
    FORMATS,
    FP8,
    INT8,
    KERNELS,
    NO_TRITON,
    PARTS,
    SAMPLER,
    STARTUP,
    STEADY,
    SUBJECTS,
    UNET,
    UNQUANTIZED,
    USUAL_SUBJECTS,
    VARIANTS,
    WARM,
    WORKFLOWS,
    Job,
    Settings,
    Subject,
)
from ..runtime.errors import AnvilError
from .arguments import positive, require_checkpoint
from .host import add_comfyui_argument, find_comfyui, require_gpu
from .machine import describe_machine
from .reply import FAILED, Reply

_SIZES = {
    "width": "in pixels",
    "height": "in pixels",
    "frames": "of a clip",
    "tokens": "in each prompt",
    "batch": "pictures in a sampler",
    "vram": "in GB, to stand in for a smaller card: another process holds the rest",
}
_COUNTS = {"steps": "of a sampler", "runs": "to time", "calls": "to profile"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to measure")
    source = what.add_mutually_exclusive_group()
    text = (
        f"with random weights: {', '.join(SUBJECTS)} (default: the first {len(USUAL_SUBJECTS)}). "
        "One may have a format and variants of its own, as in flux-int8:pytorch,accelerate"
    )
    usual_models = list(map(_model, USUAL_SUBJECTS))
    source.add_argument("--models", nargs="+", type=_model, default=usual_models, metavar="NAME", help=text)
    parts = "; ".join(f"{name}: {text}" for name, text in PARTS.items())
    variants = "%(choices)s (default: all but the last two, and compile_graph only for a UNet)"
    for group, flags, choices, default, text in (
        (what, "--formats", FORMATS, FORMATS, "of a transformer's weights; fp8 is scaled, and int8 is ConvRot"),
        (what, "--variants --contenders", VARIANTS, (), variants),
        (what, "--parts", PARTS, (COLD, STEADY, KERNELS), parts),
    ):
        text += f" (default: {' '.join(default)})" if default else ""
        group.add_argument(
            *flags.split(), nargs="+", choices=list(choices), default=list(default), metavar="NAME", help=text
        )
    source.add_argument("--checkpoint", type=Path, metavar="FILE", help="a checkpoint or diffusion model, instead")
    what.add_argument("--full-depth", action="store_true", help="all of a random transformer's blocks, and not a few")
    what.add_argument("--narrow", action="store_true", help="tiny random models, to try the benchmark itself")
    what.add_argument("--again", action="store_true", help="drop what --output holds of the chosen parts first")

    how = parser.add_argument_group("how")
    for name, text in _SIZES.items():
        how.add_argument(f"--{name}", type=positive, metavar="N", help=f"{text} (default: by model)")
    how.add_argument("--cfg", type=float, metavar="X", help="1 samples one row, and others two (default: by model)")
    for name, usual in vars(Settings()).items():
        kind, text = (positive, _COUNTS[name]) if name in _COUNTS else (str, "as on the nodes")
        how.add_argument(f"--{name.replace('_', '-')}", type=kind, default=usual, help=f"{text} (default: {usual})")
    how.add_argument("--jobs", type=positive, default=1, metavar="N", help="processes that get ready side by side")
    how.add_argument("--timeout", type=positive, default=1800, metavar="S", help="for one variant (default: 1800)")
    how.add_argument("--cpu", action="store_true", help="run on the CPU, where the engines are ONNX Runtime's")

    text = "for results.json, table.md and chart.svg; it goes on from what is there (default: anvil-bench)"
    parser.add_argument("--output", type=Path, default=Path("anvil-bench"), metavar="DIR", help=text)
    parser.add_argument("--folder", type=Path, metavar="DIR", help="keep engines and caches for the next time")
    add_comfyui_argument(parser)


def run(options: argparse.Namespace) -> Reply:
    subjects, wanted, comfyui = {}, {}, find_comfyui(options.comfyui)
    for name, subject, variants in _subjects(options):
        subjects[name], wanted[name] = subject, _parts(subject, variants, options)
    lacks_triton = not (options.cpu or importlib.util.find_spec("triton"))
    left_out = [each.pop(variant, None) for each in wanted.values() for variant in COMPILED if lacks_triton]
    if not any(wanted.values()) and STARTUP not in options.parts:
        if any(left_out):
            raise AnvilError(f"{NO_TRITON} Install it, or name other --variants.")
        raise AnvilError("None of these models has those --formats, --variants and --parts. Leave one flag out.")
    if not options.cpu:
        require_gpu("--cpu --narrow tries the benchmark on ONNX Runtime.")
    elif any(subject.vram for subject in subjects.values()):
        raise AnvilError("A limit on VRAM needs a GPU. Leave out --cpu, or --vram and flux_12gb.")
    from ..benchmarks.report.results import Results
    from ..benchmarks.report.table import report
    from ..benchmarks.schedule import Schedule, split
    from ..benchmarks.startup import startup_figures
    from ..runtime.backends.choice import require_backend_name

    require_backend_name(options.backend)
    settings = Settings(**{name: getattr(options, name) for name in vars(Settings())})
    results = Results(options.output.absolute(), describe_machine(comfyui, options.cpu), settings)
    found = {name: results.enter(name, subject) for name, subject in subjects.items() if wanted[name]}
    chosen = [(name, variant, part) for name in found for variant, parts in wanted[name].items() for part in parts]
    for name, variant, part in chosen:
        if options.again or "failed" in found[name].get(variant, {}).get(part, {}):
            found[name].get(variant, {}).pop(part, None)
    results.data["lacks_triton"] = any(left_out)
    results.save()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder, checkpoint = (options.folder or Path(temporary)).absolute(), options.checkpoint
        shared = str(comfyui), str(checkpoint.absolute()) if checkpoint else "", options.cpu, options.jobs > 1
        # A warm start is a second process, on the caches of the first.
        for is_warm in (False, True):
            left: dict[str, dict[str, list[str]]] = {}
            for name, variant, part in chosen:
                if (part == WARM) == is_warm and part not in found[name].get(variant, {}):
                    left.setdefault(name, {}).setdefault(variant, []).append(part)
            jobs = [Job(name, subjects[name], left[name], settings, str(folder / name), *shared) for name in left]
            Schedule(results, options.jobs, options.timeout).run([each for job in jobs for each in split(job)])
    if STARTUP in options.parts and (options.again or STARTUP not in results.data):
        results.data[STARTUP] = startup_figures(options.runs, comfyui)
        results.save()
    data, text = {"folder": results.folder, **results.data}, f"{report(results.data)}\n\nSaved in {results.folder}"
    if errors := {error for n, variant, part in chosen if (error := found[n][variant][part].get("failed"))}:
        return Reply({"error": "\n".join(errors), **data}, f"{text}\nresults.json has the failures in full.", FAILED)
    return Reply(data, text)


def _model(text: str) -> tuple[str, str, list[str]]:
    """Its name, and the format and variants that it names."""
    head, _, tail = text.partition(":")
    (name, _, form), variants = head.partition("-"), tail.split(",") if tail else []
    formats = FORMATS if name in SUBJECTS and SUBJECTS[name].task in (SAMPLER, *WORKFLOWS) else {}
    for value, choices in ((name, SUBJECTS), (form, ("", *formats)), *((each, VARIANTS) for each in variants)):
        if value not in choices:
            known = ", ".join(filter(None, choices)) or "none"
            raise argparse.ArgumentTypeError(f"'{text}' has '{value}', where the choices are: {known}")
    return name, "" if form == UNQUANTIZED and SUBJECTS[name].is_unet else form, variants


def _parts(subject: Subject, variants: list[str], options: argparse.Namespace) -> dict[str, list[str]]:
    """By variant."""
    chosen = set(options.parts) - ({KERNELS} if options.cpu else set())
    usual = VARIANTS.keys() - {*EXPORTED, *(() if subject.is_unet else [COMPILE_GRAPH])}
    named = set(variants or options.variants or usual) & set(subject.variants)
    return {each: sorted(parts) for each in VARIANTS if each in named and (parts := chosen & subject.parts_of(each))}


def _subjects(options: argparse.Namespace) -> Iterator[tuple[str, Subject, list[str]]]:
    """With one format each, their names in the results, and any variants of their own."""
    given = {name: value for name in (*_SIZES, "cfg") if (value := getattr(options, name)) is not None}
    limit = f"-{options.vram}gb" if options.vram else ""
    if (file := options.checkpoint) is not None:
        if options.narrow:
            raise AnvilError("--narrow makes random models small, and cannot change a checkpoint. Leave one out.")
        require_checkpoint(file)
        yield file.name + limit, replace(_checkpoint(file), **given), []
        return
    for name, own_format, variants in options.models:
        subject = SUBJECTS[name].narrowed() if options.narrow else SUBJECTS[name]
        if options.full_depth and subject.depth:
            name, subject = f"{name}-full", replace(subject, depth={})
        for form in [own_format] if own_format else subject.formats:
            if own_format or form in ("", *options.formats):
                yield f"{name}-{form}".rstrip("-") + limit, replace(subject, formats=(form,), **given), variants


def _checkpoint(file: Path) -> Subject:
    """Its kind and format are read here, as they decide which workers start. Pickles are from the UNets' days."""
    import safetensors

    from ..refit.fingerprint import file_fingerprint

    kind, form = UNET, UNQUANTIZED
    if file.suffix.lower() in (".safetensors", ".sft"):
        try:
            with safetensors.safe_open(file, "pt") as weights:
                names = [name for name in weights.keys() if "diffusion_model." in name] or weights.keys()  # noqa: SIM118
                dtypes = {weights.get_slice(name).get_dtype()[:2] for name in names if name.endswith(".weight")}
        except safetensors.SafetensorError as error:
            raise AnvilError(f"{file} is damaged ({error}). Download it again.") from error
        kind = UNET if any("input_blocks." in name or "down_blocks." in name for name in names) else ""
        form = INT8 if "I8" in dtypes else FP8 if "F8" in dtypes else UNQUANTIZED
    return Subject(file.name, kind, formats=(form,), checkpoint=file_fingerprint(file))
