"""What a group's tasks asked for, what they used, and what to ask for next time."""

from __future__ import annotations

import math
from typing import NamedTuple

from hpcflow.graph.resources import Resources
from hpcflow.site.placement import apply_site_rules
from hpcflow.util.units import GIB, MIB
from hpcflow.views.folding import Fold
from hpcflow.views.history import History
from hpcflow.views.reading import Run

MEMORY_MARGIN = 1.25
TIME_MARGIN = 1.5
AFTER_RUNNING_OUT = 2
LONG_ENOUGH = 10  # seconds, for the use of cores to say anything


class Usage(NamedTuple):
    """Zero means not asked for, not measured, or no advice."""

    asked: Resources
    memory: int  # the highest peak
    typical: float  # the median of the seconds
    longest: float
    cores: float  # the most that a task kept busy on average
    next_memory: int
    next_seconds: int
    next_cpus: int


def usage_of(run: Run, history: History, fold: Fold) -> Usage | None:
    """None until a task has succeeded, or has run out of something."""
    state = run.state
    seconds: list[float] = []
    memory = short_memory = 0
    cores = short_seconds = 0.0
    waits = False  # for others, so that its time says nothing of the next run's
    for node in fold.nodes:
        for task in run.graph.tasks_of(node):
            attempts, past = history.attempts.get(task), state.retry_states.get(task)
            last = attempts[-1].finished if attempts else None
            waits = waits or any(attempt.waited for attempt in attempts or ())
            if last and last.outcome.reason == "ok":
                seconds.append(last.seconds)
                memory = max(memory, last.memory)
                cores = max(cores, last.cpu / last.seconds) if last.seconds >= LONG_ENOUGH else cores
            elif past and past.outcome and past.outcome.reason == "memory":
                short_memory = max(
                    short_memory, state.resources_of(task).memory_bytes, last.memory if last else 0
                )
            elif past and past.outcome and past.outcome.reason == "time":
                short_seconds = max(short_seconds, last.seconds if last else state.resources_of(task).seconds)
    if not (seconds or short_memory or short_seconds):
        return None
    seconds.sort()
    group = fold.nodes[0].group
    asked, longest = (
        apply_site_rules(state.settings.site, group.name, group.resources),
        max(seconds, default=0),
    )
    if asked.ranks > 1:  # only the launcher was measured, not the ranks
        memory, cores = 0, 0
    return Usage(
        asked,
        memory,
        seconds[len(seconds) // 2] if seconds else 0,
        longest,
        cores,
        round_memory(max(memory * MEMORY_MARGIN, short_memory * AFTER_RUNNING_OUT)),
        0 if waits else round_time(max(longest * TIME_MARGIN, short_seconds * AFTER_RUNNING_OUT)),
        math.ceil(cores) if cores and math.ceil(cores) <= asked.cpus / 2 else 0,
    )


def round_memory(size: float) -> int:
    step = 100 * MIB if size <= 1000 * MIB else GIB // 2 if size <= 8 * GIB else GIB
    return math.ceil(size / step) * step


def round_time(seconds: float) -> int:
    step = 60 if seconds <= 600 else 300 if seconds <= 7200 else 1800
    return max(1, math.ceil(seconds / step)) * step
