"""Goes through the chosen models, variants and parts, and skips what the results hold already."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from ...runtime.cache import key_of
from .entries import COLD, HOST, KERNELS, STEADY, WARM, Subject, parts_of
from .results import Results
from .run import Environment, Run


@dataclass(frozen=True)
class Schedule:
    subjects: Mapping[str, Subject]
    checkpoint: Path | None  # without one, a subject's name is a kind of random model
    variants: Sequence[str]
    parts: Sequence[str]
    again: bool
    folder: Path | None  # keeps weights, engines and caches


def run_schedule(schedule: Schedule, environment: Environment, results: Results) -> list[str]:
    """Returns what failed. One variant's failure does not stop the others."""
    for name, subject in schedule.subjects.items():
        results.enter(name, subject)
        # All at once, so that the command without `again` can finish what this one does not.
        for variant in schedule.variants if schedule.again else ():
            results.forget(name, variant, schedule.parts)
    results.save()
    # One at a time, each model's files can go before the next one's come.
    rounds = [[name] for name in schedule.subjects] if environment.jobs == 1 else [list(schedule.subjects)]
    failures: list[str] = []
    for names in rounds:
        with _kept_or_temporary(schedule.folder) as folder, ThreadPoolExecutor(environment.jobs) as pool:
            runs = [run for name in names for run in _runs(schedule, environment, results, name, folder)]
            for failed in (pool.map if environment.jobs > 1 else map)(lambda run: run(), runs):
                failures += failed
    return failures


def _runs(
    schedule: Schedule, environment: Environment, results: Results, name: str, folder: Path
) -> Iterator[Callable[[], list[str]]]:
    subject = schedule.subjects[name]
    # An engine or a cache that was made for other settings must not count as this one's.
    key = key_of(name, dataclasses.asdict(subject), environment.settings.for_nodes, results.data["machine"])

    def measure(variant: str, parts: Sequence[str], checkpoint: Path) -> list[str]:
        base = folder / f"{variant}-{key[:8]}"
        with Run(environment, subject, checkpoint, variant, base) as run:
            failures = _measure(run, results, name, variant, parts)
        if schedule.folder is None:
            shutil.rmtree(base, ignore_errors=True)
        return failures

    for variant in schedule.variants:
        chosen = [part for part in parts_of(variant) if part in schedule.parts]
        parts = [part for part in chosen if not results.has(name, variant, part)]
        if kept := [part for part in chosen if part not in parts]:
            print(f"{name}, {variant}: keeping {', '.join(kept)} from {results.file}", flush=True)
        if parts:
            checkpoint = schedule.checkpoint or _random_model(name, subject, folder)
            yield functools.partial(measure, variant, parts, checkpoint)


def _measure(run: Run, results: Results, name: str, variant: str, parts: Sequence[str]) -> list[str]:
    for part in parts:
        print(f"{name}, {variant}: measuring {part}", flush=True)
        try:
            if part == STEADY:
                figures, outputs = run.steady()
                results.keep_outputs(name, variant, outputs)
            else:
                figures = {COLD: run.cold, WARM: run.warm, HOST: run.host, KERNELS: run.kernels}[part]()
        except (RuntimeError, ConnectionError, aiohttp.ClientError) as error:
            log = results.folder / f"{name}-{variant}.log"
            log.write_bytes(run.log())
            cause, *_ = str(error).strip().splitlines() or [repr(error)]
            reason = f"{cause[:400]} The server's log is {log.name}."
            results.record(name, variant, part, {"failed": reason})
            failure = f"{name}, {variant}, {part}: {reason}"
            print(failure, flush=True)
            return [failure]
        results.record(name, variant, part, figures)
    return []


def _random_model(kind: str, subject: Subject, folder: Path) -> Path:
    from ..random_weights import random_checkpoint, save

    path = folder / "weights" / f"{kind}-{'narrow' if subject.narrow else 'full-size'}.safetensors"
    if not path.exists():
        print(f"{kind}: drawing random weights", flush=True)
        save(random_checkpoint(kind, full_size=not subject.narrow), path)
    return path


@contextlib.contextmanager
def _kept_or_temporary(folder: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="anvil-", ignore_cleanup_errors=True) as temporary:
        yield (folder or Path(temporary)).absolute()
