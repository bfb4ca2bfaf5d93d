"""Draws the charts of `report --html` as SVG elements.

Shapes are drawn in a square of `SIDE` units, which the page stretches. Labels are placed by
percentages, so that they keep their size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from launch_safe.runs.summary import Part, Span

SIDE = 1000
_TIME_STEPS = [n * 60**unit for unit in (0, 1) for n in (1, 2, 5, 10, 15, 30)]
_TIME_STEPS += [3600 * n for n in (1, 2, 3, 6, 12)]


def tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """Make an element. Text stays text, since the library escapes it."""
    values = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, values)
    for item in content:
        if not isinstance(item, str):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + item
        else:
            element.text = (element.text or "") + item
    return element


@dataclass(frozen=True)
class Scale:
    """Maps values to `0..SIDE`. One whose `start` is above its `end` runs the other way."""

    start: float
    end: float
    is_log: bool = False

    def __call__(self, value: float) -> float:
        at, start, end = (math.log(n) if self.is_log else n for n in (value, self.start, self.end))
        return round(SIDE * (at - start) / (end - start), 1) if end != start else SIDE / 2

    def percent(self, value: float) -> str:
        return f"{100 * self(value) / SIDE:.2f}%"


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * n for n in (1, 2, 5, 10) if power * n >= least)


def ticks(low: float, high: float, most: int, least_step: float = 1e-12) -> list[float]:
    """Return round numbers between two."""
    step = _round_step(max((high - low) / most, least_step))
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    found = [n * 10.0**power for power in powers for n in ((1, 3) if len(powers) < 5 else (1,))]
    inside = [value for value in found if low <= value <= high]
    return inside[:: len(inside) // 8 + 1]


def step_ticks(first: float, last: float) -> list[tuple[float, str]]:
    size, unit = (1000, "k") if last - first >= 20_000 else (1, "")
    return [(step, f"{step / size:,.0f}{unit}") for step in ticks(first, last, 6, 1)]


def time_ticks(seconds: float, most: int = 7) -> list[tuple[float, str]]:
    fitting = (step for step in _TIME_STEPS if step * most >= seconds)
    step = next(fitting, 0) or 86400 * _round_step(max(seconds / 86400 / most, 1))
    size, unit = next(u for u in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if step >= u[0])
    return [(n * step, f"{n * step / size:g} {unit}") for n in range(int(seconds // step) + 1)]


def canvas(*shapes: Element, **place: object) -> Element:
    return tag("svg", *shapes, viewBox=f"0 0 {SIDE} {SIDE}", preserveAspectRatio="none", **place)


def bands(spans: Iterable[Span], x: Scale, **place: object) -> Element:
    """Draw spans side by side, with one shape for each part, however many there are."""
    outlines: dict[Part, list[str]] = {}
    for part, start, end in spans:
        if x(end) > x(start):
            outlines.setdefault(part, []).append(f"M{x(start)} 0H{x(end)}V{SIDE}H{x(start)}z")
    shapes = [tag("path", d="".join(each), class_=part) for part, each in outlines.items()]
    return canvas(*shapes, **place)


def strokes(places: Iterable[float], kind: str, **place: object) -> Element:
    outline = "".join(f"M{at} 0V{SIDE}" for at in dict.fromkeys(map(round, places)))
    return canvas(tag("path", d=outline, class_=f"line {kind}"), **place)


def curve(points: Sequence[tuple[float, float]], kind: str) -> Element:
    """Draw a line. Of the points in one unit of width, the highest and the lowest stand for all."""
    kept: list[tuple[float, float]] = []
    for _, group in itertools.groupby(points, lambda point: int(point[0])):
        near = list(group)
        kept += sorted({extreme(near, key=lambda point: point[1]) for extreme in (min, max)})
    outline = "M" + "L".join(f"{x} {y}" for x, y in kept) + "h0"  # A single point shows as a dot.
    return tag("path", d=outline, class_=f"line curve {kind}" + " dot" * (len(kept) == 1))


def x_labels(labels: Iterable[tuple[float, str]], x: Scale, y: object) -> list[Element]:
    return [tag("text", text, x=x.percent(at), y=y, dy="1.5em", class_="x") for at, text in labels]


def marker(x: str, y: object, title: str, link: str) -> Element:
    """Draw a failure's mark, which names it on hover and leads to its row."""
    return tag("a", tag("circle", tag("title", title), cx=x, cy=y, r=4.5), href=f"#{link}")
