"""A run's numbers, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hpcflow.graph.model import TaskState
from hpcflow.state.run_state import RunState
from hpcflow.util.units import format_time
from hpcflow.views.waiting import remote_jobs

LABELS = [state.label for state in TaskState]


def by_label(counts: Sequence[int]) -> dict[str, int]:
    """The states that occur."""
    found: dict[str, int] = {}
    for label, count in zip(LABELS, counts, strict=True):
        if count:
            found[label] = found.get(label, 0) + count
    return found


def not_done(counts: Sequence[int]) -> list[tuple[str, int]]:
    """The other states that occur, the furthest first."""
    return [(label, count) for label, count in reversed(by_label(counts).items()) if label != "done"]


def tasks_in_words(counts: Sequence[int]) -> str:
    others = (f"{count:,} {label}" for label, count in not_done(counts))
    return ", ".join([f"{counts[TaskState.DONE]:,}/{sum(counts):,} done", *others])


def overall(counts: Sequence[int]) -> str:
    """One state for many tasks."""
    found = by_label(counts)
    order = ("failed", "running", "queued", "waiting", "cancelled", "done")
    return next((label for label in order if label in found), "skipped")


def duration(seconds: float) -> str:
    if seconds >= 0.1:
        return format_time(seconds)
    return f"{seconds * 1000:.0f}ms" if seconds >= 0.001 else "<1ms"


def jobs_in_words(state: RunState) -> str:
    kinds = Counter(
        f"{job.state} ({job.reason})" if job.reason else job.state for job in remote_jobs(state)
    ).most_common()
    return "jobs: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds) if kinds else ""
