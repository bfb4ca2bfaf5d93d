"""Makes the page of `launch-safe report --html`: one file, with no script and no request."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from launch_safe import __version__
from launch_safe.cli import charts
from launch_safe.cli.charts import SIDE, Scale, tag
from launch_safe.cli.report_text import NO_ENDING, Report, hours, steps_of
from launch_safe.cli.status_text import date
from launch_safe.protocol import events
from launch_safe.runs.summary import Attempt, Part, Point, Span, Stretch
from launch_safe.util.messages import byte_size, counted, duration, listed

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LOG_SCALE_FROM = 30  # the highest loss, over the lowest
_LARGEST_LOSS = 1e100  # A larger one counts as infinite.


def render(reports: Sequence[Report]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"launch-safe: run {listed((report.run for report in reports), 3)}"),
        tag("style", Path(__file__).with_suffix(".css").read_text("utf-8")),
    )
    runs = [tag("article", *_run(report, f"run{n}")) for n, report in enumerate(reports)]
    footer = tag("footer", f"Written by launch-safe {__version__}. Times are local to that host.")
    page = tag("html", head, tag("body", *runs, footer), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _run(report: Report, name: str) -> Iterator[Element]:
    last, plan = report.attempts[-1], report.attempts[-1].plan
    about = [f"run {report.run}", f"began {date(report.summaries[0].began)}"]
    if plan:
        about.append(f"{counted(plan.ranks, 'rank')} on {counted(len(plan.hosts), 'node')}")
    ending = tag("span", last.summary.ending or NO_ENDING, class_=f"state {_mood(last)}")
    program = plan.program.rpartition("/")[2] if plan else ""
    yield tag("header", tag("h1", program or report.run), ending, tag("p", " · ".join(about)))
    yield tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in _figures(report)))
    yield _section("Timeline", _timeline(report, name), *_parts(report))
    yield from _losses(report, name)
    if rows := list(_failures(report, name)):
        bad = [tag("p", f"Bad node {n}: {listed(why)}") for n, why in report.bad_nodes.items()]
        yield _section("Failures", _table(["attempt", "time", "step", "cause"], rows), *bad)
    heads = ["attempt", "began", "cause", "queued", "ran", "", "steps", "redone", "ending"]
    yield _section("Attempts", _table(heads, _attempts(report)))


def _mood(attempt: Attempt) -> str:
    return "bad" if attempt.failure else "good" if attempt.has_finished else ""


def _section(title: str, *content: Element) -> Element:
    return tag("section", tag("h2", title), *content)


def _table(heads: Sequence[str], rows: Iterable[Element]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", text) for text in heads)))
    return tag("div", tag("table", head, tag("tbody", *rows)), class_="scrolls")


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    costs = report.costs
    if costs.goodput is not None:
        yield "goodput on the nodes", f"{costs.goodput:.1%}"
    for stretch in [each for attempt in report.attempts for each in attempt.stretches][-1:]:
        yield (
            f"of {stretch.steps:,} steps" if stretch.steps else "steps",
            f"{stretch.points[-1].step:,}",
        )
    yield "in all", duration(sum(costs.time.values()))
    for unit, count in (("node", costs.node_hours), ("GPU", costs.gpu_hours)):
        if count:
            yield f"{unit} hours", hours(count)
    counts = {
        "attempt": len(report.attempts),
        "failure": sum(bool(attempt.failure) for attempt in report.attempts),
        "checkpoint": report.total("checkpoints"),
    }
    yield from ((noun + "s" * (count != 1), f"{count:,}") for noun, count in counts.items())


def _timeline(report: Report, name: str) -> Element:
    attempts = report.attempts
    start = min(attempt.summary.began for attempt in attempts)
    x = Scale(start, max(attempt.last for attempt in attempts))
    shapes = [
        charts.bands((span for each in attempts for span in each.spans), x, y=22, height=40),
        charts.strokes(
            (x(t) for each in attempts for t, _ in each.commits), "save", y=64, height=8
        ),
    ]
    labelled = -math.inf
    for attempt in attempts:
        summary, at = attempt.summary, x(attempt.summary.began)
        title = tag("title", f"attempt {summary.number}: {summary.ending or NO_ENDING}")
        place = {"x": x.percent(summary.began), "y": 22, "height": 40}
        shapes.append(tag("rect", title, width=f"{(x(attempt.last) - at) / 10:.2f}%", **place))
        if at - labelled >= 90 and at < SIDE - 20:
            labelled = at
            shapes.append(tag("text", f"#{summary.number}", x=place["x"], y=12))
    for attempt in attempts:
        if attempt.failure:
            shapes.append(_marker(attempt, name, x.percent(attempt.failure[0]), 22))
    labels = [(start + seconds, text) for seconds, text in charts.time_ticks(x.end - start)]
    shapes += charts.x_labels(labels, x, 72)
    return tag("svg", *shapes, class_="timeline", role="img", aria_label="The attempts over time")


def _marker(attempt: Attempt, name: str, x: str, y: object) -> Element:
    title = f"attempt {attempt.summary.number}: {attempt.summary.ending}"
    return charts.marker(x, y, title, f"{name}-{attempt.summary.number}")


def _key(kind: str, text: str, *more: Element) -> Element:
    return tag("li", tag("i", class_=kind), text, *more)


def _parts(report: Report) -> Iterator[Element]:
    keys = [
        _key(part, name, tag("b", time), tag("small", share))
        for part, (name, time, share) in report.parts().items()
    ]
    yield tag("ul", *keys, class_="parts")
    yield tag("ul", _key("save", "checkpoint"), _key("failure", "failure"), class_="keys")
    if advice := report.advice():
        yield tag("p", f"{advice[0].upper()}{advice[1:]}.", class_="advice")


def _logged(stretch: Stretch) -> list[tuple[int, float]]:
    """Return each loss at the first step that has it: the later events only repeat it."""
    points: list[Point] = [point for point in stretch.points if point.loss is not None]
    firsts = (next(same) for _, same in itertools.groupby(points, lambda point: repr(point.loss)))
    return [(point.step, point.loss or 0.0) for point in firsts]


def _losses(report: Report, name: str) -> Iterator[Element]:
    calls: dict[int, list[tuple[Attempt, Stretch]]] = {}
    for attempt in report.attempts:
        for stretch in attempt.stretches:
            calls.setdefault(stretch.call, []).append((attempt, stretch))
    drawn = {call: own for call, own in calls.items() if any(_logged(each) for _, each in own)}
    for call, own in drawn.items():
        title = f"Loss of train() call {call}" if call and len(calls) > 1 else "Loss"
        yield _section(title, *_loss_chart(own, name))
    if not drawn:
        text = "The record holds no loss. Trainer gives one every logging_steps steps."
        yield _section("Loss", tag("p", text))


def _loss_chart(own: Sequence[tuple[Attempt, Stretch]], name: str) -> Iterator[Element]:
    kept: list[tuple[int, float]] = []
    lost: list[list[tuple[int, float]]] = []
    diverged: list[int] = []
    for _, stretch in own:
        diverged += (step for step, loss in _logged(stretch) if not abs(loss) < _LARGEST_LOSS)
        finite = [(step, loss) for step, loss in _logged(stretch) if abs(loss) < _LARGEST_LOSS]
        count = sum(stretch.kept is None or step <= stretch.kept for step, _ in finite)
        kept += finite[:count]
        lost += [kept[-1:] + finite[count:]] if finite[count:] else []
    if losses := [loss for line in (kept, *lost) for _, loss in line]:
        steps = [point.step for _, stretch in own for point in stretch.points]
        x, (y, marks) = Scale(min(steps), max(steps)), _loss_scale(min(losses), max(losses))
        grid = "".join(f"M0 {y(mark)}H{SIDE}" for mark in marks)
        lines = [(kept, Part.USEFUL), *((line, Part.LOST) for line in lost)]
        curves = [charts.curve([(x(s), y(v)) for s, v in ps], kind) for ps, kind in lines if ps]
        shapes = [charts.canvas(tag("path", d=grid, class_="line grid"), *curves)]
        shapes += (tag("text", f"{v:.6g}", y=y.percent(v), x=-8, class_="y") for v in marks)
        shapes += charts.x_labels(charts.step_ticks(x.start, x.end), x, "100%")
        for attempt, stretch in own:
            if attempt.failure and stretch is attempt.stretches[-1]:
                shapes.append(_marker(attempt, name, x.percent(stretch.points[-1].step), "100%"))
        chart = tag("svg", *shapes, role="img", aria_label="The loss over the steps")
        yield tag("div", chart, class_="loss")
        keys = [_key(Part.USEFUL, "loss by step" + ", on a log scale" * y.is_log)]
        yield tag(
            "ul", *keys, *[_key(Part.LOST, "steps that were lost")] * bool(lost), class_="keys"
        )
    if diverged:
        yield tag("p", f"The loss was NaN or infinite at step {listed(diverged)}.", class_="bad")


def _loss_scale(low: float, high: float) -> tuple[Scale, list[float]]:
    if low > 0 and high > _LOG_SCALE_FROM * low:
        return Scale(high * 1.2, low / 1.2, is_log=True), charts.log_ticks(low / 1.2, high * 1.2)
    room = max((high - low) * 0.08, abs(high) * 1e-3, 1e-9)
    return Scale(high + room, low - room), charts.ticks(low - room, high + room, 6)


def _failures(report: Report, name: str) -> Iterator[Element]:
    for attempt, following in itertools.zip_longest(report.attempts, report.attempts[1:]):
        summary, step = attempt.summary, attempt.summary.last_step
        cause: list[Element | str] = ["killed outright: it recorded no end"]
        if attempt.failure:
            cause = [attempt.failure[1].reason, *_details(attempt.failure[1])]
        elif summary.ending or not following:
            continue
        cells = [str(summary.number), date(attempt.last), "-" if step is None else f"{step:,}"]
        row = [*(tag("td", text) for text in cells), tag("td", *cause, class_="wraps")]
        yield tag("tr", *row, id=f"{name}-{summary.number}")


def _details(failure: events.Failure) -> Iterator[Element | str]:
    if not isinstance(failure, events.RankFailure):
        return
    if where := " at ".join(filter(None, (failure.type, failure.place))):
        yield from (" ", tag("code", where))
    if failure.memory and failure.memory_limit:
        used, limit = byte_size(failure.memory), byte_size(failure.memory_limit)
        yield from (" ", tag("small", f"it last used {used} of {limit} of memory"))


def _attempts(report: Report) -> Iterator[Element]:
    longest = max(attempt.last - attempt.summary.began for attempt in report.attempts)
    for attempt in report.attempts:
        summary = attempt.summary
        spans: list[Span] = [span for span in attempt.spans if span.end <= attempt.last]
        bar = charts.bands(spans, Scale(summary.began, summary.began + longest))
        queued = duration(summary.queued) if summary.queued else ""
        before = [str(summary.number), date(summary.began), summary.cause, queued]
        yield tag(
            "tr",
            *(tag("td", text) for text in (*before, duration(attempt.last - summary.began))),
            tag("td", bar, class_="bar"),
            *(tag("td", text) for text in (steps_of(summary), str(summary.steps_redone or ""))),
            tag("td", summary.ending or NO_ENDING, class_=f"wraps {_mood(attempt)}"),
        )
