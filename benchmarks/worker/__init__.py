"""A worker process: ComfyUI without its server, which measures one job and reports to the schedule."""

import contextlib
import faulthandler
import importlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...cli.comfyui import import_comfyui
from ..subjects import COMPILED, Job, Settings, Subject


class Channel:
    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever else prints goes to the log

    def send(self, *message: Any) -> None:
        logging.info("%.200s", message)
        print(json.dumps(message), file=self._stream, flush=True)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """No other worker runs meanwhile."""
        self.send("turn")
        sys.stdin.readline()
        yield
        self.send("turn over")


def main(text: str) -> None:
    channel, fields = Channel(), json.loads(text)
    job = Job(**{**fields, "subject": Subject(**fields["subject"]), "settings": Settings(**fields["settings"])})
    faulthandler.enable()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        _start_comfyui(job)
        from .measure import measure

        measure(job, channel)
    except Exception:
        traceback.print_exc()
        channel.send("failed", traceback.format_exc()[-6000:])
    os._exit(0)  # a GPU that has failed can hang the clean-up


def _start_comfyui(job: Job) -> None:
    """In the order of its main.py, and with its default flags."""
    import_comfyui(Path(job.folder), job.cpu, Path(job.comfyui))
    from comfy.cli_args import args

    # TorchCompileModel turns dynamic VRAM off itself, and a CUDA graph replays fastest from PyTorch's own allocator.
    args.disable_dynamic_vram = args.disable_cuda_malloc = job.cpu or set(job.parts) <= set(COMPILED)
    # RAM could not hold the pinned copies of every worker's weights. Only a model that does not fit reads them.
    args.disable_pinned_memory = job.is_shared and not job.subject.vram
    args.use_pytorch_cross_attention = job.cpu  # as on a GPU. The CPU's own would be compiled again at every call.
    importlib.import_module("cuda_malloc")
    if not args.disable_dynamic_vram:
        import comfy_aimdo.control as aimdo

        aimdo.init()
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_patcher
    import comfy.utils

    comfy.utils.set_progress_bar_enabled(False)
    if not args.disable_dynamic_vram and aimdo.init_devices([(comfy.model_management.get_torch_device().index, 0)]):
        aimdo.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True
