"""Workflows in the form in which ComfyUI saved them for the earlier packs: widgets have positions, not names."""

import json
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "data" / "legacy_workflows"
NAMES = sorted(path.stem for path in _FOLDER.glob("*.json"))


def saved(name):
    return json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def as_prompt(workflow, object_info):
    """As the front end does it: each saved value goes to the next widget of the node that is installed now."""
    origins = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        inputs = {slot["name"]: origins[slot["link"]] for slot in node["inputs"]}
        widgets = []
        for name in object_info[node["type"]]["input_order"]["required"]:
            widgets += [] if name in inputs else [name, None] if name == "seed" else [name]
        values = dict(zip(widgets, node["widgets_values"], strict=True))
        values.pop(None, None)  # what happens to a seed after each run
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": {**inputs, **values}}
    return prompt
