"""Accelerate's speed as bars, in SVG, which needs no plotting library in ComfyUI's Python."""

import math
from typing import Any
from xml.etree import ElementTree

from ..subjects import ATTENTION, COMPILED, KERNELS, PYTORCH, STEADY
from . import Data, hardware, speed, title, weights

_PANELS = {
    ("Time", "against ComfyUI as it comes"): (STEADY, [PYTORCH]),
    ("Time", "against the best torch.compile"): (STEADY, COMPILED),
    ("GPU time", "against ComfyUI, same attention"): (KERNELS, [ATTENTION]),
    ("GPU time", "against the best torch.compile"): (KERNELS, COMPILED),
}
_MARGIN, _LABELS, _PANEL, _ROW, _TOP = 10, 300, 170, 16, 84
_LOSSES, _DOUBLING, _LONGEST = 55, 45, 105  # in pixels: left of the axis, twice the speed, right of the axis
WIN, LOSS = "#77bb66", "#ee8866"


def chart(data: Data) -> str:
    """The scale is logarithmic, so that a loss is as long as the same win."""
    rows = {
        title(model): [speed(model, *peers, part=part) for part, peers in _PANELS.values()]
        for model in data["models"].values()
    }
    rows = {label: speeds for label, speeds in rows.items() if any(speeds)}
    width, height = _LABELS + _PANEL * len(_PANELS), _TOP + _ROW * len(rows)
    size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    font = {"font-family": "sans-serif", "font-size": "11"}
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **font, **size})
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", "Accelerate's speed. Right is faster, and left is slower.", x=_MARGIN, y=20, font_size=15)
    _add(svg, "text", f"{hardware(data)}. {weights(data)}", x=_MARGIN, y=36, fill="#555555")
    for row, label in enumerate(rows):
        _add(svg, "text", label, x=_MARGIN, y=_TOP + _ROW * row)
    for column, (what, against) in enumerate(_PANELS):
        left = _LABELS + _PANEL * column
        axis = left + _LOSSES
        _add(svg, "text", what, x=left, y=54, font_weight="bold")
        _add(svg, "text", against, x=left, y=66, font_size=9.5)
        _add(svg, "line", x1=axis, x2=axis, y1=_TOP - 12, y2=height - 10, stroke="#555555")
        for row, speeds in enumerate(rows.values()):
            if value := speeds[column]:
                y, is_win = _TOP + _ROW * row, value >= 1
                length = round(min(_DOUBLING * abs(math.log2(value)), _LONGEST if is_win else _LOSSES), 1)
                start, colour = (axis, WIN) if is_win else (axis - length, LOSS)
                _add(svg, "rect", x=start, y=y - 10, width=length, height=_ROW - 4, fill=colour)
                side = {"x": axis - 4, "text_anchor": "end"} if is_win else {"x": axis + 4, "fill": "#bb3311"}
                _add(svg, "text", f"{value:.2f}x", y=y, **side)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode")


def _add(svg: ElementTree.Element, tag: str, text: str | None = None, **attributes: Any) -> None:
    spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ElementTree.SubElement(svg, tag, spelled).text = text
