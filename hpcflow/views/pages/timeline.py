"""A chart of each job's wait in the queue, and of the tasks that it ran."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from hpcflow.graph.model import GROUP_SHIFT
from hpcflow.util.units import counted, format_time
from hpcflow.views.console import shortened
from hpcflow.views.counts import duration
from hpcflow.views.folding import Folds
from hpcflow.views.pages.jobs import Span, Stint
from hpcflow.views.pages.markup import Markup, joined, legend, note, tag
from hpcflow.views.reading import Run

LEFT, WIDTH, TOP = 150, 830, 22
MOST_JOBS = 500
MOST_LANES = 500  # in all
MOST_MARKS = 60_000  # which bounds the page's size
MOST_TITLES = 3000  # attempts that each get a tooltip
QUEUED, HELD, FAILED, OTHER = "#f6dfa4", "#e4e8ed", "#cf2f25", "#7b8794"
# No red, which is for failures.
COLOURS = ("#2f6fba", "#2a9d8f", "#8e6bbf", "#e08a2e", "#5bb0e0", "#6a9a3a", "#c46fa5", "#8c6d4f", "#33487a")
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Timeline:
    def __init__(self, run: Run, folds: Folds, stints: Sequence[Stint]) -> None:
        self._run, self._folds = run, folds
        self._all = stints = [
            stint for stint in stints if not stint.beside_head or self._shown(stint)
        ] or stints
        self._stints = stints[:: math.ceil(len(stints) / MOST_JOBS)]
        self._origin = min(stint.submitted for stint in stints)
        self._length = max(max(stint.end for stint in stints) - self._origin, 0.001)
        self._colours = dict(zip(folds.listed(), COLOURS, strict=False))
        self._titled = sum(len(stint.spans) for stint in self._stints) <= MOST_TITLES
        self._used: set[str] = set()

    def render(self) -> Markup:
        most = max(1, min(32, MOST_LANES // len(self._stints)))
        lanes = [_in_lanes(self._shown(stint), most) for stint in self._stints]
        total = sum(map(len, lanes))
        height, grain = max(2, min(16, 640 // total)), max(1, total * WIDTH / MOST_MARKS)
        rows: list[Markup] = []
        y, labelled = TOP, -math.inf
        for stint, own in zip(self._stints, lanes, strict=True):
            tall = len(own) * height
            rows += self._backdrop(stint, y, tall)
            if y + tall / 2 - labelled >= 13:
                labelled = y + tall / 2
                rows.append(tag("text", _label(stint), x=LEFT - 8, y=labelled + 4, text_anchor="end"))
            for at, lane in enumerate(own):
                rows += self._lane(lane, y + at * height, height - (height > 4), grain)
            y += tall + height // 4
        chart = tag(
            "svg", *self._axis(y), *rows, viewBox=f"0 0 {LEFT + WIDTH + 24} {y + 4}", class_="timeline"
        )
        keys = {QUEUED: "in the queue", HELD: "idle"} | {c: fold.title for fold, c in self._colours.items()}
        keys |= {OTHER: "other groups", FAILED: "failed or lost"}
        entries = [(f"background:{c}", text) for c, text in keys.items() if c in (*self._used, QUEUED, HELD)]
        sampled = f"{len(self._stints):,} of {len(self._all):,} runners are shown, evenly spread."
        return joined([legend(entries), chart, note(sampled) if len(self._stints) < len(self._all) else ""])

    def _shown(self, stint: Stint) -> list[Span]:
        by_number = self._folds.by_number
        return [span for span in stint.spans if not by_number[span.attempt.task >> GROUP_SHIFT].hidden]

    def _x(self, moment: float) -> float:
        return round(LEFT + WIDTH * (moment - self._origin) / self._length, 1)

    def _axis(self, bottom: int) -> Iterator[Markup]:
        steps = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, *_TICKS, math.ceil(self._length / 8 / 86400) * 86400)
        step = next(step for step in steps if self._length / step <= 8)
        for tick in range(int(self._length / step) + 1):
            x = self._x(self._origin + tick * step)
            yield tag("line", x1=x, x2=x, y1=TOP - 6, y2=bottom)
            yield tag("text", format_time(tick * step), x=x, y=TOP - 10, text_anchor="middle")

    def _backdrop(self, stint: Stint, y: int, height: int) -> Iterator[Markup]:
        job = f"Job {stint.job} on {stint.host}"
        waited, ran = format_time(stint.start - stint.submitted), format_time(stint.end - stint.start)
        for start, end, colour, title in (
            (stint.submitted, stint.start, QUEUED, f"{job} waited {waited}"),
            (stint.start, stint.end, HELD, f"{job} ran {counted(len(stint.spans), 'task')} in {ran}"),
        ):
            x, width = self._x(start), round(self._x(end) - self._x(start), 1)
            yield tag("rect", tag("title", title), x=x, y=y, width=width, height=height, fill=colour)

    def _colour(self, span: Span) -> str:
        finished = span.attempt.finished
        if finished.outcome.reason not in ("ok", "cancelled") if finished else span.attempt.fate == "lost":
            return FAILED
        return self._colours.get(self._folds.by_number[span.attempt.task >> GROUP_SHIFT], OTHER)

    def _lane(self, spans: Sequence[Span], y: int, height: int, grain: float) -> Iterator[Markup]:
        if self._titled:
            for span in spans:
                x, colour = self._x(span.start), self._colour(span)
                self._used.add(colour)
                took = duration(span.end - span.start)
                title = tag(
                    "title", f"{self._run.graph.name_of(span.attempt.task)}: {span.attempt.ending}, {took}"
                )
                width = round(max(1, self._x(span.end) - x - 0.5), 1)
                yield tag("rect", title, x=x, y=y, width=width, height=height, fill=colour)
            return
        # Tasks too short to see share a cell, which a failure wins.
        cells, scale = [""] * (int(WIDTH / grain) + 2), WIDTH / grain / self._length
        for span in spans:
            first = max(0, int((span.start - self._origin) * scale))
            colour = self._colour(span)
            for cell in range(first, min(len(cells), int((span.end - self._origin) * scale) + 1)):
                if cells[cell] != FAILED:
                    cells[cell] = colour
        strokes: dict[str, list[str]] = {}
        at = 0
        for colour, run in groupby(cells):
            length = len(list(run))
            strokes.setdefault(colour, []).append(
                f"M{LEFT + at * grain:.0f} {y + height / 2:g}h{length * grain:.1f}"
            )
            at += length
        strokes.pop("", None)
        self._used.update(strokes)
        for colour, parts in strokes.items():
            yield tag("path", d="".join(parts), stroke=colour, stroke_width=height)


def _label(stint: Stint) -> str:
    if stint.beside_head:
        return "beside the head"
    return shortened(stint.job if stint.host in stint.job else f"{stint.job} {stint.host}", 22)


def _in_lanes(spans: list[Span], most: int) -> list[list[Span]]:
    """Tasks that ran at once go in different lanes, as far as there are enough."""
    lanes: list[list[Span]] = [[]]
    free_at = [(-math.inf, 0)]
    for span in sorted(spans, key=lambda span: span.start):
        # Starts are rounded to milliseconds.
        if free_at[0][0] > span.start + 0.001 and len(lanes) < most:
            heapq.heappush(free_at, (-math.inf, len(lanes)))
            lanes.append([])
        lane = free_at[0][1]
        heapq.heapreplace(free_at, (span.end, lane))
        lanes[lane].append(span)
    return lanes
