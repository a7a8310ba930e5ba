"""Emptying the queue once the run is over."""

from __future__ import annotations

from hpcflow.head.desk import Cancel, Desk, Tell, Withdraw
from hpcflow.head.witness import Witness
from hpcflow.instance.messages import Leave, Stop
from hpcflow.util.units import NEVER

FIRST_POLL = 0.2
COURTESY = 4.0  # for runners to leave by themselves, so that their jobs end as completed
GIVE_UP = 90.0  # longer than Slurm takes to follow SIGTERM with SIGKILL


class Closing:
    def __init__(self, desk: Desk, witness: Witness) -> None:
        self.desk, self.state, self.witness = desk, desk.state, witness
        self._since = desk.now
        self._failed_at = -NEVER
        self._told: dict[str, bool] = {}  # runners and jobs, and whether by force
        self._pause = {True: 0.002, False: FIRST_POLL}
        self._poll_at = {True: NEVER, False: NEVER}
        witness.closing = True
        for name, parcel in self.state.parcels.items():
            if not parcel.runner:
                desk.do(Withdraw(name))

    def cancel_failed(self) -> None:
        self._told = {name: force for name, force in self._told.items() if name in self.state.runners}
        self._failed_at = self.desk.now

    def decide(self) -> bool:
        """True once no job is left, or there is no use in waiting."""
        desk, state = self.desk, self.state
        overdue = desk.is_time(self._since + COURTESY)
        # Many runners read their inboxes seldom, and one command then ends them all more cheaply.
        force = overdue or state.stopping is not None or desk.pace > COURTESY
        for name, runner in state.runners.items():
            if self._told.get(name) != force and (runner.parcels or not force):
                self._told[name] = force
                desk.do(Tell(name, Stop() if force else Leave()))
        for local in (True, False):
            jobs = {name: job for name, job in state.jobs.items() if desk.is_local(job) == local}
            doomed = {
                name: job.id
                for name, job in jobs.items()
                if job.id
                and self._told.get(name) != force
                and (force or (job.state == "pending" and not local))
            }
            if doomed and desk.is_time(self._failed_at + desk.site.timing.soonest_poll):
                self._told.update(dict.fromkeys(doomed, force))
                desk.do(Cancel(local, list(doomed.values()), pending_only=not force))
            # While a runner is still on its way out, its job is sure to be listed.
            talking = any(desk.is_local(runner) == local for runner in state.runners.values())
            if jobs and (not talking or desk.is_time(self._since + 2)):
                if self._poll_at[local] == NEVER or desk.now >= self._poll_at[local]:
                    self._poll_at[local] = desk.now + self._pause[local]
                    self._pause[local] = min(2 * self._pause[local], desk.site.timing.soonest_poll)
                self.witness.poll_at(local, self._poll_at[local])
        unseen = all(job.state == "unsure" for job in state.jobs.values()) and not state.runners
        return unseen or desk.is_time(self._since + GIVE_UP + desk.site.timing.grace)
