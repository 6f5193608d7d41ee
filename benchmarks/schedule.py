"""Runs jobs in worker processes. They may get ready side by side, but each is timed with the others suspended."""

import contextlib
import dataclasses
import json
import os
import queue
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import IO, Any

import psutil
import torch

from ..cli.comfyui import command_calling
from .report import cause
from .report.results import Results
from .subjects import COLD, COMPILE_BLOCKS, COMPILED, EXPORTED, SAMPLER, WARM, Job
from .vram import family_of, leaving_free

_CACHES = ("ANVIL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_DRAIN_SECONDS = 0.25  # for kernels that the suspended workers have queued


def split(job: Job) -> list[Job]:
    """A process for each variant. Side by side, those that can use the same copy of the weights share one."""
    groups: dict[str, dict[str, list[str]]] = {}
    for variant, parts in job.parts.items():
        is_apart = variant in EXPORTED or (variant == COMPILE_BLOCKS and job.subject.is_unet)  # these take long
        group = variant if is_apart or not job.is_shared else "compile" if variant in COMPILED else "accelerate"
        groups.setdefault(group, {})[variant] = parts
    return [dataclasses.replace(job, parts=parts, folder=f"{job.folder}-{group}") for group, parts in groups.items()]


class Schedule:
    def __init__(self, results: Results, workers: int, timeout: float) -> None:
        self._results, self._workers, self._timeout = results, workers, timeout
        self._turn, self._stopped = threading.Lock(), threading.Event()
        self._processes: list[subprocess.Popen[str]] = []
        self._started = time.monotonic()

    def run(self, jobs: Sequence[Job]) -> None:
        if self._workers > 1:
            jobs = sorted(jobs, key=_urgency)
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                for running in [pool.submit(self._complete, job) for job in jobs]:
                    while not running.done():
                        time.sleep(0.1)  # on Windows, Ctrl+C does not end a wait for the result
                    running.result()
            except BaseException:
                self._stopped.set()
                for process in self._processes:
                    _kill(process)
                raise

    def _complete(self, job: Job) -> None:
        """After a variant has failed, the others get a new process: it may have left the GPU unusable."""
        if COLD in chain(*job.parts.values()):
            shutil.rmtree(job.folder, ignore_errors=True)
        elif WARM in chain(*job.parts.values()) and not all(Path(job.folder, name).exists() for name in job.parts):
            self._attempt(dataclasses.replace(job, parts={variant: [] for variant in job.parts}))  # fills the caches
        left = {variant: list(parts) for variant, parts in job.parts.items()}
        while (left := {variant: parts for variant, parts in left.items() if parts}) and not self._stopped.is_set():
            self._attempt(dataclasses.replace(job, parts=left))

    def _attempt(self, job: Job) -> None:
        """Takes what it has recorded out of `job.parts`."""
        log = self._results.folder / "logs" / f"{Path(job.folder).name}.log"
        variant, error = None, ""
        with self._worker(job, log) as process, contextlib.ExitStack() as turn:
            has_turn, messages, waited = False, _messages(process.stdout), 0
            while not error:
                try:
                    kind, *values = messages.get(timeout=1)
                except queue.Empty:
                    waited += has_turn or not self._turn.locked()
                    error = f"It took over {self._timeout:g} s. Raise --timeout." if waited >= self._timeout else ""
                    continue
                waited = 0
                if kind == "variant":
                    (variant,) = values
                elif kind == "turn":
                    turn.enter_context(self._alone(job, process))
                    has_turn = True
                    with contextlib.suppress(OSError):  # the end of its messages follows
                        print(file=process.stdin, flush=True)
                elif kind == "turn over":
                    turn.close()
                    has_turn = False
                elif kind == "figures":
                    self._record(job, *values)
                elif kind == "failed":
                    (error,) = values
                elif not any(job.parts.values()):
                    return
                else:
                    ending = log.read_text(encoding="utf-8", errors="replace")[-3000:]
                    error = f"{ending}\nIts process ended with code {process.wait()}. See {log}."
        if not self._stopped.is_set():
            for failed in [variant] if variant and job.parts[variant] else job.parts:
                for part in list(job.parts[failed]):
                    self._record(job, failed, part, {"failed": error.strip()})

    def _record(self, job: Job, variant: str, part: str, figures: dict[str, Any]) -> None:
        job.parts[variant].remove(part)
        self._results.record(job.name, variant, part, figures)
        outcome = cause(figures["failed"]) if "failed" in figures else f"{figures['seconds']:.3g} s"
        self._say(f"{job.name}, {variant}, {part}: {outcome}")

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {text}\n", end="", flush=True)

    @contextlib.contextmanager
    def _worker(self, job: Job, log: Path) -> Iterator["subprocess.Popen[str]"]:
        for folder in (Path(job.folder), log.parent):
            folder.mkdir(parents=True, exist_ok=True)
        variables = {name: str(Path(job.folder, name.partition("_")[0].lower())) for name in _CACHES}
        if job.is_shared:
            has_many_kernels = job.subject.is_unet or job.subject.task != SAMPLER  # and would finish last
            compilers = "4" if has_many_kernels else "1"
            variables.update(OMP_WAIT_POLICY="PASSIVE", TORCHINDUCTOR_COMPILE_THREADS=compilers)
        if job.is_shared and job.subject.task == SAMPLER:  # the other tasks copy and blend pictures on the CPU
            variables.update(OMP_NUM_THREADS="1")
        command = command_calling("benchmarks.worker.main", json.dumps(dataclasses.asdict(job)))
        with self._turn, log.open("a", encoding="utf-8") as errors:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            process = subprocess.Popen(command, **pipes, text=True, cwd=job.folder, env=os.environ | variables)
            self._processes.append(process)
        try:
            if self._stopped.is_set():
                _kill(process)
            yield process
        finally:
            _kill(process)

    @contextlib.contextmanager
    def _alone(self, job: Job, process: "subprocess.Popen[str]") -> Iterator[None]:
        with self._turn, contextlib.ExitStack() as undoing:
            started = time.monotonic()
            if job.is_shared:
                undoing.enter_context(suspended([each.pid for each in self._processes if _runs(each, process)]))
                time.sleep(_DRAIN_SECONDS)
                undoing.callback(lambda: self._say(f"{job.name} ran alone for {time.monotonic() - started:.1f} s"))
            if job.subject.vram and torch.cuda.is_available():
                undoing.enter_context(leaving_free(job.subject.vram))
            yield


@contextlib.contextmanager
def suspended(pids: Sequence[int]) -> Iterator[None]:
    """With the processes that they have started, such as compilers."""
    processes = family_of(*pids)
    try:
        _tell(processes, "suspend")
        yield
    finally:
        _tell(processes, "resume")


def _urgency(job: Job) -> int:
    """The longest first. Then the pack's own figures, so that a run that is cut short has those."""
    is_peer = set(job.parts) <= set(COMPILED)
    return 0 if job.subject.is_unet else 2 if is_peer and job.subject.task == SAMPLER else 1


def _messages(stream: IO[str] | None) -> "queue.Queue[list[Any]]":
    messages: queue.Queue[list[Any]] = queue.Queue()

    def read() -> None:
        for line in stream or ():
            with contextlib.suppress(ValueError):  # cut off, or printed as Python started
                messages.put(json.loads(line))
        messages.put(["ended"])

    threading.Thread(target=read, daemon=True).start()
    return messages


def _runs(process: "subprocess.Popen[str]", other_than: object = None) -> bool:
    return process is not other_than and process.poll() is None


def _kill(process: "subprocess.Popen[str]") -> None:
    if _runs(process):
        _tell(family_of(process.pid), "kill")
        process.wait()


def _tell(processes: Sequence[psutil.Process], method: str) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(process, method)()
