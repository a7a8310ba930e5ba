"""What each job of a run waited, held and did."""

from __future__ import annotations

import time
from typing import NamedTuple

from hpcflow.instance.journal import RunSettings
from hpcflow.site import placement
from hpcflow.site.model import Shape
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
    stints, job_ends = [], dict[str, float]()
    for runner, hello in history.hellos.items():
        if array := run.state.arrays.get(hello.token):
            attempts, cores = by_runner.get(runner, []), cores_held(run.state.settings, array.shape)
            ends = (each.at + (each.finished.seconds if each.finished else 0) for each in attempts)
            now = time.time() if run.head and runner in run.state.runners else 0
            end = max(hello.at, history.last_seen.get(runner, 0), now, *ends)
            spans = [Span(a.at, a.at + a.finished.seconds if a.finished else end, a) for a in attempts]
            used = min(_used(run, spans, cores), (end - hello.at) * cores)
            submitted, beside_head = (
                min(array.at, hello.at),
                array.shape.local and array.shape.queue == "head",
            )
            stints.append(
                Stint(hello.job, hello.host, submitted, hello.at, end, cores, beside_head, spans, used)
            )
            if array.runners > 1:  # a job keeps all its nodes until the last runner leaves
                job_ends[hello.job] = max(end, job_ends.get(hello.job, 0))
    stints = [stint._replace(end=job_ends.get(stint.job, stint.end)) for stint in stints]
    return sorted(stints, key=lambda stint: (stint.submitted, stint.start))


def cores_held(settings: RunSettings, shape: Shape) -> int:
    """Where jobs get whole nodes, that may be more than the shape asks for."""
    if shape.local:
        return shape.cores
    queue = placement.partition_settings(settings.site, shape.partition, shape.profile)
    whole = (kind.cores for kind in queue.nodes if queue.whole_nodes and kind.cores >= shape.cpus)
    return next(whole, shape.cpus) * shape.nodes


def _used(run: Run, spans: list[Span], cores: int) -> float:
    used = 0.0
    for start, end, attempt in spans:
        if attempt.waited:  # it lent its slot meanwhile
            used += attempt.finished.cpu if attempt.finished else 0
        else:
            used += (end - start) * min(cores, run.state.resources_of(attempt.task).cores)
    return used
