"""The denoiser's speed as a bar chart, in SVG, which needs no plotting library in ComfyUI's Python."""

from typing import Any
from xml.etree import ElementTree

from .entries import ACCELERATE, COMPILE, COMPILE_GRAPH, LOAD, PYTORCH, STEADY
from .figures import Data, figure, hardware, model_title, ratio, variant_title, weights

_COLOURS = {PYTORCH: "#bbbbbb", COMPILE: "#88aacc", COMPILE_GRAPH: "#4477aa", LOAD: "#228833", ACCELERATE: "#77bb66"}
_WIDTH, _MARGIN, _LABELS, _LONGEST, _ROW = 800, 16, 290, 370, 20


def chart(data: Data) -> str:
    groups = [(model, speeds) for model in data["models"].values() if (speeds := _speeds(model))]
    fastest = max((speed for _, speeds in groups for speed in speeds.values()), default=1.0)
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", "Speed of one denoiser call, against ComfyUI as it comes", x=_MARGIN, y=28, font_size=17)
    caption = f"{hardware(data)}. Longer is faster." if groups else "Nothing to compare yet: measure `pytorch`."
    _add(svg, "text", caption, x=_MARGIN, y=48, font_size=12, fill="#555555")
    y = 58
    for model, speeds in groups:
        y += _ROW + 6
        _add(svg, "text", f"{model_title(model)}, {weights(model)}", x=_MARGIN, y=y, font_size=13, font_weight="bold")
        for variant, speed in speeds.items():
            y += _ROW
            length = round(_LONGEST * speed / fastest, 1)
            label = f"{speed:.2f}x, {figure(model, variant, STEADY, 'call_seconds') * 1e3:.1f} ms"
            _add(svg, "text", variant_title(data, variant), x=_LABELS - 8, y=y, font_size=12, text_anchor="end")
            _add(svg, "rect", x=_LABELS, y=y - 12, width=length, height=_ROW - 4, fill=_COLOURS[variant])
            _add(svg, "text", label, x=_LABELS + length + 6, y=y, font_size=12)
    svg.attrib.update(width=str(_WIDTH), height=str(y + _MARGIN), viewBox=f"0 0 {_WIDTH} {y + _MARGIN}")
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode")


def _speeds(model: Data) -> dict[str, float]:
    seconds = {variant: figure(model, variant, STEADY, "call_seconds") for variant in _COLOURS}
    return {variant: speed for variant in _COLOURS if (speed := ratio(seconds[PYTORCH], seconds[variant]))}


def _add(svg: ElementTree.Element, tag: str, text: str | None = None, **attributes: Any) -> None:
    spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ElementTree.SubElement(svg, tag, spelled).text = text
