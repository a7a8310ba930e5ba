"""How many jobs a pool's work is worth, and for how long to ask."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from hpcflow.site.model import Shape

FIRST_ARRAY = 64  # runners for tasks whose length nobody knows yet
WORTH_A_JOB = 60  # seconds of work
MAX_SHARE = 4 * 3600  # the most time asked for a job's later tasks: long requests queue long
MIN_MARGIN = 300


class Work(NamedTuple):
    """Ready tasks of one line."""

    tasks: int
    per_runner: int
    stated: float  # seconds that a job must have left for one
    measured: float | None  # seconds that one takes


def runners_for(works: Iterable[Work], running: int) -> float:
    """The runners that the work could use. Long tasks spread out, and short ones share a few."""
    total = 0.0
    for tasks, per_runner, stated, measured in works:
        widest = tasks / per_runner
        # People state several times what they expect.
        seconds = stated / 4 if measured is None else measured
        if measured is None and not stated:
            total += min(widest, max(FIRST_ARRAY, 4 * running))
        else:
            work = widest * seconds
            floor = FIRST_ARRAY if measured is None else 1
            total += min(widest, max(work / WORTH_A_JOB, math.sqrt(work), floor))
    return total


def time_for(works: Iterable[Work], runners: int, shape: Shape) -> float:
    """A job's time limit: its longest task, its share of the rest, and a margin for later work."""
    longest = share = 0.0
    unstated = False
    for tasks, per_runner, stated, measured in works:
        longest = max(longest, stated, 2 * (measured or 0))
        unstated |= not stated
        rounds = math.ceil(tasks / (per_runner * runners))
        share += (rounds - 1) * (stated if measured is None else 1.5 * measured)
    if unstated and not shape.default_time:
        return 0
    wanted = longest + min(share, MAX_SHARE) + max(MIN_MARGIN, longest / 4)
    wanted = max(wanted, shape.min_time, shape.default_time if unstated else 0)
    return min(60 * math.ceil(wanted / 60), shape.max_time or math.inf)
