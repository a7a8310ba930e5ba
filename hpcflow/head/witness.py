"""Hearing the scheduler, the second witness, and deciding that a runner is lost."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from hpcflow.backend import JobKey, Listed, Queue
from hpcflow.head.desk import Audit, Cancel, Desk, Poll, Tell
from hpcflow.head.dispatch import Dispatcher
from hpcflow.head.pools import Pools
from hpcflow.instance import timing as pacing
from hpcflow.instance.journal import JobEnded, JobSeen, RunnerLost, Withdrawn
from hpcflow.instance.messages import ParcelName, Stop
from hpcflow.state.run_state import JobState, job_name
from hpcflow.util.units import NEVER

LOCAL_POLL = 5.0
MAX_BARREN = 3  # arrays in a row
NO_SHOW_GRACE = 5.0  # for a job that never wrote a marker, and so holds no work that we know of


class Witness:
    def __init__(self, desk: Desk, pools: Pools, dispatcher: Dispatcher) -> None:
        self.desk, self.state, self.pools, self.dispatcher = desk, desk.state, pools, dispatcher
        self.timing = desk.site.timing
        self.others = 0  # the user's other jobs
        self.ended_since_refusal = False
        self.closing = False  # the run is over but for its jobs
        # Each by `local`: the head's own processes are a scheduler too.
        self._poll_at = {True: 0.0, False: 0.0}
        self._polled_at = {True: -NEVER, False: -NEVER}
        self._pause = {True: LOCAL_POLL, False: self.timing.poll}
        self._heard_at: dict[str, float] = {}
        self._asked_about: set[str] = set()  # silent runners
        self._silence_check_at = 0.0
        self._gone_jobs: dict[str, float] = {}  # and when their grace ends
        self._gone_runners: dict[str, float] = {}
        self._audited: list[str] = []
        self._audit_at = 0.0 if self.state.parcels else NEVER
        if not self.state.jobs:
            self._poll_at = {True: NEVER, False: NEVER}

    @property
    def has_suspects(self) -> bool:
        return bool(self._gone_jobs or self._gone_runners)

    def heard_from(self, name: str) -> None:
        self._heard_at[name] = self.desk.now
        self._asked_about.discard(name)

    def arrived(self, name: str) -> None:
        """A second runner in a job of one means that the job was requeued, and the first is no more."""
        hello, job = self.state.runners[name].hello, _job_of(name)
        self.desk.dismissed.discard(job)
        array = self.state.arrays.get(hello.token)
        if array and array.runners == 1:
            twins = (
                other for other, r in self.state.runners.items() if r.hello.job == hello.job and other != name
            )
            self._suspect(twins, array.shape.local)

    def poll_soon(self, local: bool) -> None:
        self.poll_at(local, self._polled_at[local] + (0 if local else self.timing.soonest_poll))

    def poll_at(self, local: bool, moment: float) -> None:
        self._poll_at[local] = min(self._poll_at[local], moment)

    def expect_news(self, local: bool) -> None:
        """After a submission: a job that cannot start should not take a minute to notice."""
        if not local:
            self._pause[local] = min(self.timing.soonest_poll, self.timing.poll)
        self.poll_at(local, self.desk.now + self._pause[local])

    def decide(self) -> None:
        desk = self.desk
        if desk.is_time(self._silence_check_at):
            self._check_silence()
        for local in (True, False):
            if desk.is_time(self._poll_at[local]):
                self._poll_at[local] = NEVER
                desk.do(Poll(local))
        if desk.is_time(self._audit_at):
            self._audit_at = NEVER
            self._audited = [name for name, due in self._gone_runners.items() if due <= desk.now]
            runners = map(self.state.runners.get, self._audited)
            busy = [
                runner.hello for runner in runners if runner and runner.parcels and not desk.is_local(runner)
            ]
            desk.do(Audit(self._audited, {(hello.token, hello.index): hello.job for hello in busy}))

    def polled(self, local: bool, queue: Queue | None) -> None:
        desk, state = self.desk, self.state
        self._polled_at[local] = desk.now
        if queue is not None:
            self.others = self.others if local else queue.others
            listed = {job_name(*key): (key, job) for key, job in queue.jobs.items() if key[0] in state.arrays}
            for name, (key, found) in listed.items():
                self._saw(name, key, found, local)
            for name, job in list(state.jobs.items()):
                if name not in listed and name not in self._gone_jobs and desk.is_local(job) == local:
                    self._missed(name, job, local)
        jobs = [job for job in state.jobs.values() if desk.is_local(job) == local]
        if not local:
            overdue = any(job.state == "pending" for job in jobs)
            self._pause[local] = (
                min(3 * self._pause[local], self.timing.poll) if overdue else self.timing.poll
            )
        if jobs:
            self.poll_at(local, desk.now + self._pause[local])
        if any(not parcel.runner for parcel in state.parcels.values()) and not local:
            self._audit_at = min(self._audit_at, desk.now + self.timing.poll)

    def _saw(self, name: str, key: JobKey, found: Listed, local: bool) -> None:
        job = self.state.jobs.get(name)
        self._gone_jobs.pop(name, None)
        if found.state == "pending" and job and job.state == "running":  # requeued
            self._suspect(self._runners_of(name), local)
        if job is None or (job.id, job.state, job.reason) != (found.id, found.state, found.reason):
            self.desk.record(JobSeen(*key, found.id, found.state, found.reason))
        if found.state == "unsure" and not self._runners_of(name):
            self._end(name, self.state.jobs[name])
        if found.stuck:
            self.desk.dismissed.add(name)
            self.desk.do(Cancel(local, [found.id], pending_only=True))
        if found.hopeless and name not in self.desk.dismissed:
            self.desk.stop("failed", f"job {found.id} can never start. The scheduler says: {found.reason}")

    def _missed(self, name: str, job: JobState, local: bool) -> None:
        runners = self._runners_of(name)
        if runners:
            self._gone_jobs[name] = self._suspect(runners, local)
        elif job.departed or self.closing or name in self.desk.dismissed:
            self._end(name, job)
        else:
            self._gone_jobs[name] = self.desk.now + (0 if local else min(self.timing.grace, NO_SHOW_GRACE))
            self._audit_at = min(self._audit_at, self._gone_jobs[name])

    def _runners_of(self, job: str) -> list[str]:
        return [name for name in self.state.runners if name.startswith(job + ".")]

    def _suspect(self, runners: Iterable[str], local: bool) -> float:
        """Fence runners off. Once their lease has run out they can start nothing, and may be replaced."""
        desk = self.desk
        due = latest = desk.now + (0 if local or not desk.graph.open else pacing.lease(self.timing.grace))
        for name in runners:
            if name not in self._gone_runners:
                self._gone_runners[name] = due
                desk.dismissed.add(name)
                if desk.graph.open:
                    desk.do(Tell(name, Stop()))
            latest = max(latest, self._gone_runners[name])
        self._audit_at = min(self._audit_at, due)
        return latest

    def _check_silence(self) -> None:
        desk = self.desk
        heartbeat = max(self.timing.heartbeat, desk.pace)
        if (late := desk.now - self._silence_check_at) > heartbeat:  # it was the head that was away
            self._heard_at = {name: min(at + late, desk.now) for name, at in self._heard_at.items()}
        self._silence_check_at = desk.now + heartbeat / 2
        desk.is_time(self._silence_check_at)
        for name, runner in self.state.runners.items():
            silence = desk.now - self._heard_at.setdefault(name, desk.now)
            job = self.state.jobs.get(_job_of(name))
            if job is None or job.state == "unsure":
                limit = 3 * heartbeat
            elif self.state.arrays[job.token].runners > 1:  # its job is listed while any node lives
                limit = 6 * heartbeat
            else:
                limit = max(self.timing.silence, 4 * heartbeat)
            if silence > limit:
                self._suspect([name], local=False)
            elif silence > 2 * heartbeat and name not in self._asked_about:
                self._asked_about.add(name)
                self.poll_soon(desk.is_local(runner))

    def audited(self, files: Iterable[str], out_of_memory: Collection[JobKey]) -> None:
        """The suspects' logs have just been read, and these are in the parcels' folder."""
        desk, state = self.desk, self.state
        claimants = dict(name.partition(".")[::2] for name in sorted(files))
        claims: dict[str, list[str]] = {}
        for name, parcel in list(state.parcels.items()):
            if not parcel.runner and claimants.get(name):
                claims.setdefault(claimants[name], []).append(name)
            elif not parcel.runner and name not in claimants and ParcelName.parse(name).epoch < desk.epoch:
                desk.record(Withdrawn(name))  # that head died before it could publish it
        for name in self._audited:
            del self._gone_runners[name]
            if name in state.runners:
                hello = state.runners[name].hello
                self._lose(name, claims.pop(name, []), (hello.token, hello.index) in out_of_memory)
                self._drop_if_empty(_job_of(name))
        for name in [name for name, due in self._gone_jobs.items() if due <= desk.now]:
            del self._gone_jobs[name]
            if runners := self._runners_of(name):  # their first markers were late
                self._gone_jobs[name] = self._suspect(runners, desk.is_local(state.runners[runners[0]]))
            elif name in state.jobs:
                self._end(name, state.jobs[name])
        for name, parcels in claims.items():
            if name in state.departed or (name not in state.runners and _job_of(name) not in state.jobs):
                self._lose(name, parcels)
        self._audit_at = min([self._audit_at, *self._gone_jobs.values(), *self._gone_runners.values()])

    def _lose(self, runner: str, claims: list[str], out_of_memory: bool = False) -> None:
        self.desk.record(RunnerLost(runner, claims, out_of_memory))
        for parcel in claims:
            self.dispatcher.taken(parcel)

    def _drop_if_empty(self, name: str) -> None:
        """Cancel a job that is still listed though all its runners are gone."""
        job = self.state.jobs.get(name)
        if job is None or name in self._gone_jobs or job.state == "pending" or self._runners_of(name):
            return
        if job.state == "unsure":
            self._end(name, job)
        else:
            self.desk.do(Cancel(self.desk.is_local(job), [job.id], pending_only=False))

    def _end(self, name: str, job: JobState) -> None:
        desk = self.desk
        wanted = bool(job.id and self.pools.of_shape(self.state.arrays[job.token].shape).levels)
        desk.record(JobEnded(job.token, job.index, wanted and not (name in desk.dismissed or self.closing)))
        self.ended_since_refusal |= bool(job.id) and not desk.is_local(job)
        if (
            sum(self.state.no_claim_yet[token] for token in self.state.arrays_without_claim(job.token))
            >= MAX_BARREN
        ):
            desk.stop("failed", f"{MAX_BARREN} jobs in a row ended without starting a task.", job.token)
        desk.dismissed.discard(name)


def _job_of(runner: str) -> str:
    return runner.rpartition(".")[0]
