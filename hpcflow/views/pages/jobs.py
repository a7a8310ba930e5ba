"""What each job of a run waited, held and did."""

from __future__ import annotations

import time
from typing import NamedTuple

from hpcflow.views.history import Attempt, History
from hpcflow.views.reading import Run


class Span(NamedTuple):
    start: float
    end: float
    attempt: Attempt


class Stint(NamedTuple):
    """One runner's time in a job. The times are by two hosts' clocks, so they are only roughly in step."""

    job: str
    host: str
    submitted: float
    start: float
    end: float
    cores: int
    beside_head: bool  # it costs no allocation
    spans: list[Span]
    used: float  # core-seconds in which a task held a core

    @property
    def allocated(self) -> float:
        return (self.end - self.start) * self.cores


def stints_of(run: Run, history: History) -> list[Stint]:
    """In order of submission."""
    by_runner: dict[str, list[Attempt]] = {}
    for attempts in history.attempts.values():
        for attempt in attempts:
            by_runner.setdefault(attempt.runner, []).append(attempt)
    stints = []
    for runner, hello in history.hellos.items():
        if array := run.state.arrays.get(hello.token):
            attempts, shape = by_runner.get(runner, []), array.shape
            ends = (
                attempt.at + (attempt.finished.seconds if attempt.finished else 0) for attempt in attempts
            )
            now = time.time() if run.head and runner in run.state.runners else 0
            end = max(hello.at, history.last_seen.get(runner, 0), now, *ends)
            spans = [Span(a.at, a.at + a.finished.seconds if a.finished else end, a) for a in attempts]
            cores = min(shape.cores, run.state.settings.slots or shape.cores) if shape.local else shape.cores
            used = min(_used(run, spans, cores), (end - hello.at) * cores)
            submitted, beside_head = min(array.at, hello.at), shape.local and shape.queue == "head"
            stints.append(
                Stint(hello.job, hello.host, submitted, hello.at, end, cores, beside_head, spans, used)
            )
    return sorted(stints, key=lambda stint: (stint.submitted, stint.start))


def _used(run: Run, spans: list[Span], cores: int) -> float:
    used = 0.0
    for start, end, attempt in spans:
        if attempt.waited:  # it lent its slot meanwhile
            used += attempt.finished.cpu if attempt.finished else 0
        else:
            used += (end - start) * min(cores, run.state.resources_of(attempt.task).cores)
    return used
