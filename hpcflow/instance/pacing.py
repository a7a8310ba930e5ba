"""How head and runners keep within the instance's budget of file operations.

Half the budget is the head's, and the runners share the rest. The *pace* is the number of seconds
in which each runner may spend CYCLE operations: one parcel's worth, with the polling around it.
"""

from __future__ import annotations

from hpcflow.site.shape import Shape

READ = 2  # operations in opening a file or folder and reading it; writing costs the same
PUBLISH = READ + 2  # a parcel is also renamed, and in the end removed
CYCLE = 14
QUICKEST = 0.002
SLOWEST = 2.0
SHORTEST_SPAN = 0.1


def pace_for(runners: int, budget: int) -> float:
    return CYCLE * max(runners, 1) / (budget / 2)


def parcel_span(pace: float, shape: Shape, per_runner: int) -> float:
    """How many seconds of short tasks go into one parcel."""
    return SHORTEST_SPAN if shape.local else max(SHORTEST_SPAN, pace * per_runner)


def inbox_interval(pace: float) -> float:
    """The longest that a runner goes without reading its inbox."""
    return max(1.0, pace)


def lease(pace: float) -> float:
    """For how long after reading its inbox a runner may start tasks."""
    return 3 * inbox_interval(pace)


def pause_after(silence: float) -> float:
    """Polling is quick just after something happened, and slows with silence."""
    return min(max(QUICKEST, silence / 4), SLOWEST)


class Allowance:
    """Operations at a steady rate, of which up to a second's worth can be saved up."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.free_at = float("-inf")  # when all that was spent is paid for

    def spend(self, operations: float, now: float) -> None:
        # A debt is bounded, or a burst of claims would leave a runner deaf and mute for minutes.
        self.free_at = min(
            max(self.free_at, now - 1) + operations / self.rate, now + max(1, CYCLE / self.rate / 2)
        )
