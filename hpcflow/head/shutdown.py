"""Emptying the queue once the run is over: first by asking runners to leave, and then by force."""

from __future__ import annotations

from hpcflow.head.context import HeadContext
from hpcflow.head.failure_detector import FailureDetector
from hpcflow.head.instructions import Cancel, Send, Withdraw
from hpcflow.instance import timing
from hpcflow.instance.messages import Leave, Stop
from hpcflow.util.units import NEVER

FIRST_POLL_INTERVAL = 0.2


class DrainPolls:
    """Polls of one scheduler at doubling intervals, until its jobs have gone."""

    def __init__(self, local: bool, interval: float) -> None:
        self.local, self._interval, self._due = local, interval, -NEVER

    def next_after(self, now: float, longest: float) -> float:
        if now >= self._due:
            self._due, self._interval = now + self._interval, min(2 * self._interval, longest)
        return self._due


class Shutdown:
    def __init__(self, ctx: HeadContext, detector: FailureDetector) -> None:
        self.ctx, self.state, self.detector = ctx, ctx.state, detector
        self._began = ctx.now
        self._give_up_at = ctx.now + timing.SHUTDOWN_LIMIT + ctx.site.timing.grace
        self._cancel_at = -NEVER
        # Who has been told to go, and whether by force.
        self._told_runners: dict[str, bool] = {}
        self._cancelled_jobs: dict[str, bool] = {}
        self._schedulers = DrainPolls(True, timing.QUICKEST_POLL), DrainPolls(False, FIRST_POLL_INTERVAL)
        for name, parcel in self.state.parcels.items():
            if not parcel.runner:
                ctx.do(Withdraw(name))

    @property
    def is_finished(self) -> bool:
        """Whether no job is left that can be seen from here, or there is no use in waiting."""
        none_left = not self.state.runners and all(job.state == "unsure" for job in self.state.jobs.values())
        return none_left or self.ctx.now >= self._give_up_at

    def cancel_failed(self) -> None:
        self._cancelled_jobs.clear()
        self._cancel_at = self.ctx.now + self.ctx.site.timing.soonest_poll

    def decide(self, pace: float) -> float:
        """Tell runners to go and cancel jobs, and return when to call again."""
        ctx, force_at = self.ctx, self._began + timing.LEAVE_WAIT
        # Many runners read their inboxes seldom, and one command then ends them all more cheaply.
        force = ctx.now >= force_at or self.state.stopping is not None or pace > timing.LEAVE_WAIT
        for name, runner in self.state.runners.items():
            if self._told_runners.get(name) != force and (runner.parcels or not force):
                self._told_runners[name] = force
                ctx.do(Send(name, Stop() if force else Leave()))
        moments = [force_at, self._give_up_at]
        for scheduler in self._schedulers:
            moments += self._cancel_jobs(scheduler.local, force), self._poll_jobs(scheduler)
        return min((moment for moment in moments if moment > ctx.now), default=NEVER)

    def _cancel_jobs(self, local: bool, force: bool) -> float:
        """Cancel one scheduler's pending jobs, or with `force` all. Returns when to try, if not yet."""
        ids = {
            name: job.id
            for name, job in self.state.jobs.items()
            if job.id
            and self.ctx.is_local(job) == local
            and self._cancelled_jobs.get(name) != force
            and (force or (job.state == "pending" and not local))
        }
        if ids and self.ctx.now >= self._cancel_at:
            self._cancelled_jobs.update(dict.fromkeys(ids, force))
            self.ctx.do(Cancel(local, list(ids.values()), pending_only=not force))
        return self._cancel_at if ids else NEVER

    def _poll_jobs(self, scheduler: DrainPolls) -> float:
        """Have one scheduler polled while it has jobs. Returns when to begin, if not yet."""
        ctx, local = self.ctx, scheduler.local
        if not any(ctx.is_local(job) == local for job in self.state.jobs.values()):
            return NEVER
        # While a runner is still on its way out, its job is sure to be listed.
        leaving = any(ctx.is_local(runner) == local for runner in self.state.runners.values())
        begin_at = self._began + (timing.LEAVE_WAIT / 2 if leaving else 0)
        if ctx.now >= begin_at:
            self.detector.poll_by(local, scheduler.next_after(ctx.now, ctx.site.timing.soonest_poll))
        return begin_at
