"""Keeping as many jobs as the work needs and the site allows, and no more."""

from __future__ import annotations

import math
from collections import Counter

from hpcflow.backend import Refused
from hpcflow.errors import InputError
from hpcflow.head.desk import NEVER, Cancel, Desk, Submit, Tell
from hpcflow.head.dispatch import Dispatcher
from hpcflow.head.pools import Pool, Pools
from hpcflow.head.promises import Promises
from hpcflow.head.sizing import Work, runners_for, time_for
from hpcflow.head.witness import Witness
from hpcflow.instance import pacing
from hpcflow.instance.journal import Submitted, Submitting
from hpcflow.instance.messages import Brief, Leave
from hpcflow.state.ledger import Job, job_name
from hpcflow.state.tasks import WAITING

REVIEW = 0.25  # seconds between reviews
PATIENCE = 0.5  # how long work waits for a warm runner before more are asked for
SPARE = 2.0  # how long pending jobs outlast the work
MOST_JOBS = 1000  # where the site names no limit
BAD_NODE = 3  # strikes, after which a node is avoided


class _Census:
    """One pool's jobs and runners, as counted for this review."""

    def __init__(self) -> None:
        self.jobs: list[tuple[Job, int, float]] = []  # with their live runners and time limit
        self.idle: list[str] = []
        self.busy = 0.0  # runners' worth of tasks that are running
        self.working = 0  # runners with a task that is running


class Supply:
    def __init__(
        self, desk: Desk, pools: Pools, dispatcher: Dispatcher, promises: Promises, witness: Witness
    ) -> None:
        self.desk, self.state, self.pools = desk, desk.state, pools
        self.dispatcher, self.promises, self.witness = dispatcher, promises, witness
        self._review_at = 0.0
        self._number = 0
        self._short_since: dict[Pool, float] = {}
        self._workless_since: dict[Pool, float] = {}
        self._queued_since: dict[Pool, float] = {}
        self._submit_at: dict[Pool, float] = {}
        self._unanswered = 0
        self._prospects: tuple[object, float, Counter[Pool] | None] = (None, -NEVER, None)
        # What the scheduler's refusals have taught.
        self._array_size = desk.site.limits.array_size or MOST_JOBS
        self._batch = MOST_JOBS
        self._needs_every_node = self._local_refusal = False
        self._refusals = 0
        self._retry_at = 0.0
        self._refused_since = NEVER

    def submitted(self, token: str, answer: list[str] | Refused) -> None:
        desk, array = self.desk, self.state.arrays[token]
        self._unanswered -= 1
        self.desk.changed, self._review_at = True, 0
        if array.shape.local:
            self._local_refusal = isinstance(answer, Refused)
        if not isinstance(answer, Refused):
            desk.record(Submitted(token, answer))
            self._refusals, self._refused_since = 0, NEVER
            self._batch = min(2 * self._batch, MOST_JOBS) if self.witness.ended_since_refusal else self._batch
            self.witness.expect_news(array.shape.local)
            return
        if answer.kind == "unclear":  # the jobs stay on the books until a poll has looked for them
            self.witness.poll_soon(array.shape.local)
        else:
            desk.record(Submitted(token, [], answer.message))
        self._submit_at.pop(self.pools.of_shape(array.shape), None)
        if answer.kind == "array_size" and array.count > 1:
            self._array_size = array.count // 2
        elif answer.kind == "limit" and array.count > 1:
            self._batch = array.count // 2
            self.witness.ended_since_refusal = False
        elif answer.kind == "never" and self._bad_nodes():
            self._needs_every_node = True
        elif answer.kind in ("never", "array_size"):
            desk.stop("failed", f"the scheduler refused a job:\n{answer.message}")
        else:
            self._wait_out(answer)

    def _wait_out(self, refusal: Refused) -> None:
        desk, timing = self.desk, self.desk.site.timing
        self._retry_at = desk.now + min(timing.soonest_poll * 2**self._refusals, max(timing.poll, 1))
        self._refusals = min(self._refusals + 1, 20)
        self.witness.ended_since_refusal = False
        queued = self.witness.others or any(
            job.id and not desk.is_local(job) for job in self.state.jobs.values()
        )
        # Some sites give the error for "too many jobs" also when the account is missing or spent.
        self._refused_since = NEVER if queued else min(self._refused_since, desk.now)
        if refusal.kind == "limit":
            self.witness.poll_soon(local=False)
        if desk.now - self._refused_since >= timing.refusals:
            desk.stop("failed", f"the scheduler keeps refusing jobs:\n{refusal.message}")

    def decide(self) -> None:
        desk = self.desk
        unserved = any(p.levels and not (p.running or p.pending) for p in self.pools.by_shape.values())
        if not self.desk.changed or not (
            (unserved and desk.now >= self._retry_at) or desk.is_time(self._review_at)
        ):
            return
        self._review_at, self.desk.changed = desk.now + REVIEW, False
        if self.state.strikes and (bad := self._bad_nodes()):
            for name, runner in self.state.runners.items():
                if runner.hello.host in bad and not desk.is_local(runner):
                    self._dismiss(name)
        censuses = self._count()
        room_for = NEVER  # the most idle runners that a pool may keep, for the sake of others
        for pool, census in censuses.items():
            if pool.levels:
                self._workless_since.pop(pool, None)
                starved = self._add_jobs(pool, census, censuses)
                room_for = min(room_for, 0 if starved else self._room_to_idle(pool))
            else:
                self._short_since.pop(pool, None)
                self._queued_since.pop(pool, None)
        for pool, census in censuses.items():
            if not pool.levels and census.jobs and not pool.shape.local:
                self._shed_jobs(pool, census, room_for)

    def _room_to_idle(self, pool: Pool) -> float:
        """Our own idle runners may be what keeps this pool's jobs pending."""
        if pool.running or pool.shape.local:
            self._queued_since.pop(pool, None)
            return NEVER
        since = self._queued_since.setdefault(pool, self.desk.now)
        return 0 if self._after(since + 4 * SPARE) else 1 if self._after(since + SPARE) else NEVER

    def _after(self, moment: float) -> bool:
        due = self.desk.is_time(moment)
        self.desk.changed |= not due
        return due

    def _count(self) -> dict[Pool, _Census]:
        desk, state = self.desk, self.state
        pool_of = {
            token: self.pools.of_shape(state.arrays[token].shape)
            for token in {j.token for j in state.jobs.values()}
        }
        censuses = {pool: _Census() for pool in self.pools.by_shape.values()}
        going: Counter[str] = Counter()
        for name, runner in state.runners.items():
            pool = pool_of.get(runner.hello.token)
            if pool is None or name in desk.dismissed:
                going[job_name(runner.hello.token, runner.hello.index)] += 1
                continue
            census = censuses[pool]
            heads = [next(iter(state.parcels[parcel].tasks)) for parcel in runner.parcels]
            active = [task for task in heads if not self.promises.is_waiting(task)]
            census.busy += sum(pool.demand(state.resources_of(task))[0] for task in active) / pool.cores
            census.working += bool(active)
            if not active:
                census.idle.append(name)
        for name, job in state.jobs.items():
            array = state.arrays[job.token]
            live = 0 if name in desk.dismissed else max(0, array.runners - job.departed - going[name])
            censuses[pool_of[job.token]].jobs.append((job, live, array.time))
        remote = 0
        for pool, census in censuses.items():
            pool.pending = sum(live for job, live, _ in census.jobs if job.state == "pending")
            pool.running = sum(live for _, live, _ in census.jobs) - pool.pending
            remote += 0 if pool.shape.local else pool.running
        desk.pace = pacing.pace_for(remote, desk.site.limits.file_operations)
        return censuses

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

    def _add_jobs(self, pool: Pool, census: _Census, censuses: dict[Pool, _Census]) -> bool:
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
            if not self._local_refusal or self._after(self._retry_at):
                self._submit(pool, 1, 1, 0)
            return False
        if self._unanswered:  # one at a time, since each answer may teach a limit
            return False
        since = self._short_since.setdefault(pool, desk.now if have else -NEVER)
        retry_at = 0 if self.witness.ended_since_refusal else self._retry_at
        if have and not self._after(max(since + PATIENCE, self._submit_at.get(pool, 0))):
            return False
        jobs, runners = self._room(pool, censuses)
        lacking = min(lacking, runners)
        if jobs <= 0 or lacking <= 0 or not self._after(retry_at):
            if lacking > 0 and any(
                job.departed or not live for c in censuses.values() for job, live, _ in c.jobs
            ):
                self.witness.poll_soon(local=False)  # jobs that have ended count until a poll says so
            return not have
        width = min(shape.max_nodes, math.ceil(lacking / min(jobs, self._batch))) if shape.packs else 1
        count = min(jobs, max(1, lacking // width), self._batch, self._array_size)
        self._submit(pool, count, width, time_for(works, have + lacking, shape))
        if count >= min(jobs, lacking // width):  # otherwise the rest follows at once
            self._submit_at[pool] = desk.now + min(desk.site.timing.soonest_poll, 1 + have)
            del self._short_since[pool]
        return False

    def _room(self, pool: Pool, censuses: dict[Pool, _Census]) -> tuple[int, int]:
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
        avoid = () if pool.shape.local else self._bad_nodes()
        desk.do(
            Submit(token, Brief(desk.site, desk.epoch, pool.name, pool.shape, pool.cores, time, pace), avoid)
        )

    def _bad_nodes(self) -> tuple[str, ...]:
        """Never many: if every node fails, the fault is not theirs."""
        strikes = {} if self._needs_every_node else self.state.strikes
        worst = sorted(
            (host for host in strikes if strikes[host] >= BAD_NODE), key=lambda host: -strikes[host]
        )
        return tuple(worst[: 1 + len(self.state.departed) // 10])

    def _shed_jobs(self, pool: Pool, census: _Census, most: float) -> None:
        """Let go of the jobs that no work waits for."""
        desk = self.desk
        pending = [job for job, live, _ in census.jobs if live and job.id and job.state == "pending"]
        if not (pending or census.idle):
            return
        prospects = self._waiting_tasks()
        keep = most if prospects is None else min(most, max(0, prospects[pool] - census.working))
        since = self._workless_since.setdefault(pool, desk.now)
        if pending and (not keep or self._after(since + SPARE)):
            desk.dismissed.update(job_name(job.token, job.index) for job in pending)
            desk.do(Cancel(False, [job.id for job in pending], pending_only=True))
            self.desk.changed = True
        for name in census.idle[int(min(keep, len(census.idle))) :]:
            self._dismiss(name)

    def _dismiss(self, runner: str) -> None:
        if runner not in self.desk.dismissed:
            self.desk.dismissed.add(runner)
            self.desk.do(Tell(runner, Leave()))
            self.desk.changed = True

    def _waiting_tasks(self) -> Counter[Pool] | None:
        """The tasks that may yet come for each pool, or None if the graph may grow."""
        desk, graph = self.desk, self.desk.graph
        version, counted_at, counts = self._prospects
        if version != (graph.open, graph.size):
            # This walks the graph, so a large one is walked seldom.
            if not self._after(counted_at + len(graph.nodes) / 20_000):
                return None
            counts = Counter()
            for node in graph.nodes:
                if node.open and node.group.grows:
                    counts = None
                    break
                if node.open:
                    try:
                        pool = self.pools.of_resources(self.state.resources_of(node.first))
                    except InputError:
                        continue
                    counts[pool] += node.states.count(WAITING)
            self._prospects = ((graph.open, graph.size), desk.now, counts)
        return counts
