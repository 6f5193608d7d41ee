"""A UNet with its tokens before its rows gives the same picture, and spares TensorRT-RTX its copies."""

import re

import onnx
import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export import cutting
from comfyui_tensorrt_anvil.export.passes import planning
from comfyui_tensorrt_anvil.export.tokens_first import with_tokens_first
from comfyui_tensorrt_anvil.export.tracing import obtain_graph
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import RANGED, assert_same_picture, engine, load, unique
from support.controls import controlled, controlnet_for
from support.graphs import spec_for


def operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node]


@pytest.fixture
def built(comfyui, monkeypatch):
    """The graphs that ONNX Runtime gets, once it asks for tokens first."""
    build, graphs = OnnxRuntimeBackend.build, []
    monkeypatch.setattr(OnnxRuntimeBackend, "tokens_first_in", (torch.float32,))
    monkeypatch.setattr(
        OnnxRuntimeBackend, "build", lambda own, graph, *rest: graphs.append(graph) or build(own, graph, *rest)
    )
    return graphs


@pytest.mark.parametrize("kind", ["sd15", pytest.param("sdxl", marks=pytest.mark.full)])
def test_the_picture_is_the_same_at_any_size_and_number_of_rows(built, kind):
    model = load(kind)
    fast = engine(kind, "onnxruntime", filename_prefix=unique("tokens"), **RANGED)
    assert_same_picture(fast, model, **controlled(model, controlnet_for(model)))
    assert_same_picture(fast, model, width=104, height=136, batch=3)
    (graph,) = built
    assert "Softmax" in operators(graph) and "Attention" not in operators(graph)


def test_a_wrong_result_with_tokens_first_gives_way_to_the_traced_graph(built, monkeypatch, log):
    def spoiled(graph, shapes):
        model = onnx.load_from_string(with_tokens_first(graph, shapes))
        for node in (node for node in model.graph.node if node.op_type == "Softmax"):
            node.attribute[0].i = 1
        return model.SerializeToString()

    monkeypatch.setattr(planning, "with_tokens_first", spoiled)
    fast = engine("sd15", "onnxruntime", filename_prefix=unique("spoiled"))
    assert "with tokens first, the engine failed, so it is built without. The new engine does not match" in log.text
    assert ["Attention" in operators(graph) for graph in built] == [False, True]
    assert_same_picture(fast, load("sd15"))


def attentions_and_copies(log):
    kernels = re.findall(r"TacticName: (_gemm_mha|__myl_TranReshMove_)", log)
    return kernels.count("_gemm_mha"), kernels.count("__myl_TranReshMove_")


@pytest.mark.parametrize("target", ["SM75", "SM86", "SM89", "SM120"])
def test_tensorrt_rtx_fuses_every_attention_and_copies_no_heads(builder_log, monkeypatch):
    monkeypatch.setattr(cutting, "ATTENTIONS_A_PIECE", 2)
    spec = spec_for(load("sdxl"), torch.float16, min_batch_size=1)
    graph, shapes = obtain_graph(spec, 23, folders.cache(), ignore_progress).onnx, spec.shape_ranges()
    count = operators(graph).count("Attention")
    assert attentions_and_copies(builder_log((graph, shapes))) == (count, count)
    # In pieces, whose inputs' rows TensorRT cannot know to be equal.
    pieces = cutting.cut_evenly(with_tokens_first(graph, shapes), shapes).pieces
    assert attentions_and_copies(builder_log(*pieces)) == (count, 0)
