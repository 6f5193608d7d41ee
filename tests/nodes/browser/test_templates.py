"""The templates, tooltips and help pages."""

import re

import pytest

from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.cli.comfyui import PACK

from .page import EXAMPLES, MODEL_FOLDERS, example
from support import slow_except

MODULE = "ComfyUI-TensorRT-Anvil"


def our_nodes(editor):
    schemas = editor.server.request("/object_info")
    ours = {name: schema for name, schema in schemas.items() if schema["python_module"] == f"custom_nodes.{MODULE}"}
    assert {"AnvilAccelerate", "AnvilExport", "AnvilLoad"} <= set(ours)
    return ours


def tooltips(schema):
    inputs = {**schema["input"].get("required", {}), **schema["input"].get("optional", {})}
    return {name: options[1].get("tooltip") for name, options in inputs.items()}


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
