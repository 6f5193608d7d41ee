"""What a node says of its workflow's latest run."""

import re
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae

from .page import BOTH_RENDERERS, PANEL, STATUS, decoding, engine_file, said_until
from support import SIDE, checkpoint
from support.adapters import kohya


def accelerated(model="fast"):
    return {
        "loader": prompts.unet_loader(checkpoint("sd15").name),
        # No other test builds for this one size, so the first run here has to.
        "fast": node("AnvilAccelerate", model=("loader", 0), shapes="exact"),
        "patched": node("PerturbedAttentionGuidance", model=("fast", 0)),
        **prompts.sampling(model, 64, 192, steps=3),
    }


def state(editor):
    return editor.expect(editor.shown(f"{STATUS} section"))


def run(editor):
    with editor.page.expect_response("**/api/prompt"):
        editor.queue()
    editor.wait_until_idle()


@BOTH_RENDERERS
def test_accelerate_says_what_it_does_and_what_that_gained(editor, nodes_2):
    editor.use_nodes_2(nodes_2)
    size = {"latent": prompts.sampling("fast", 64, 192 + 16 * nodes_2)["latent"]}
    said = said_until(
        editor, accelerated() | size, r"Ran on engines.*Speed-up\d\.\d\dx.*Time.*Build\d.*In PyTorch0% of"
    )
    assert re.search("Tracing|Building engines, once", said)
    said_until(
        editor, accelerated("patched") | size, r"Ran partly in PyTorch.*In PyTorch\d+% of.*PerturbedAttentionGuidance"
    )
    state(editor).to_have_attribute("data-state", "partial")


@pytest.mark.full
@BOTH_RENDERERS
def test_a_status_stays_with_its_tab_through_undo_and_reload_and_goes_with_its_cause(editor, manifest, nodes_2):
    page, status = editor.page, editor.page.locator(STATUS)
    editor.use_nodes_2(nodes_2)
    shutil.copy(engine_file(editor, "real.bundle"), engine_file(editor, "mine.bundle"))
    editor.command("Comfy.RefreshNodeDefinitions")
    graph = {
        "it": node("AnvilLoad", engine_name="mine.bundle"),
        **prompts.sampling("it", SIDE, SIDE, 2 + nodes_2, 9999),
    }
    editor.open(graph, "it")
    editor.queue()
    state(editor).to_contain_text("Ran on engines.")
    first = editor.tab()

    editor.open_file(editor.saved(), "copy")  # as when its picture is dropped on the page: even the graph's id is equal
    editor.server.request("/interrupt", {})
    editor.wait_until_idle()
    editor.expect(editor.shown(PANEL)).to_contain_text("The file suits")
    page.wait_for_timeout(500)
    editor.expect(status).to_be_empty()
    editor.switch_to(first)
    state(editor).to_contain_text("Cancelled.")

    editor.set("sampler", "steps", 2)
    editor.set("latent", "width", 192)
    run(editor)
    state(editor).to_have_attribute("data-state", "failed")
    editor.set("latent", "width", SIDE)
    editor.command("Comfy.Undo")
    page.wait_for_function("app.graph.getNodeById('latent').widgets[0].value === 192")
    page.wait_for_timeout(500)  # Nodes 2.0 shows the earlier node's panel until it is replaced
    state(editor).to_contain_text("max_width = 192")
    editor.expect_whole(STATUS)

    editor.set("latent", "width", SIDE)
    run(editor)
    state(editor).to_have_attribute("data-state", "success")
    editor.reload()
    state(editor).to_have_attribute("data-state", "success")

    page.mouse.click(*editor.point_at("it"))
    for expected in (0, 1):
        page.keyboard.press("Control+b")
        state(editor).to_have_count(expected)

    engine_file(editor, "mine.bundle").unlink()
    editor.queue()
    editor.expect(editor.shown(PANEL)).to_contain_text("There is no engine 'mine.bundle'")
    editor.expect(status).to_be_empty()


@pytest.mark.full
@BOTH_RENDERERS
def test_a_success_is_not_shown_for_a_model_that_has_changed(editor, manifest, nodes_2):
    def expect(name):
        editor.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")
        editor.page.wait_for_timeout(500)
        state(editor).to_have_attribute("data-state", name)

    editor.use_nodes_2(nodes_2)
    save(kohya("sd15"), editor.server.base / "models" / "loras" / "fits.safetensors")
    shutil.copy(engine_file(editor, "real.bundle"), path := engine_file(editor, "brief.bundle"))
    editor.command("Comfy.RefreshNodeDefinitions")
    graph = {"it": node("AnvilLoad", engine_name="brief.bundle"), **prompts.sampling("lora", SIDE, SIDE, steps=2)}
    editor.open({**graph, "lora": node("LoraLoaderModelOnly", model=("it", 0), lora_name="fits.safetensors")}, "it")
    editor.set("sampler", "control_after_generate", "randomize")
    run(editor)
    state(editor).to_contain_text("patched weights reached the engine")
    for target, name, other, own in (("lora", "strength_model", 0, 1), ("it", "engine_name", "real.bundle", path.name)):
        editor.set(target, name, other)
        state(editor).to_have_text("–Changed since the latest run.")  # noqa: RUF001
        editor.set(target, name, own)
        expect("success")
    for change, name in (("lora.mode = 4", "idle"), ("lora.mode = 0", "success"), ("app.graph.remove(lora)", "idle")):
        editor.page.evaluate(f"() => {{ const lora = app.graph.getNodeById('lora'); {change}; }}")
        expect(name)
    editor.command("Comfy.Undo")
    expect("success")
    path.unlink()
    editor.command("Comfy.RefreshNodeDefinitions")
    expect("idle")


@BOTH_RENDERERS
def test_a_node_in_a_subgraph_reports_there_and_on_the_subgraph_node(editor, manifest, nodes_2, tmp_path):
    page = editor.page
    editor.use_nodes_2(nodes_2)
    editor.command("Comfy.RefreshNodeDefinitions")
    graph = {"it": node("AnvilLoad"), "name": node("PrimitiveString", value="real.bundle")}
    graph["it"]["inputs"]["engine_name"] = ("name", 0)
    editor.open({**graph, "freeu": node("FreeU", model=("it", 0)), **prompts.sampling("freeu", SIDE, SIDE)}, "it")
    # Without its link, the subgraph's input is a promoted widget.
    page.evaluate(
        """() => {
            window.host = app.graph.convertToSubgraph(new Set([app.graph.getNodeById("it")])).node;
            host.disconnectInput(0);
            host.widgets[0].value = "real.bundle";
            host.subgraph.nodes[0].widgets[0].value = "absent.bundle";
        }"""
    )
    run(editor)
    card = editor.shown(".anvil-card")
    editor.expect(card).to_contain_text("Load Engine: The engine does not contain the patch from FreeU.")
    box, (left, top) = card.bounding_box(), page.evaluate("app.canvasPosToClientPos(host.pos)")
    assert abs(box["x"] - left) < 2 and 0 < box["y"] - top < 200
    page.screenshot(path=tmp_path / "outside.png")
    page.evaluate("app.canvas.openSubgraph(host.subgraph, host)")
    state(editor).to_contain_text("does not contain the patch from FreeU.")
    editor.expect(editor.shown(PANEL)).to_contain_text("The file suits this machine.")
    editor.expect(card).to_have_count(0)


@pytest.mark.full
@BOTH_RENDERERS
def test_accelerate_in_a_subgraph_shows_its_figures_outside(editor, nodes_2):
    editor.use_nodes_2(nodes_2)
    graph = {**accelerated("patched"), "patched": node("FreeU", model=("fast", 0), b1=1.1 + nodes_2)}
    editor.open(graph, "fast")
    editor.page.evaluate("void app.graph.convertToSubgraph(new Set([app.graph.getNodeById('fast')]))")
    run(editor)
    editor.expect(editor.shown(".anvil-card summary")).to_contain_text(re.compile(r"Accelerate Model: [\d.]+x. Ran on"))
    editor.shown(".anvil-card summary").click()
    editor.expect(editor.shown(".anvil-card dl")).to_contain_text("In PyTorch0% of the work")


@pytest.mark.full
@BOTH_RENDERERS
def test_accelerate_vae_goes_on_building_after_a_reload_and_stops_at_cancel(editor, nodes_2):
    editor.use_nodes_2(nodes_2)
    save(random_vae("wan", seed=28 + nodes_2), editor.server.base / "models" / "vae" / f"{nodes_2}.safetensors")
    editor.command("Comfy.RefreshNodeDefinitions")
    graph = decoding(node("AnvilAccelerateVAE", vae=("vae", 0)))
    graph["vae"] = node("VAELoader", vae_name=f"{nodes_2}.safetensors")
    editor.open({**graph, "vae": node("SlowToBuild", vae=("loader", 0)), "loader": graph["vae"]}, "fast")
    editor.queue()
    state(editor).to_contain_text("Building")
    editor.reload()
    state(editor).to_contain_text("Building")
    editor.command("Comfy.Interrupt")
    state(editor).to_have_attribute("data-state", "stopped")
    assert "Building" not in editor.shown(STATUS).inner_text()
    said_until(editor, graph, r"Ran on engines.*Build\d")


@pytest.mark.full
@BOTH_RENDERERS
def test_a_cancelled_export_does_not_go_on_saying_that_it_builds(editor, nodes_2):
    editor.use_nodes_2(nodes_2)
    editor.page.evaluate("window.building = false")
    editor.open(prompts.export(checkpoint("sd15").name, 192, 64), "export")
    editor.page.evaluate("app.api.addEventListener('progress', () => (window.building = true), { once: true })")
    editor.queue()
    editor.page.wait_for_function("window.building")
    editor.command("Comfy.Interrupt")
    editor.expect(editor.shown(STATUS)).to_contain_text("Cancelled.")
    assert "Building" not in editor.shown(STATUS).inner_text()
