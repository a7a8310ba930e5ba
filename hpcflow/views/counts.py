"""A run's numbers, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hpcflow.graph.model import TaskState
from hpcflow.state.run import RunState

LABELS = [state.label for state in TaskState]


def by_label(counts: Sequence[int]) -> dict[str, int]:
    found = dict.fromkeys(LABELS, 0)
    for label, count in zip(LABELS, counts, strict=True):
        found[label] += count
    return found


def tasks_in_words(counts: Sequence[int]) -> str:
    others = [
        f"{count:,} {label}"
        for label, count in reversed(by_label(counts).items())
        if count and label != "done"
    ]
    return ", ".join([f"{counts[TaskState.DONE]:,}/{sum(counts):,} done", *others])


def jobs_in_words(state: RunState) -> str:
    jobs = [job for job in state.jobs.values() if not state.arrays[job.token].shape.local]
    kinds = Counter(f"{job.state} ({job.reason})" if job.reason else job.state for job in jobs)
    return "jobs: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common()) if jobs else ""
