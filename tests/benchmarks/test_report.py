"""The table, targets and chart of made-up figures."""

import collections
import dataclasses
from xml.etree import ElementTree

import pytest

from comfyui_tensorrt_anvil.benchmarks.report.chart import LOSS, WIN
from comfyui_tensorrt_anvil.benchmarks.report.results import Results
from comfyui_tensorrt_anvil.benchmarks.subjects import SUBJECTS, Settings
from comfyui_tensorrt_anvil.benchmarks.worker.measure import kernel_figures
from comfyui_tensorrt_anvil.runtime.errors import AnvilError

Kernel = collections.namedtuple("Kernel", "key count self_device_time_total")
GPU = {"gpu": "A GPU", "cpu": "A CPU", "system": "Linux", "versions": {"PyTorch": "2"}}


def add(results, name, part, form="", more=None, **seconds):
    results.enter(name, dataclasses.replace(SUBJECTS[name], formats=(form,)))
    for variant, value in seconds.items():
        results.record(name, variant, part, {"seconds": value, **(more or {}).get(variant, {})})
    return {each["what"]: (round(each["value"], 2), each["verdict"]) for each in results.data["targets"]}


def test_gpu_time_is_judged_against_the_same_attention_and_the_fastest_compiled_peer(tmp_path):
    seconds = {"pytorch": 40, "attention": 24, "compile": 30, "compile_blocks": 18, "accelerate": 20}
    assert add(Results(tmp_path, GPU, Settings()), "flux", "kernels", "int8", **seconds) == {
        "GPU time against ComfyUI, 8 bits": (1.2, "floor met"),
        "GPU time against torch.compile, 8 bits": (0.9, "MISSED"),
    }


def test_costs_and_a_controlnets_gain_are_judged(tmp_path):
    results = Results(tmp_path, GPU, Settings())
    calls = {"accelerate": {"call_seconds": 0.04}, "compile_graph": {"call_seconds": 0.048}}
    add(results, "sdxl", "steady", more=calls, attention=2, compile_graph=1, accelerate=1)
    add(results, "sdxl", "cold", accelerate=40)
    assert add(results, "sdxl_controlnet", "steady", attention=3.4, accelerate=2) == {
        "A call against torch.compile in a CUDA graph": (1.2, "goal met"),
        "A sampler against the sum of its calls": (1.25, "MISSED"),
        "The first picture": (40, "floor met"),
        "A sampler against ComfyUI, with a ControlNet": (1.7, "MISSED"),
    }
    assert "| SDXL with a ControlNet | 1.7x | 1.8x | - | MISSED |" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize("gigabytes", [7, 11])
def test_only_a_model_that_fills_the_card_counts_as_one_that_does_not_fit(tmp_path, gigabytes):
    results, peak = Results(tmp_path, GPU, Settings()), {"attention": {"peak_vram_bytes": gigabytes * 2**30}}
    judged = add(results, "flux_12gb", "steady", "int8", peak, attention=3, accelerate=2)
    assert judged == ({"A model that does not fit, against ComfyUI": (1.5, "goal met")} if gigabytes == 11 else {})


def test_a_compilers_failure_is_one_line_with_its_cause(tmp_path):
    failure = "Traceback:\ntorch._dynamo.exc.TorchRuntimeError: No data pointer. See it.\n\nSet TORCHDYNAMO_VERBOSE=1"
    add(Results(tmp_path, GPU, Settings()), "sdxl", "steady", more={"compile": {"failed": failure}}, compile=None)
    assert (tmp_path / "table.md").read_text().endswith("Failed: TorchRuntimeError: No data pointer\n")


def test_nothing_is_judged_without_a_gpu(tmp_path):
    results = Results(tmp_path, {**GPU, "gpu": None}, Settings())
    assert add(results, "esrgan", "steady", pytorch=4, accelerate=1) == {
        "An upscale against ComfyUI": (4, "not judged")
    }


def test_the_chart_draws_a_loss_as_long_as_a_win(tmp_path):
    add(Results(tmp_path, GPU, Settings()), "sdxl", "steady", pytorch=4, compile=1, accelerate=2)
    _, win, loss = ElementTree.parse(tmp_path / "chart.svg").findall("{*}rect")
    assert (win.get("fill"), loss.get("fill")) == (WIN, LOSS) and win.get("width") == loss.get("width")


def test_results_of_another_machine_are_not_mixed_in(tmp_path):
    Results(tmp_path, GPU, Settings()).save()
    with pytest.raises(AnvilError, match="PyTorch = 2, not 3"):
        Results(tmp_path, {**GPU, "versions": {"PyTorch": "3"}}, Settings())


def test_kernels_are_sorted_by_kind_and_transfers_do_not_count():
    sizes = {
        "nvjet_tst_256x128_64x4_2x1_v_bz_coopA_TNT": 16,
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16": 8,
        "sm90_xmma_fprop_implicit_gemm_f16f16_f16f32": 4,
        "triton_poi_fused__scaled_dot_product_flash_attention_convolution_1": 2,
        "Memcpy HtoD (Pinned -> Device)": 64,
    }
    figures = kernel_figures([Kernel(name, 3, took * 5e5) for name, took in sizes.items()])
    assert [figures[kind] for kind in ("matmuls", "attention", "convolutions", "rest", "seconds")] == [8, 4, 2, 1, 15]
    assert figures["largest"][1].startswith("8000.000 ms, 3 launches, matmuls: nvjet")
    with pytest.raises(RuntimeError, match="saw no kernel"):
        kernel_figures([])
