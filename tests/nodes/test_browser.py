"""What a user sees: ComfyUI's own front end in headless Chromium. Each test leaves a screenshot in its tmp_path."""

import dataclasses
import json
import re
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.cli.comfyui import PACK
from comfyui_tensorrt_anvil.runtime.backends.trt_library import RTX_MAGIC
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.engine import BuiltWith

from support import SIDE, checkpoint, export, load, slow_except, slow_node
from support.adapters import kohya
from support.browser import open_comfyui
from support.legacy_files import reforge_bundle
from support.raw_bundles import never_timed

MODULE = "ComfyUI-TensorRT-Anvil"
EXAMPLES = sorted(path.stem.removeprefix("Anvil - ") for path in (PACK / "example_workflows").glob("*.json"))
MODEL_FOLDERS = (
    "checkpoints", "diffusion_models", "text_encoders", "vae", "loras", "controlnet", "upscale_models",
    "frame_interpolation",
)  # fmt: skip
MARKUP = "<b>bold</b><img src=a.png> **strong** [link](/a) [[link|http://127.0.0.1/a]] &amp; &#60;b> 模型"
MARKUP_ELEMENTS = "a, img, strong, b:text-is('bold')"
PANEL, STATUS = ".anvil-engines", ".anvil-status"
BOTH_RENDERERS = pytest.mark.parametrize(
    "nodes_2", [False, pytest.param(True, marks=pytest.mark.full)], ids=["canvas", "nodes_2"]
)


def example(name):
    return json.loads((PACK / "example_workflows" / f"Anvil - {name}.json").read_text(encoding="utf-8"))


def install_files(base):
    """A real model and VAE. The examples' files are empty, as validation needs only their names."""
    for name in re.findall(r'"([\w.-]+\.(?:safetensors|png|mp4))"', json.dumps(list(map(example, EXAMPLES)))):
        for folder in [f"models/{each}" for each in MODEL_FOLDERS] if name.endswith("safetensors") else ["input"]:
            (base / folder).mkdir(parents=True, exist_ok=True)
            (base / folder / name).touch()
    shutil.copy(checkpoint("sd15"), base / "models" / "diffusion_models")
    save(random_vae("wan", seed=27), base / "models" / "vae" / "wan.safetensors")
    (base / "models" / "tensorrt").mkdir()
    (base / "custom_nodes").mkdir()
    shutil.copy(slow_node.__file__, base / "custom_nodes")


@pytest.fixture(scope="module")
def tab(comfyui, tmp_path_factory):
    base = tmp_path_factory.mktemp("browser")
    install_files(base)
    with open_comfyui(base) as editor:
        yield editor


@pytest.fixture
def editor(tab, tmp_path):
    yield tab
    tab.page.screenshot(path=tmp_path / "page.png")
    print(f"The page: {tmp_path / 'page.png'}\n{tab.server.log()[-3000:]}")
    tab.page.keyboard.press("Escape")
    tab.wait_until_idle()
    tab.use_nodes_2(False)
    errors, tab.errors = tab.errors, []
    assert not errors


@pytest.fixture(scope="module")
def manifest(tab):
    """Of a real export, which the server has as real.bundle."""
    path = engine_file(tab, "real.bundle")
    path.write_bytes(never_timed(folders.engine_path(export(load("sd15"), "onnxruntime"))))
    return open_bundle(path).manifest


def engine_file(editor, name):
    return editor.server.base / "models" / "tensorrt" / name


def our_nodes(editor):
    schemas = editor.server.request("/object_info")
    ours = {name: schema for name, schema in schemas.items() if schema["python_module"] == f"custom_nodes.{MODULE}"}
    assert {"AnvilAccelerate", "AnvilExport", "AnvilLoad"} <= set(ours)
    return ours


def tooltips(schema):
    inputs = {**schema["input"].get("required", {}), **schema["input"].get("optional", {})}
    return {name: options[1].get("tooltip") for name, options in inputs.items()}


def panel_rows(editor):
    labels, values = (editor.shown(f"{PANEL} {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(labels, values, strict=True))


def accelerated(model="fast"):
    return {
        "loader": prompts.unet_loader(checkpoint("sd15").name),
        # No other test builds for this one size, so the first run here has to.
        "fast": node("AnvilAccelerate", model=("loader", 0), shapes="exact"),
        "patched": node("PerturbedAttentionGuidance", model=("fast", 0)),
        **prompts.sampling(model, 64, 192, steps=3),
    }


def decoding(fast):
    return {
        "vae": node("VAELoader", vae_name="wan.safetensors"),
        "fast": fast,
        "latent": node("EmptyHunyuanLatentVideo", width=64, height=64, length=1),
        "decode": node("VAEDecode", vae=("fast", 0), samples=("latent", 0)),
        "preview": node("PreviewImage", images=("decode", 0)),
    }


def said_until(editor, prompt, outcome):
    """Run the prompt. Gives all that its node 'fast' has shown by the end."""
    editor.open(prompt, "fast")
    editor.page.evaluate(
        """selector => {
            const panel = app.graph.getNodeById("fast").widgets.find(({ name }) => name === "anvil_status");
            const status = panel.element.querySelector(selector);
            window.said = [];
            new MutationObserver(() => said.push(status.textContent)).observe(status, { childList: true });
        }""",
        STATUS,
    )
    editor.queue()
    editor.expect(editor.shown(STATUS)).to_contain_text(re.compile(outcome))
    editor.expect_whole(STATUS)
    editor.wait_until_idle()
    return "\n".join(editor.page.evaluate("said"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_links_each_model_but_the_users_own_lora(name):
    for each in example(name)["nodes"]:
        files = [value for value in each.get("widgets_values", ()) if str(value).endswith(".safetensors")]
        links = each["properties"].get("models", [])
        assert [link["name"] for link in links] == files or each["type"] == "LoraLoader"
        assert all(f"/{link['name']}" in link["url"] and link["directory"] in MODEL_FOLDERS for link in links)


@pytest.mark.parametrize("name", slow_except(EXAMPLES, "8-bit Z-Image Turbo", "Export then load", "Image upscale"))
def test_an_example_opens_from_the_template_browser_and_is_valid(editor, name):
    page, workflow = editor.page, example(name)
    editor.command("Comfy.BrowseTemplates")
    page.get_by_role("dialog").get_by_text(MODULE, exact=True).click()
    editor.expect(page.get_by_test_id(re.compile("^template-workflow-Anvil"))).to_have_count(len(EXAMPLES))
    card = page.get_by_test_id(f"template-workflow-Anvil - {name}")
    card.scroll_into_view_if_needed()
    editor.expect(card.locator("img").first).to_have_js_property("naturalWidth", 400)
    card.click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename.endsWith(name)", arg=name)

    assert page.evaluate("app.graph.nodes.map(({type}) => type).filter(t => !LiteGraph.registered_node_types[t])") == []
    # The front end drops or repairs a bad link, and fills in a missing value, without a word.
    prompt, nodes = editor.prompt(), {each["id"]: each for each in workflow["nodes"]}
    for link, origin, output, target, slot, kind in workflow["links"]:
        source, socket = nodes[origin]["outputs"][output], nodes[target]["inputs"][slot]
        assert link in source["links"] and socket["link"] == link and source["type"] == kind
        assert prompt[str(target)]["inputs"][socket["name"]] == [str(origin), output]
    for opened in editor.saved()["nodes"]:
        assert opened.get("widgets_values", []) == nodes[opened["id"]].get("widgets_values", []), opened["type"]
    assert any(each["class_type"].startswith("Anvil") for each in prompt.values())
    # The server checks each link's type and each value. The run then stops at the first empty file.
    assert editor.server.request("/prompt", {"prompt": prompt, "client_id": "another"})["node_errors"] == {}


def test_every_input_and_output_has_a_tooltip(editor):
    for name, schema in our_nodes(editor).items():
        assert schema["description"] and all(tooltips(schema).values()) and all(schema["output_tooltips"]), name


@pytest.mark.parametrize("prefix", ["AnvilLoad", pytest.param("", marks=pytest.mark.full, id="every_node")])
def test_tooltips_appear_under_the_mouse(editor, prefix):
    for name, schema in our_nodes(editor).items():
        if name.startswith(prefix):
            editor.open({"it": node(name)}, "it")
            for input_name, tooltip in tooltips(schema).items():
                editor.page.mouse.move(*editor.point_at("it", input_name), steps=2)
                editor.expect(editor.page.locator(".node-tooltip")).to_have_text(tooltip)


def test_every_node_has_a_help_page(editor):
    names = sorted(our_nodes(editor))
    assert names == sorted(path.stem for path in (PACK / "web" / "docs").iterdir())
    editor.open({name: node(name) for name in names}, names[0])
    editor.page.mouse.click(*editor.point_at(names[0]))
    editor.page.get_by_test_id("info-button").click()
    for name in names:
        editor.page.evaluate("id => app.canvas.selectItems([app.graph.getNodeById(id)])", name)
        title = (PACK / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8").splitlines()[0]
        editor.expect(editor.page.locator(".node-help-content h1")).to_have_text(title.removeprefix("# "))
    editor.page.get_by_test_id("properties-panel").get_by_label("Toggle properties panel").click()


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
