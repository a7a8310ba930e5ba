"""A chart of each job's wait in the queue, and of the tasks that it ran."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from hpcflow.graph.model import GROUP_SHIFT
from hpcflow.util.units import counted, format_time
from hpcflow.views.console import shortened
from hpcflow.views.loading import LoadedRun
from hpcflow.views.report.markup import Markup, joined, legend, note, tag
from hpcflow.views.report.usage import AttemptSpan, RunnerSpan
from hpcflow.views.summary import GroupSets
from hpcflow.views.wording import duration

LEFT, WIDTH, TOP = 150, 830, 22
MOST_RUNNERS = 500
MOST_LANES = 500  # in all
MOST_CELLS = 60_000  # in all lanes, which bounds the page's size
MOST_TOOLTIPS = 3000  # with more attempts than this, they are drawn as cells
QUEUED, IDLE, FAILED, OTHER = "#f6dfa4", "#e4e8ed", "#cf2f25", "#7b8794"
# No red, which is for failures.
COLOURS = ("#2f6fba", "#2a9d8f", "#8e6bbf", "#e08a2e", "#5bb0e0", "#6a9a3a", "#c46fa5", "#8c6d4f", "#33487a")
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Timeline:
    """An SVG chart with a band for each runner. A band has a lane for each task that ran at once."""

    def __init__(self, run: LoadedRun, group_sets: GroupSets, runners: Sequence[RunnerSpan]) -> None:
        self._run, self._group_sets = run, group_sets
        self._all = runners = [
            runner for runner in runners if not runner.beside_head or self._shown(runner)
        ] or runners
        self._runners = runners[:: math.ceil(len(runners) / MOST_RUNNERS)]
        self._origin = min(runner.submitted for runner in runners)
        self._length = max(max(runner.end for runner in runners) - self._origin, 0.001)
        self._colours = dict(zip(group_sets.listed(), COLOURS, strict=False))
        self._has_tooltips = sum(len(runner.spans) for runner in self._runners) <= MOST_TOOLTIPS
        self._used_colours: set[str] = set()

    def render(self) -> Markup:
        most = max(1, min(32, MOST_LANES // len(self._runners)))
        lanes = [_in_lanes(self._shown(runner), most) for runner in self._runners]
        total = sum(map(len, lanes))
        height, cell_width = max(2, min(16, 640 // total)), max(1, total * WIDTH / MOST_CELLS)
        rows: list[Markup] = []
        y, labelled = TOP, -math.inf
        for runner, own in zip(self._runners, lanes, strict=True):
            tall = len(own) * height
            rows += self._job_bars(runner, y, tall)
            if y + tall / 2 - labelled >= 13:
                labelled = y + tall / 2
                rows.append(tag("text", _label(runner), x=LEFT - 8, y=labelled + 4, text_anchor="end"))
            for at, lane in enumerate(own):
                rows += self._lane(lane, y + at * height, height - (height > 4), cell_width)
            y += tall + height // 4
        chart = tag(
            "svg", *self._axis(y), *rows, viewBox=f"0 0 {LEFT + WIDTH + 24} {y + 4}", class_="timeline"
        )
        keys = {QUEUED: "in the queue", IDLE: "idle"} | {
            c: group_set.title for group_set, c in self._colours.items()
        }
        keys |= {OTHER: "other groups", FAILED: "failed or lost"}
        entries = [
            (f"background:{c}", text) for c, text in keys.items() if c in (*self._used_colours, QUEUED, IDLE)
        ]
        sampled = f"{len(self._runners):,} of {len(self._all):,} runners are shown, evenly spread."
        return joined([legend(entries), chart, note(sampled) if len(self._runners) < len(self._all) else ""])

    def _shown(self, runner: RunnerSpan) -> list[AttemptSpan]:
        """A runner's attempts, without those of hidden groups."""
        by_number = self._group_sets.by_number
        return [span for span in runner.spans if not by_number[span.attempt.task >> GROUP_SHIFT].hidden]

    def _x(self, moment: float) -> float:
        return round(LEFT + WIDTH * (moment - self._origin) / self._length, 1)

    def _axis(self, bottom: int) -> Iterator[Markup]:
        steps = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, *_TICKS, math.ceil(self._length / 8 / 86400) * 86400)
        step = next(step for step in steps if self._length / step <= 8)
        for tick in range(int(self._length / step) + 1):
            x = self._x(self._origin + tick * step)
            yield tag("line", x1=x, x2=x, y1=TOP - 6, y2=bottom)
            yield tag("text", format_time(tick * step), x=x, y=TOP - 10, text_anchor="middle")

    def _job_bars(self, runner: RunnerSpan, y: int, height: int) -> Iterator[Markup]:
        """The bars behind a runner's attempts: its wait in the queue, and its time in the job."""
        job = f"Job {runner.job} on {runner.host}"
        waited, ran = format_time(runner.start - runner.submitted), format_time(runner.end - runner.start)
        for start, end, colour, title in (
            (runner.submitted, runner.start, QUEUED, f"{job} waited {waited}"),
            (runner.start, runner.end, IDLE, f"{job} ran {counted(len(runner.spans), 'task')} in {ran}"),
        ):
            x, width = self._x(start), round(self._x(end) - self._x(start), 1)
            yield tag("rect", tag("title", title), x=x, y=y, width=width, height=height, fill=colour)

    def _colour(self, span: AttemptSpan) -> str:
        finished = span.attempt.finished
        if finished.outcome.reason not in ("ok", "cancelled") if finished else span.attempt.state == "lost":
            return FAILED
        return self._colours.get(self._group_sets.by_number[span.attempt.task >> GROUP_SHIFT], OTHER)

    def _lane(self, spans: Sequence[AttemptSpan], y: int, height: int, cell_width: float) -> Iterator[Markup]:
        if self._has_tooltips:
            for span in spans:
                x, colour = self._x(span.start), self._colour(span)
                self._used_colours.add(colour)
                took = duration(span.end - span.start)
                title = tag(
                    "title", f"{self._run.graph.name_of(span.attempt.task)}: {span.attempt.ending}, {took}"
                )
                width = round(max(1, self._x(span.end) - x - 0.5), 1)
                yield tag("rect", title, x=x, y=y, width=width, height=height, fill=colour)
            return
        # Attempts that are too short to see share a cell. If one of them failed, the cell shows that.
        cells, scale = [""] * (int(WIDTH / cell_width) + 2), WIDTH / cell_width / self._length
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
                f"M{LEFT + at * cell_width:.0f} {y + height / 2:g}h{length * cell_width:.1f}"
            )
            at += length
        strokes.pop("", None)
        self._used_colours.update(strokes)
        for colour, parts in strokes.items():
            yield tag("path", d="".join(parts), stroke=colour, stroke_width=height)


def _label(runner: RunnerSpan) -> str:
    if runner.beside_head:
        return "beside the head"
    return shortened(runner.job if runner.host in runner.job else f"{runner.job} {runner.host}", 22)


def _in_lanes(spans: list[AttemptSpan], most: int) -> list[list[AttemptSpan]]:
    """Put attempts that overlap in different lanes, using up to `most` lanes."""
    lanes: list[list[AttemptSpan]] = [[]]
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
