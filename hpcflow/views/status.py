"""`status`: how far a run is, and why work waits."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from hpcflow.instance.epochs import list_heads, live_head
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.state.task_graph import DONE, PUBLISHED, READY
from hpcflow.util.units import format_time
from hpcflow.views.console import Screen, one_line, shown_path, write
from hpcflow.views.loading import LoadedRun
from hpcflow.views.summary import (
    MOST_ROWS,
    RunSummary,
    SummaryRow,
    draw_summary,
    load_summary,
    summarise_with_causes,
    wrapped,
)
from hpcflow.views.wording import by_label, process_note


class RunStatus(NamedTuple):
    """A summary, with what only the reader can know: whether the run has a live head."""

    name: str
    state: str  # see `LoadedRun.label`
    head: str  # a sentence about the head
    summary: RunSummary


def read_status(layout: Layout) -> dict[str, object]:
    """What `status --json` prints."""
    _, state, _, summary = _read(layout, every_group=False)
    return {"state": state, "tasks": by_label(summary.counts)}


def show_status(layout: Layout, every_group: bool) -> None:
    screen = Screen(sys.stdout)
    write(sys.stdout, "\n".join(_draw(screen, layout, _read(layout, every_group))) + "\n")


def watch_status(layout: Layout, every_group: bool) -> None:
    """Redraw the status until the run ends or its head goes. A pipe gets each new status once."""
    screen, shown = Screen(sys.stdout), None
    while True:
        began = time.monotonic()
        status = _read(layout, every_group)
        over = status.state != "running"
        if screen.is_terminal and not over:
            still_read = screen.redraw(_draw(screen, layout, status, screen.size.lines - 1))
        elif over or shown != (status.summary.counts, status.summary.jobs):
            screen.clear()
            still_read = write(
                sys.stdout, "\n" * bool(shown) + "\n".join(_draw(screen, layout, status)) + "\n"
            )
            shown = (status.summary.counts, status.summary.jobs)
        if over or not still_read:
            return
        time.sleep(max(1, 10 * (time.monotonic() - began)))


def _read(layout: Layout, every_group: bool) -> RunStatus:
    """Take a large run's status from the saved summary if that is current, and otherwise load the run."""
    name, head = read_manifest(layout).name, live_head(layout)
    saved = load_summary(layout, max(list_heads(layout)[0], default=0))
    if saved and saved.is_large and (saved.ending or head) and not every_group:
        for row in saved.rows:
            row.left = _left_now(row, saved)
        return RunStatus(name, saved.ending or "running", _alive(head), saved)
    run = LoadedRun(layout)
    summary = summarise_with_causes(layout, run.state, None if every_group else MOST_ROWS)
    if saved and run.head:  # only the head can estimate the time left
        lefts = {row.name: _left_now(row, saved) for row in saved.rows}
        for row in summary.rows:
            row.left = lefts.get(row.name) if any(row.counts[:DONE]) else None
    if not run.head:
        for row in summary.rows:
            if row.counts[READY] or row.counts[PUBLISHED]:
                row.why = "waits for a head"
    successor = run.state.successor
    gone = (
        f"The head is queued as job {successor.id}."
        if successor
        else "The head has gone, so no new work starts."
    )
    return RunStatus(name, run.label, _alive(run.head) or gone, summary)


def _left_now(row: SummaryRow, saved: RunSummary) -> float | None:
    """A row's time left, less the age of the saved summary."""
    left = (row.left or 0) - max(0, time.time() - saved.at)
    return left if left > 0 else None


def _alive(head: tuple[int, str] | None) -> str:
    return f"The head is alive{process_note(head[1])}." if head else ""


def _draw(screen: Screen, layout: Layout, status: RunStatus, height: int | None = None) -> list[str]:
    summary, where = status.summary, shown_path(layout.root)
    took = format_time(max(0, (summary.at if summary.ending else round(time.time())) - summary.began))
    notes = [line for note in summary.notes for line in wrapped(screen, note)]
    how = (
        f" after {took}"
        if summary.ending
        else f" for {took}" * (status.state == "running" and summary.began > 0)
    )
    head = [] if summary.ending else wrapped(screen, status.head)
    if "failed" in by_label(summary.counts):
        notes.append(f"To list the failures: hpcflow ls {where} -s failed")
    if status.state not in ("running", "done"):
        notes.append(f"To go on: hpcflow resume {where}")
    name, state = screen.paint(one_line(status.name), "bold"), screen.paint(status.state, status.state)
    top = [f"{name} on {one_line(summary.site)}: {state}{how}", *head, ""]
    notes = ["", *notes] if notes else []
    return [*top, *draw_summary(screen, summary, height and height - len(top) - len(notes)), *notes]
