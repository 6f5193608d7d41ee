"""Say what an engine file holds, and whether this machine can run it."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from .reply import CANNOT_RUN_HERE, DONE, Reply, labelled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a model's or a VAE's engine file; only its manifest is read")
    parser.add_argument("--cpu", action="store_true", help="answer for a ComfyUI that is started with --cpu")


def run(options: argparse.Namespace) -> Reply:
    import torch

    from ..runtime.bundle.summary import summarize
    from ..runtime.cache import DiskCache

    device = torch.device("cuda", 0) if torch.cuda.is_available() and not options.cpu else torch.device("cpu")
    with tempfile.TemporaryDirectory() as unused:
        summary = summarize(options.file, device, DiskCache(Path(unused), 0))
    verdict = "yes" if summary.runs_here else f"no. {' '.join(summary.reason.splitlines())}"
    return Reply(
        {"file": options.file.absolute(), **dataclasses.asdict(summary)},
        labelled({**summary.rows, "Runs here": verdict}),
        DONE if summary.runs_here else CANNOT_RUN_HERE,
    )
