"""Keeping as many jobs as the work needs and the site allows, and no more."""

from __future__ import annotations

import math

from hpcflow.backend import Refused
from hpcflow.head.census import Census, take_census
from hpcflow.head.desk import Desk, Submit
from hpcflow.head.dispatch import Dispatcher
from hpcflow.head.pools import Pool, Pools
from hpcflow.head.promises import Promises
from hpcflow.head.refusals import MOST_JOBS, Refusals
from hpcflow.head.shedding import Shedding
from hpcflow.head.sizing import Work, runners_for, time_for
from hpcflow.head.witness import Witness
from hpcflow.instance import timing as pacing
from hpcflow.instance.journal import Submitting
from hpcflow.instance.messages import RunnerConfig
from hpcflow.state.run_state import job_name
from hpcflow.util.units import NEVER

REVIEW = 0.25  # seconds between reviews
PATIENCE = 0.5  # how long work waits for a warm runner before more are asked for


class Supply:
    def __init__(
        self, desk: Desk, pools: Pools, dispatcher: Dispatcher, promises: Promises, witness: Witness
    ) -> None:
        self.desk, self.state, self.pools = desk, desk.state, pools
        self.dispatcher, self.promises, self.witness = dispatcher, promises, witness
        self.refusals, self._shedding = Refusals(desk, witness), Shedding(desk, pools)
        self._review_at = 0.0
        self._number = self._unanswered = 0
        self._short_since: dict[Pool, float] = {}
        self._submit_at: dict[Pool, float] = {}

    def submitted(self, token: str, answer: list[str] | Refused) -> None:
        self._unanswered -= 1
        self.desk.changed, self._review_at = True, 0
        if isinstance(answer, Refused):
            self._submit_at.pop(self.pools.of_shape(self.state.arrays[token].shape), None)
        self.refusals.hear(token, answer)

    def decide(self) -> None:
        desk = self.desk
        unserved = any(p.levels and not (p.running or p.pending) for p in self.pools.by_shape.values())
        urgent = unserved and desk.now >= self.refusals.retry_at
        if not (desk.changed and (urgent or desk.is_time(self._review_at))):
            return
        self._review_at, desk.changed = desk.now + REVIEW, False
        if self.state.host_failures and (bad := self.refusals.bad_nodes()):
            for name, runner in self.state.runners.items():
                if runner.hello.host in bad and not desk.is_local(runner):
                    desk.dismiss(name)
        censuses, starved = take_census(desk, self.pools, self.promises), False
        for pool, census in censuses.items():
            if pool.levels:
                starved |= self._add_jobs(pool, census, censuses)
            else:
                self._short_since.pop(pool, None)
        self._shedding.decide(censuses, starved)

    def _works(self, pool: Pool) -> list[Work]:
        works = []
        for line in pool.lines():
            tasks = line.size + sum(line.unclaimed.values())
            parcels = (
                self.state.parcels[name].tasks for name in line.unclaimed if name in self.state.parcels
            )
            sample = line.ready[0].start if line.ready else next(iter(next(parcels, ())), None)
            if sample is not None:
                estimate = self.dispatcher.estimate_for(sample)
                tasks = min(tasks, len(line.unclaimed)) if line.cap else tasks
                works.append(
                    Work(tasks, line.per_runner, line.seconds, estimate.seconds if estimate.samples else None)
                )
        return works

    def _add_jobs(self, pool: Pool, census: Census, censuses: dict[Pool, Census]) -> bool:
        """Submit what the pool lacks. True if it has nothing, and the limits leave it no room."""
        desk, shape, works = self.desk, pool.shape, self._works(pool)
        longest = max((work.stated for work in works), default=0)
        have = sum(live for _, live, time in census.jobs if not time or time >= longest)
        wanted = math.ceil(runners_for(works, 0 if pool.pending else pool.running) + census.busy - 1e-9)
        lacking = min(wanted, 1) - have if shape.local else wanted - have
        if lacking <= 0 or not works:
            self._short_since.pop(pool, None)
            return False
        if shape.local:
            if not self.refusals.local_failed or self.desk.review_at(self.refusals.retry_at):
                self._submit(pool, 1, 1, 0)
            return False
        if self._unanswered:  # one at a time, since each answer may teach a limit
            return False
        since = self._short_since.setdefault(pool, desk.now if have else -NEVER)
        retry_at = 0 if self.witness.ended_since_refusal else self.refusals.retry_at
        if have and not self.desk.review_at(max(since + PATIENCE, self._submit_at.get(pool, 0))):
            return False
        jobs, runners = self._room(pool, censuses)
        lacking = min(lacking, runners)
        if jobs <= 0 or lacking <= 0 or not self.desk.review_at(retry_at):
            if lacking > 0 and any(
                job.departed or not live for c in censuses.values() for job, live, _ in c.jobs
            ):
                self.witness.poll_soon(local=False)  # jobs that have ended count until a poll says so
            return not have
        width = (
            min(shape.max_nodes, math.ceil(lacking / min(jobs, self.refusals.batch))) if shape.packs else 1
        )
        count = min(jobs, max(1, lacking // width), self.refusals.batch, self.refusals.array_size)
        self._submit(pool, count, width, time_for(works, have + lacking, shape))
        if count >= min(jobs, lacking // width):  # otherwise the rest follows at once
            self._submit_at[pool] = desk.now + min(desk.site.timing.soonest_poll, 1 + have)
            del self._short_since[pool]
        return False

    def _room(self, pool: Pool, censuses: dict[Pool, Census]) -> tuple[int, int]:
        """How many more jobs the site allows, and how many more runners -j does."""
        remote = {other: census.jobs for other, census in censuses.items() if not other.shape.local}
        jobs = (self.desk.site.limits.submitted_jobs or MOST_JOBS) - sum(map(len, remote.values()))
        jobs -= self.desk.site.head.job
        if pool.shape.submitted_jobs:
            queued = sum(
                len(found) for other, found in remote.items() if other.shape.queue == pool.shape.queue
            )
            jobs = min(jobs, pool.shape.submitted_jobs - queued)
        slots = self.state.settings.slots
        if not slots:
            return jobs, jobs * pool.shape.max_nodes if jobs > 0 else 1
        used = sum(
            other.cores * (self.state.arrays[job.token].runners - job.departed)
            for other, found in remote.items()
            for job, _, _ in found
            if job.state == "running" or job_name(job.token, job.index) not in self.desk.dismissed
        )
        return jobs, max((slots - used) // pool.cores, 0 if used else 1)

    def _submit(self, pool: Pool, count: int, runners: int, time: float) -> None:
        desk = self.desk
        self._number += 1
        self._unanswered += 1
        token = f"{desk.prefix}{desk.epoch}-{self._number}"
        desk.record(Submitting(token, pool.shape, count, runners, time, desk.now + desk.wall_offset))
        pool.pending += count * runners
        pace = pacing.pace_for(pool.running + pool.pending, desk.site.limits.file_operations)
        avoid = () if pool.shape.local else self.refusals.bad_nodes()
        desk.do(
            Submit(
                token,
                RunnerConfig(desk.site, desk.epoch, pool.name, pool.shape, pool.cores, time, pace),
                avoid,
            )
        )
