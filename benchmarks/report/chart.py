"""Accelerate's speed as bars, in SVG, which needs no plotting library in ComfyUI's Python."""

import math
from typing import Any
from xml.etree import ElementTree

from ..subjects import ATTENTION, COMPILED, KERNELS, PYTORCH, STEADY, WORKFLOWS
from . import Data, hardware, speed, title, weights

_PEERS = (PYTORCH, ATTENTION, *COMPILED)
_PANELS = (
    (STEADY, "Time", "against ComfyUI as it comes", [PYTORCH]),
    (STEADY, "Time", "against the fastest peer", _PEERS),
    (KERNELS, "GPU time", "against ComfyUI, best attention", [PYTORCH, ATTENTION]),
    (KERNELS, "GPU time", "against the fastest peer", _PEERS),
)
_LEGEND = "Peers: ComfyUI with either attention kernel, and torch.compile in each form. * No torch.compile figure."
_MARGIN, _LETTER, _PANEL, _LONGEST, _ROW, _TOP = 10, 6, 180, 80, 17, 90
WIN, LOSS = "#77bb66", "#ee8866"


def chart(data: Data) -> str:
    """Scales are logarithmic, so that a loss is as long as the same win. The two panels of a figure share one."""
    models = sorted(
        data["models"].values(), key=lambda model: (model["subject"]["task"] not in WORKFLOWS, title(model))
    )
    rows = [(model, [speed(model, *peers, part=part) for part, _, _, peers in _PANELS]) for model in models]
    rows = [(model, speeds) for model, speeds in rows if any(speeds)]
    extents = dict.fromkeys((STEADY, KERNELS), 0.5)
    for _, speeds in rows:
        for (part, *_), value in zip(_PANELS, speeds, strict=True):
            extents[part] = max(extents[part], abs(math.log2(value or 1)))
    labels = _MARGIN + _LETTER * max((len(title(model)) for model, _ in rows), default=0)
    width, bottom = labels + _PANEL * len(_PANELS), _TOP + _ROW * len(rows)
    size = {"width": str(width), "height": str(bottom + 16), "viewBox": f"0 0 {width} {bottom + 16}"}
    font = {"font-family": "sans-serif", "font-size": "11"}
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **font, **size})
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", "Accelerate's speed: green is faster, and red is slower", x=_MARGIN, y=20, font_size=15)
    _add(svg, "text", f"{hardware(data)}. {weights(data)}", x=_MARGIN, y=36, fill="#555555")
    _add(svg, "text", _LEGEND, x=_MARGIN, y=bottom + 6, fill="#555555")
    for row, (model, _) in enumerate(rows):
        _add(svg, "text", title(model), x=_MARGIN, y=_TOP + _ROW * row)
    for column, (part, what, against, peers) in enumerate(_PANELS):
        axis = labels + _PANEL * column + _PANEL // 2
        _add(svg, "text", what, x=axis, y=58, font_weight="bold", text_anchor="middle")
        _add(svg, "text", against, x=axis, y=71, font_size=10, text_anchor="middle")
        _add(svg, "line", x1=axis, x2=axis, y1=_TOP - 12, y2=bottom - 12, stroke="#555555")
        for row, (model, speeds) in enumerate(rows):
            if value := speeds[column]:
                y, length = _TOP + _ROW * row, round(_LONGEST * abs(math.log2(value)) / extents[part], 1)
                start, colour = (axis, WIN) if value >= 1 else (axis - length, LOSS)
                _add(svg, "rect", x=start, y=y - 10, width=length, height=_ROW - 4, fill=colour)
                side = {"x": axis - 4, "text_anchor": "end"} if value >= 1 else {"x": axis + 4, "fill": "#bb3311"}
                mark = "*" if peers is _PEERS and not speed(model, *COMPILED, part=part) else ""
                _add(svg, "text", f"{mark}{value:.2f}x", y=y, **side)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode")


def _add(svg: ElementTree.Element, tag: str, text: str | None = None, **attributes: Any) -> None:
    spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ElementTree.SubElement(svg, tag, spelled).text = text
