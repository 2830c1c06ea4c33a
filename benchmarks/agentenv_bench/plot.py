"""Draws the times as bars on a logarithmic scale, in SVG."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from agentenv_bench.report import Measure

_SIDES = (("aenv", "#1f6feb"), ("floor", "#2da44e"), ("stock", "#9a9a9a"))
_LEFT, _TOP, _DECADE, _BAR, _GAP = 270, 50, 110, 11, 10


def _add(svg: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(svg, tag, named).text = text


def draw(measures: Sequence[Measure], title: str) -> str:
    """Those in milliseconds that have something to be compared with."""
    shown = [each for each in measures if each.unit == "ms" and (each.stock or each.floor)]
    rows = [
        [(getattr(m, side), colour) for side, colour in _SIDES if getattr(m, side)] for m in shown
    ]
    decades = math.ceil(math.log10(max([10, *(figures.p50 for row in rows for figures, _ in row)])))
    width = _LEFT + decades * _DECADE + 60
    height = _TOP + sum(len(row) * _BAR + _GAP for row in rows) + 25
    size = {"width": str(width), "height": str(height), "font-size": "11"}
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", **size}
    )
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", f"Medians, in milliseconds: {title}", x=10, y=18)
    for number, (side, colour) in enumerate(_SIDES):
        _add(svg, "text", f"■ {side}", x=_LEFT + 60 * number, y=38, fill=colour)
    for decade in range(decades + 1):
        x = _LEFT + decade * _DECADE
        _add(svg, "line", x1=x, x2=x, y1=_TOP, y2=height - 25, stroke="#ddd")
        _add(svg, "text", f"{10**decade:,}", x=x, y=height - 10, text_anchor="middle")
    y = _TOP
    for measure, row in zip(shown, rows, strict=True):
        _add(
            svg,
            "text",
            measure.name,
            x=_LEFT - 8,
            y=y + len(row) * _BAR // 2 + 4,
            text_anchor="end",
        )
        for figures, colour in row:
            length = round(_DECADE * math.log10(max(1, figures.p50)))
            _add(svg, "rect", x=_LEFT, y=y, width=length, height=_BAR - 1, fill=colour)
            _add(svg, "text", f"{figures.p50:,.0f}", x=_LEFT + length + 4, y=y + _BAR - 2)
            y += _BAR
        y += _GAP
    indent(svg)
    return tostring(svg, "unicode") + "\n"
