"""Time ComfyUI as it comes, torch.compile with and without a CUDA graph, AnvilLoad and AnvilAccelerate."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from ..benchmarks.sampler.entries import (
    ALL_PARTS,
    COLD,
    ENGINES,
    KERNELS,
    PARTS,
    SUBJECTS,
    USUAL_SUBJECTS,
    VARIANTS,
    WARM,
    Settings,
    Subject,
    parts_of,
)
from ..runtime.errors import AnvilError
from .arguments import positive, require_checkpoint
from .comfyui import import_comfyui
from .host import add_comfyui_argument, find_comfyui, require_gpu
from .machine import describe_machine
from .reply import FAILED, Reply

_NARROW_PIXELS, _NARROW_FRAMES = 128, 9
_SIZES = {"width": "in pixels", "height": "in pixels", "frames": "for a video model", "tokens": "in each prompt"}
_COUNTS = {"steps": "of a sampler", "runs": "samplers to time", "calls": "denoiser calls to time"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to measure")
    source = what.add_mutually_exclusive_group()
    for group, flags, choices, default, text in (
        (source, "--models", SUBJECTS, USUAL_SUBJECTS, "with random weights: %(choices)s (default: all but flux)"),
        (what, "--variants --contenders", VARIANTS, VARIANTS, "%(choices)s (default: all)"),
        (
            what,
            "--parts",
            ALL_PARTS,
            PARTS,
            "cold and warm first image, steady sampling, an engine's host time, kernels (default: all but kernels)",
        ),
    ):
        group.add_argument(
            *flags.split(), nargs="+", choices=list(choices), default=list(default), metavar="NAME", help=text
        )
    source.add_argument("--checkpoint", type=Path, metavar="FILE", help="a checkpoint or diffusion model, instead")
    what.add_argument("--narrow", action="store_true", help="tiny random models, to try the benchmark itself")
    what.add_argument("--again", action="store_true", help="drop what --output holds of the chosen parts first")

    how = parser.add_argument_group("how")
    for name, text in _SIZES.items():
        how.add_argument(f"--{name}", type=positive, metavar="N", help=f"{text} (default: by model)")
    how.add_argument("--cfg", type=float, metavar="X", help="1 samples one row, and others two (default: by model)")
    for name, text in _COUNTS.items():
        default = getattr(Settings, name)
        how.add_argument(f"--{name}", type=positive, default=default, metavar="N", help=f"{text} (default: {default})")
    how.add_argument("--backend", default=Settings.backend, help="as on the nodes (default: auto)")
    how.add_argument("--precision", default=Settings.precision, help="of the engines, such as fp8 (default: auto)")
    how.add_argument(
        "--jobs", type=positive, default=1, metavar="N", help="servers that build and compile side by side (default: 1)"
    )
    how.add_argument("--cpu", action="store_true", help="run on the CPU, where the engines are ONNX Runtime's")

    parser.add_argument(
        "--output",
        type=Path,
        default=Path("anvil-bench"),
        metavar="DIR",
        help="for results.json, table.md and chart.svg; it goes on from what is there (default: anvil-bench)",
    )
    parser.add_argument("--folder", type=Path, metavar="DIR", help="keep weights, engines and caches for the next time")
    add_comfyui_argument(parser)


def run(options: argparse.Namespace) -> Reply:
    subjects = _subjects(options)
    if not any(part in options.parts for variant in options.variants for part in parts_of(variant)):
        raise AnvilError(f"Only an engine has the part `host`. Add one of {', '.join(ENGINES)} to --variants.")
    if options.jobs > 1 and {COLD, WARM} & set(options.parts):
        raise AnvilError(
            f"--jobs is {options.jobs}, but a first image needs the machine to itself. Add `--parts steady host`."
        )
    if options.cpu and KERNELS in options.parts:
        raise AnvilError("The part `kernels` times a GPU. Leave it out, or --cpu.")
    comfyui = find_comfyui(options.comfyui)
    if not options.cpu:
        require_gpu("--cpu --narrow tries the benchmark on ONNX Runtime.")
    from ..benchmarks.sampler.results import Results
    from ..benchmarks.sampler.run import Environment
    from ..benchmarks.sampler.schedule import Schedule, run_schedule
    from ..benchmarks.sampler.table import report
    from ..runtime.backends.choice import require_backend_name

    require_backend_name(options.backend)
    settings = Settings(options.steps, options.runs, options.calls, options.backend, options.precision)
    results = Results(options.output.absolute(), describe_machine(comfyui, options.cpu), settings)
    checkpoint = options.checkpoint and options.checkpoint.absolute()
    variants = list(dict.fromkeys(options.variants))
    schedule = Schedule(subjects, checkpoint, variants, options.parts, options.again, options.folder)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
        # This process only draws weights and compares latents. The servers have the GPU.
        import_comfyui(Path(unused), cpu=True, comfyui=comfyui)
        failures = run_schedule(schedule, Environment(comfyui, options.cpu, settings, options.jobs), results)
    data, text = {"folder": results.folder, **results.data}, f"{report(results.data)}\n\nSaved in {results.folder}"
    if failures:
        return Reply(
            {"error": "\n".join(failures), **data}, f"{text}\nFailed: {len(failures)}, as listed above.", FAILED
        )
    return Reply(data, text)


def _subjects(options: argparse.Namespace) -> dict[str, Subject]:
    given = {name: value for name in (*_SIZES, "cfg") if (value := getattr(options, name)) is not None}
    if options.checkpoint is None:
        subjects = {name: _narrowed(SUBJECTS[name]) if options.narrow else SUBJECTS[name] for name in options.models}
    elif options.narrow:
        raise AnvilError("--narrow makes random models small, and cannot change a checkpoint. Leave one of them out.")
    else:
        require_checkpoint(options.checkpoint)
        from ..refit.fingerprint import file_fingerprint

        name = options.checkpoint.name
        subjects = {name: Subject(name, checkpoint=file_fingerprint(options.checkpoint))}
    return {name: dataclasses.replace(subject, **given) for name, subject in subjects.items()}


def _narrowed(subject: Subject) -> Subject:
    frames = min(subject.frames, _NARROW_FRAMES)
    return dataclasses.replace(subject, width=_NARROW_PIXELS, height=_NARROW_PIXELS, frames=frames, narrow=True)
