"""What a loader says of its files."""

import dataclasses
import re
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX_MAGIC
from comfyui_tensorrt_anvil.runtime.bundle.model import write_bundle
from comfyui_tensorrt_anvil.runtime.engine import BuiltWith

from .page import BOTH_RENDERERS, PANEL, STATUS, decoding, engine_file, said_until
from support import SIDE, checkpoint
from support.legacy_files import reforge_bundle

MARKUP = "<b>bold</b><img src=a.png> **strong** [link](/a) [[link|http://127.0.0.1/a]] &amp; &#60;b> 模型"
MARKUP_ELEMENTS = "a, img, strong, b:text-is('bold')"


def panel_rows(editor):
    labels, values = (editor.shown(f"{PANEL} {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(labels, values, strict=True))


def test_the_loader_describes_the_chosen_engine(editor, manifest):
    elsewhere = BuiltWith("tensorrt", "10.16.0", "NVIDIA GeForce RTX 4090", "Windows")
    other = dataclasses.replace(manifest, built_with=elsewhere, weight_mode="fixed")
    write_bundle(engine_file(editor, "other.bundle"), other, {})
    engine_file(editor, "cut off.bundle").write_bytes(engine_file(editor, "real.bundle").read_bytes()[:100_000])
    editor.command("Comfy.RefreshNodeDefinitions")
    editor.open({"it": node("AnvilLoad", engine_name="absent.bundle")}, "it")
    panel = editor.expect(editor.shown(PANEL))
    panel.to_contain_text("There is no engine 'absent.bundle'")

    editor.choose("it", "engine_name", "real.bundle")
    panel.to_contain_text("The file suits this machine.")
    expected = {"Model": "SD15", "Checkpoint": checkpoint("sd15").name, "Sizes": f"{SIDE}x{SIDE}", "LoRA": "yes"}
    assert expected.items() <= panel_rows(editor).items()
    editor.expect_whole(PANEL)
    # A panel that was saved or sent would shift the values of inputs that later releases add.
    assert editor.prompt()["it"]["inputs"] == {"engine_name": "real.bundle"}
    assert editor.saved()["nodes"][0]["widgets_values"] == ["real.bundle"]

    editor.choose("it", "engine_name", "other.bundle")
    panel.to_contain_text(re.compile(r"Cannot run on this machine\..*10\.16\.0.*RTX 4090.*the CPU"))
    assert panel_rows(editor)["LoRA"].startswith("no")
    editor.expect_whole(PANEL)

    editor.choose("it", "engine_name", "cut off.bundle")
    panel.to_contain_text(re.compile(r"Cannot be loaded\..*cut off\.bundle is damaged.*export again"))
    shutil.copy(engine_file(editor, "real.bundle"), engine_file(editor, "cut off.bundle"))
    editor.page.keyboard.press("r")
    panel.to_contain_text("The file suits this machine.")

    engine_file(editor, "earlier.bundle").write_bytes(reforge_bundle(b"ftrt" + bytes(100)))
    editor.set("it", "engine_name", "earlier.bundle")
    panel.to_contain_text(re.compile(r"earlier TensorRT pack.*Load it with TensorRTLoader or TensorRTLoaderNode"))
    editor.set("it", "engine_name", "../tensorrt/real.bundle")
    panel.to_contain_text("leaves the tensorrt folder")


@BOTH_RENDERERS
def test_text_from_a_file_stays_text(editor, manifest, nodes_2):
    """The model's name is shown in the panel, and quoted by the error that loading it ends in."""
    model, source = {**manifest.model, "config": MARKUP}, {**manifest.source, "name": MARKUP}
    write_bundle(engine_file(editor, "markup.bundle"), dataclasses.replace(manifest, model=model, source=source), {})
    editor.command("Comfy.RefreshNodeDefinitions")
    editor.use_nodes_2(nodes_2)
    sampling = prompts.sampling("it", SIDE, SIDE, seed=int(nodes_2))
    editor.open({"it": node("AnvilLoad", engine_name="markup.bundle"), **sampling}, "it")
    editor.expect(editor.shown(f"{PANEL} dd").first).to_have_text(MARKUP)
    assert panel_rows(editor)["Checkpoint"] == MARKUP
    editor.expect(editor.shown(PANEL)).to_contain_text("This ComfyUI does not have that kind of model.")
    editor.queue()
    editor.expect(editor.shown(STATUS)).to_contain_text(MARKUP)
    editor.expect_whole(STATUS)
    assert editor.page.locator(".anvil-panel").locator(MARKUP_ELEMENTS).count() == 0
    assert editor.page.locator("img[src='a.png'], b:text-is('bold')").count() == 0

    # The message must not outlive its cause.
    editor.set("it", "engine_name", "real.bundle")
    editor.queue()
    editor.expect(editor.page.locator(STATUS)).to_contain_text("Ran on engines.")


@BOTH_RENDERERS
def test_the_vae_loader_describes_each_half_and_says_why_pytorch_ran(editor, nodes_2):
    editor.use_nodes_2(nodes_2)
    for earlier in engine_file(editor, "").glob("*.rtxplan"):
        earlier.unlink()
    graph = decoding(node("AnvilLoadVAE", vae=("vae", 0), encoder="pytorch"))
    graph["latent"]["inputs"]["width"] += 16 * nodes_2
    said_until(editor, graph, "Nothing ran on engines.*No decoder in the tensorrt folders suits")
    panel = editor.expect(editor.shown(PANEL))
    panel.to_have_text(re.compile("encoderRuns in PyTorch.decoderAn engine that suits is chosen"))

    plan = "vae_decoder_tile_256_21f.rtxplan"
    engine_file(editor, plan).write_bytes(bytes(100))
    editor.set("fast", "decoder", plan)
    panel.to_contain_text("Cannot run on this machine. It is not a TensorRT-RTX plan.")

    plan = "vae_decoder_tile_512_9f.rtxplan"
    engine_file(editor, plan).write_bytes(RTX_MAGIC + bytes(100))
    editor.set("fast", "decoder", plan)
    panel.to_contain_text(re.compile("Cannot run on this machine.*TensorRT-RTX.*the CPU"))
    assert panel_rows(editor)["Holds"] == "decoder for 9 frames, in tiles of 512"
    editor.set("fast", "encoder", plan)
    panel.to_contain_text("holds no encoder")
    editor.expect_whole(PANEL)


@pytest.mark.full
def test_a_vae_loader_that_is_linked_to_an_export_describes_both_engines(editor):
    graph = decoding(node("AnvilLoadVAE", vae=("vae", 0), encoder=("export", 0), decoder=("export", 0)))
    graph["export"] = node("AnvilExportVAE", vae=("vae", 0))
    said_until(editor, graph, "Ran on engines.*On the engine: decoder")
    halves = [re.compile(f"^{half}The file suits this machine.*Holds{half} for") for half in ("encoder", "decoder")]
    editor.expect(editor.shown(f"{PANEL} section")).to_have_text(halves)
    named = editor.page.evaluate("app.graph.getNodeById('export').widgets.at(-1).element.textContent")
    paths = list(engine_file(editor, "").glob("*.vaebundle"))
    assert len(paths) == 2 and all(path.name in named for path in paths)
    for path in paths:
        path.unlink()


@pytest.mark.full
@BOTH_RENDERERS
def test_a_loader_that_is_linked_to_an_export_describes_its_engine(editor, nodes_2):
    editor.use_nodes_2(nodes_2)
    graph = prompts.export(checkpoint("sd15").name, SIDE, SIDE, lora=False, filename_prefix=f"[{nodes_2}] & ~_a_")
    editor.open({**graph, "it": node("AnvilLoad", engine_name=("export", 1))}, "export", "it")
    editor.expect(editor.shown(PANEL)).to_contain_text("names the engine when the workflow runs")
    editor.queue()
    editor.expect(editor.shown(PANEL)).to_contain_text("The file suits this machine.")
    assert panel_rows(editor)["LoRA"].startswith("no")
    editor.expect_whole(PANEL)
    editor.expect(editor.shown(STATUS).filter(has_text="Built.")).to_contain_text(f"[{nodes_2}] & ~_a_")
