"""A profile as one self-contained HTML page. It is built as a tree, so a name from the model stays text."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from xml.etree.ElementTree import Element, tostring

from oarlock.cli.kernels import FIGURES, LABELS, KernelTime, by_algorithm, slowest_first
from oarlock.cli.terminal import printable

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8a7d00", "#777777")
WIDTH, HEIGHT, MARGIN = 900, 440, 56

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 76em; padding: 0 1em; color: #222 }
h1 { font-size: 1.4em; overflow-wrap: anywhere }
h2 { font-size: 1.1em; margin-top: 1.8em }
svg { width: 100%; max-width: 900px; font-size: 13px }
circle { fill-opacity: .65; stroke: white }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e4e4 }
th:nth-child(-n+5), td:nth-child(-n+5) { text-align: right; white-space: nowrap }
td:nth-child(6), td:nth-child(7) { white-space: pre }
tr:target { background: #fff3c4 }
.timeline { display: flex; height: 2.2em }
.timeline a { box-shadow: inset -1px 0 #fff8 }
.key { display: inline-block; margin-right: 1.4em }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
"""


@dataclass(frozen=True)
class Roofs:
    gflops: float
    gbps: float


def tag(name: str, /, *contents: Element | str, **attributes: object) -> Element:
    """An element. In attribute names `_` stands for `-`, and a trailing one is dropped."""
    element = Element(
        name, {key.rstrip("_").replace("_", "-"): printable(str(x)) for key, x in attributes.items()}
    )
    for item in contents:
        if isinstance(item, Element):
            element.append(item)
        elif len(element):
            element[-1].tail = printable(item)
        else:
            element.text = printable(item)
    return element


def render(model: str, conditions: str, kernels: Sequence[KernelTime], roofs: Roofs | None) -> str:
    groups = by_algorithm(kernels)
    colour_of = {k: colour for group, colour in zip(groups.values(), cycle(COLOURS)) for k in group}
    key = [
        tag("span", _swatch(colour_of[group[0]]), f"{name} {sum(k.share for k in group):.0%}", class_="key")
        for name, group in groups.items()
    ]
    timeline = [
        tag(
            "a",
            href=f"#step{k.step}",
            title=_caption(k),
            style=f"flex: {k.share:.5f}; background: {colour_of[k]}",
        )
        for k in kernels
    ]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", f"Oarlock profile of {model}"),
        tag("style", STYLE),
    )
    body = tag(
        "body",
        tag("h1", model),
        tag("p", f"{sum(k.ms for k in kernels):.4g} ms in {len(kernels)} kernels. {conditions}."),
        tag("h2", "One run, from left to right"),
        tag("div", *timeline, class_="timeline"),
        tag("p", *key),
        tag("h2", "Roofline"),
        tag("p", _ROOFLINE_NOTE),
        _roofline([k for k in slowest_first(kernels) if k.gflops and k.gbps], colour_of, roofs),
        tag("h2", "Kernels, the slowest first"),
        _table(slowest_first(kernels), colour_of),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


_ROOFLINE_NOTE = (
    "A dot is a kernel, and its area is its time. A dot can lie above a roof: the sloping one when its data "
    "stays in the caches, the flat one when Winograd or bf16 saves on the arithmetic that is counted."
)


def _swatch(colour: str) -> Element:
    return tag("span", class_="swatch", style=f"background: {colour}")


def _caption(k: KernelTime) -> str:
    return f"{k.name}, {k.algorithm}\n{k.shapes}\n{k.ms:.3f} ms, {k.gflops:.0f} GFLOP/s, {k.gbps:.0f} GB/s"


def _table(kernels: Sequence[KernelTime], colour_of: Mapping[KernelTime, str]) -> Element:
    rows = [
        tag(
            "tr",
            *(tag("td", cell) for cell in k.figures + k.labels),
            title=k.where,
            style=f"border-left: 6px solid {colour_of[k]}",
            id=f"step{k.step}",
        )
        for k in kernels
    ]
    return tag("table", tag("tr", *(tag("th", heading) for heading in FIGURES + LABELS)), *rows)


def _log_axis(
    values: Sequence[float], start: float, end: float
) -> tuple[list[float], Callable[[float], float]]:
    """The powers of ten that enclose `values`, and a value's place between pixels `start` and `end`."""
    low = math.floor(math.log10(min(values, default=1)))
    high = math.floor(math.log10(max(values, default=1))) + 1
    ticks = [10.0**power for power in range(low, high + 1)]
    return ticks, lambda value: round(start + (end - start) * (math.log10(value) - low) / (high - low), 1)


def _roofline(
    kernels: Sequence[KernelTime], colour_of: Mapping[KernelTime, str], roofs: Roofs | None
) -> Element:
    """GFLOP/s against FLOP per byte, both logarithmic. The roof is min(peak, bandwidth * FLOP per byte)."""
    points: Sequence[KernelTime | Roofs] = [*kernels, roofs] if roofs else kernels
    left, right, top, bottom = MARGIN, WIDTH - MARGIN // 2, MARGIN // 2, HEIGHT - MARGIN
    intensities, x = _log_axis([point.gflops / point.gbps for point in points], left, right)
    rates, y = _log_axis([point.gflops for point in points], bottom, top)
    svg = tag("svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label="Roofline plot")
    for tick in intensities:
        svg.append(tag("line", x1=x(tick), x2=x(tick), y1=top, y2=bottom, stroke="#e4e4e4"))
        svg.append(tag("text", f"{tick:g}", x=x(tick), y=bottom + 18, text_anchor="middle"))
    for tick in rates:
        svg.append(tag("line", x1=left, x2=right, y1=y(tick), y2=y(tick), stroke="#e4e4e4"))
        svg.append(tag("text", f"{tick:g}", x=left - 6, y=y(tick) + 4, text_anchor="end"))
    svg.append(tag("text", "FLOP per byte", x=WIDTH // 2, y=HEIGHT - 14, text_anchor="middle"))
    svg.append(tag("text", "GFLOP/s", x=0, y=12))
    if roofs:
        foot = max(intensities[0], rates[0] / roofs.gbps)
        ridge, peak = x(roofs.gflops / roofs.gbps), y(roofs.gflops)
        corners = f"{x(foot)},{y(foot * roofs.gbps)} {ridge},{peak} {right},{peak}"
        svg.append(tag("polyline", points=corners, fill="none", stroke="#222", stroke_width=1.5))
        legend = f"Roofs: memory {roofs.gbps:.0f} GB/s, fp32 FMA {roofs.gflops:.0f} GFLOP/s"
        svg.append(tag("text", legend, x=right, y=12, text_anchor="end"))
    for k in kernels:
        radius = round(max(2.5, 36 * math.sqrt(k.share)), 1)
        place = dict(cx=x(k.gflops / k.gbps), cy=y(k.gflops), r=radius)
        dot = tag("circle", tag("title", _caption(k)), fill=colour_of[k], **place)
        svg.append(tag("a", dot, href=f"#step{k.step}"))
    return svg
