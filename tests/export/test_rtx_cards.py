"""Plans for each series of RTX cards, built without a GPU. `run.py test` runs these on the newest TensorRT-RTX."""

import comfy.sd
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.settings import engine_dtype
from comfyui_tensorrt_anvil.export.vae.build import VaeBuild
from comfyui_tensorrt_anvil.export.vae.source import VaeSource
from comfyui_tensorrt_anvil.runtime.backends.trt_backend import TensorRTBackend
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX, TURING, load_library
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle
from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError
from comfyui_tensorrt_anvil.runtime.program.format_1 import LISTING, built_listing
from comfyui_tensorrt_anvil.runtime.program.stored import part_of_plan
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress
from comfyui_tensorrt_anvil.runtime.vae.layout import STILL, STREAMED, VaeLayout

from support import load
from support.format_1 import unpacked
from support.graphs import PARTITIONS, assert_builds, choose_partition, spec_for
from support.table import CASES
from support.vaes import narrow  # noqa: F401

pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no build for this platform")
pytestmark = pytest.mark.cards

CARDS = {"sm_75": TURING, "sm_86": (8, 6), "sm_89": (8, 9), "sm_120": (12, 0)}


def backend_for(card):
    return TensorRTBackend(load_library(RTX), torch.device("cpu"), folders.cache(), CARDS[card])


def comfyuis_dtype(dtypes, card):
    return next(dtype for dtype in (*dtypes, torch.float32) if dtype != torch.bfloat16 or CARDS[card] != TURING)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", [case for case in CASES if case.quick], ids=lambda case: case.id)
def test_each_architecture_builds_in_the_dtype_that_comfyui_takes_there(comfyui, case, card):
    model, backend = load(case.kind), backend_for(card)
    dtype = comfyuis_dtype(model.model.model_config.supported_inference_dtypes, card)
    if (dtype, card) == (torch.float32, "sm_75"):
        with pytest.raises(UnsupportedError, match=r"RTX 20.*fp32"):
            engine_dtype(dtype, "auto", backend)
        dtype = torch.float16  # as with `precision` fp16
    spec = spec_for(model, engine_dtype(dtype, "auto", backend), **case.export)
    assert_builds(model, spec, backend)


@pytest.mark.parametrize("partition", PARTITIONS)
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.id, marks=() if case.id == "sd3" else pytest.mark.full) for case in CASES]
)
def test_each_model_builds_in_each_partition(comfyui, case, partition, monkeypatch):
    choose_partition(monkeypatch, partition)
    model = load(case.kind)
    assert_builds(model, spec_for(model, torch.float16, **case.export), backend_for("sm_86"))


@pytest.mark.parametrize("card", ["sm_75", *(pytest.param(card, marks=pytest.mark.full) for card in list(CARDS)[1:])])
@pytest.mark.parametrize("kind", ["sd", "wan", "seedvr2"])
def test_each_vae_builds_in_the_dtype_that_comfyui_takes_there(kind, card):
    dtype = comfyuis_dtype(comfy.sd.VAE(sd=random_vae(kind)).working_dtypes, card)
    layout = VaeLayout("decoder", STREAMED, 256) if kind == "seedvr2" else VaeLayout("decoder", STILL)
    build = VaeBuild(VaeSource(comfy.sd.VAE(sd=random_vae(kind), dtype=dtype)), layout, backend_for(card))
    assert build.dtype == dtype and tuple(build.plans(ignore_progress)) == layout.engines


def test_format_1s_listed_subgraphs_build_as_they_load(comfyui):
    plan = open_bundle(folders.engine_path(unpacked("pytorch_pieces.bundle"))).section("plan")
    listings = [part_of_plan(plan, name.removesuffix(LISTING)) for name in plan if name.endswith(LISTING)]
    assert listings and all(built_listing(each, backend_for("sm_86"))["engine"].nbytes > 2**10 for each in listings)
