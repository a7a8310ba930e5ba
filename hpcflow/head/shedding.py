"""Letting go of jobs that no work waits for: idle time costs the user's allocation."""

from __future__ import annotations

from collections import Counter

from hpcflow.head.census import Census
from hpcflow.head.desk import Cancel, Desk
from hpcflow.head.pools import Pool, Pools
from hpcflow.state.run_state import job_name
from hpcflow.state.task_graph import WAITING
from hpcflow.util.errors import InputError
from hpcflow.util.units import NEVER

SPARE = 2.0  # how long pending jobs outlast the work


class Shedding:
    def __init__(self, desk: Desk, pools: Pools) -> None:
        self.desk, self.state, self.pools = desk, desk.state, pools
        self._workless_since: dict[Pool, float] = {}
        self._queued_since: dict[Pool, float] = {}
        self._prospects: tuple[object, float, Counter[Pool] | None] = (None, -NEVER, None)

    def decide(self, censuses: dict[Pool, Census], starved: bool) -> None:
        """`starved` means that a pool with work has no job, and the limits leave it no room."""
        most = 0 if starved else NEVER  # idle runners that a pool may keep, for the sake of others
        for pool in censuses:
            most = min(most, self._room_to_idle(pool))
        for pool, census in censuses.items():
            if pool.levels:
                self._workless_since.pop(pool, None)
            elif census.jobs and not pool.shape.local:
                self._shed_jobs(pool, census, most)

    def _room_to_idle(self, pool: Pool) -> float:
        """Our own idle runners may be what keeps this pool's jobs pending."""
        if pool.running or pool.shape.local or not pool.levels:
            self._queued_since.pop(pool, None)
            return NEVER
        since = self._queued_since.setdefault(pool, self.desk.now)
        return (
            0
            if self.desk.review_at(since + 4 * SPARE)
            else 1
            if self.desk.review_at(since + SPARE)
            else NEVER
        )

    def _shed_jobs(self, pool: Pool, census: Census, most: float) -> None:
        desk = self.desk
        pending = [job for job, live, _ in census.jobs if live and job.id and job.state == "pending"]
        if not (pending or census.idle):
            return
        prospects = self._waiting_tasks()
        keep = most if prospects is None else min(most, max(0, prospects[pool] - census.working))
        since = self._workless_since.setdefault(pool, desk.now)
        if pending and (not keep or self.desk.review_at(since + SPARE)):
            desk.dismissed.update(job_name(job.token, job.index) for job in pending)
            desk.do(Cancel(False, [job.id for job in pending], pending_only=True))
            self.desk.changed = True
        for name in census.idle[int(min(keep, len(census.idle))) :]:
            self.desk.dismiss(name)

    def _waiting_tasks(self) -> Counter[Pool] | None:
        """The tasks that may yet come for each pool, or None if the graph may grow."""
        desk, graph = self.desk, self.desk.graph
        version, counted_at, counts = self._prospects
        if version != (graph.open, graph.size):
            # This walks the graph, so a large one is walked seldom.
            if not self.desk.review_at(counted_at + len(graph.nodes) / 20_000):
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
