"""Recording GPU work, with the allocator that ComfyUI starts with."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FAILING = """
import runpy, sys
runpy.run_path(sys.argv[1])["import_pack"]()
import torch
from comfyui_tensorrt_anvil.runtime.program.cuda_graphs import Replay

def work(x):
    held = x * 2
    raise ValueError(held.shape)

x = torch.ones(2**20, device="cuda")
try:
    Replay(work, x, x)
except ValueError:
    pass
print(Replay(torch.neg, x, x)(x).mean().item())
"""


@pytest.mark.gpu
def test_an_error_during_a_recording_does_not_end_the_process():
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [sys.executable, "-c", FAILING, Path(__file__).parents[3] / "run.py"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False, timeout=300)
    assert (done.returncode, done.stdout.strip()) == (0, "-1.0"), done.stderr
