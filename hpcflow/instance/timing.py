"""How head and runners keep within the instance's budget of file operations.

The *pace* is the number of seconds that a parcel of short tasks should last, so that all runners
together claim no more parcels than the budget pays for. It grows with the number of runners.
"""

from __future__ import annotations

from hpcflow.site.model import Shape

READ = 2  # operations in opening a file or folder and reading it; writing costs the same
PUBLISH = READ + 2  # a parcel is also renamed, and in the end removed
CYCLE = 28  # the budget for one parcel: publishing and claiming it, and the polling around it

# Shares of the budget. What is left over pays for starting, leaving and bursts of claims.
HEAD_SHARE = 0.4
PUBLISHING_SHARE = 0.25  # of the whole, and part of the head's
RUNNERS_SHARE = 0.25

QUICKEST = 0.002
SLOWEST = 2.0
SHORTEST_SPAN = 0.1
SHORTEST_LEASE = 3.0
HEAD_HEARTBEAT = 4.0
HEAD_LEASE = 5 * HEAD_HEARTBEAT


def pace_for(runners: int, budget: int) -> float:
    return CYCLE * max(runners, 1) / budget


def runner_rate(pace: float) -> float:
    """The operations a second that one runner may spend."""
    return RUNNERS_SHARE * CYCLE / pace


def parcel_span(pace: float, shape: Shape, per_runner: int) -> float:
    """How many seconds of short tasks go into one parcel."""
    return SHORTEST_SPAN if shape.local else max(SHORTEST_SPAN, pace * per_runner)


def lease(grace: float) -> float:
    """For how long after reading its inbox a runner may start tasks."""
    return max(SHORTEST_LEASE, grace)


def inbox_interval(pace: float, grace: float) -> float:
    """The longest that a runner goes without reading its inbox."""
    return max(SHORTEST_LEASE / 3, min(pace, lease(grace) / 2))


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
        latest = now + max(1, 2 * READ / self.rate)
        self.free_at = min(max(self.free_at, now - 1) + operations / self.rate, latest)
