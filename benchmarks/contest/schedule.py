"""Goes through the chosen models, contenders and parts, and skips what the results hold already."""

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
from .heat import Heat, Venue
from .results import Results


@dataclass(frozen=True)
class Schedule:
    subjects: Mapping[str, Subject]
    checkpoint: Path | None  # without one, a subject's name is a kind of random model
    contenders: Sequence[str]
    parts: Sequence[str]
    again: bool
    folder: Path | None  # keeps weights, engines and caches


def run_schedule(schedule: Schedule, venue: Venue, results: Results) -> list[str]:
    """Returns what failed. One contender's failure does not stop the others."""
    for name, subject in schedule.subjects.items():
        results.enter(name, subject)
        # All at once, so that the command without `again` can finish what this one does not.
        for contender in schedule.contenders if schedule.again else ():
            results.forget(name, contender, schedule.parts)
    results.save()
    # One at a time, each model's files can go before the next one's come.
    rounds = [[name] for name in schedule.subjects] if venue.jobs == 1 else [list(schedule.subjects)]
    failures: list[str] = []
    for names in rounds:
        with _kept_or_temporary(schedule.folder) as folder, ThreadPoolExecutor(venue.jobs) as pool:
            heats = [heat for name in names for heat in _heats(schedule, venue, results, name, folder)]
            for failed in (pool.map if venue.jobs > 1 else map)(lambda heat: heat(), heats):
                failures += failed
    return failures


def _heats(
    schedule: Schedule, venue: Venue, results: Results, name: str, folder: Path
) -> Iterator[Callable[[], list[str]]]:
    subject = schedule.subjects[name]
    # An engine or a cache that was made for other settings must not count as this one's.
    key = key_of(name, dataclasses.asdict(subject), venue.settings.for_nodes, results.data["machine"])

    def run(contender: str, parts: Sequence[str], checkpoint: Path) -> list[str]:
        base = folder / f"{contender}-{key[:8]}"
        with Heat(venue, subject, checkpoint, contender, base) as heat:
            failures = _measure(heat, results, name, contender, parts)
        if schedule.folder is None:
            shutil.rmtree(base, ignore_errors=True)
        return failures

    for contender in schedule.contenders:
        chosen = [part for part in parts_of(contender) if part in schedule.parts]
        parts = [part for part in chosen if not results.has(name, contender, part)]
        if kept := [part for part in chosen if part not in parts]:
            print(f"{name}, {contender}: keeping {', '.join(kept)} from {results.file}", flush=True)
        if parts:
            yield functools.partial(run, contender, parts, schedule.checkpoint or _random_model(name, subject, folder))


def _measure(heat: Heat, results: Results, name: str, contender: str, parts: Sequence[str]) -> list[str]:
    for part in parts:
        print(f"{name}, {contender}: measuring {part}", flush=True)
        try:
            if part == STEADY:
                figures, outputs = heat.steady()
                results.keep_outputs(name, contender, outputs)
            else:
                figures = {COLD: heat.cold, WARM: heat.warm, HOST: heat.host, KERNELS: heat.kernels}[part]()
        except (RuntimeError, ConnectionError, aiohttp.ClientError) as error:
            log = results.folder / f"{name}-{contender}.log"
            log.write_bytes(heat.log())
            cause, *_ = str(error).strip().splitlines() or [repr(error)]
            reason = f"{cause[:400]} The server's log is {log.name}."
            results.record(name, contender, part, {"failed": reason})
            failure = f"{name}, {contender}, {part}: {reason}"
            print(failure, flush=True)
            return [failure]
        results.record(name, contender, part, figures)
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
