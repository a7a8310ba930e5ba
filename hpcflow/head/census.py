"""Counting each pool's jobs and runners."""

from __future__ import annotations

from collections import Counter

from hpcflow.head.desk import Desk
from hpcflow.head.pools import Pool, Pools
from hpcflow.head.promises import Promises
from hpcflow.instance import timing as pacing
from hpcflow.state.run_state import JobState, job_name


class Census:
    """One pool's jobs and runners, as counted for this review."""

    def __init__(self) -> None:
        self.jobs: list[tuple[JobState, int, float]] = []  # with their live runners and time limit
        self.idle: list[str] = []
        self.busy = 0.0  # runners' worth of tasks that are running
        self.working = 0  # runners with a task that is running


def take_census(desk: Desk, pools: Pools, promises: Promises) -> dict[Pool, Census]:
    """Count, and bring each pool's totals and the pace up to date."""
    state = desk.state
    pool_of = {
        token: pools.of_shape(state.arrays[token].shape) for token in {j.token for j in state.jobs.values()}
    }
    censuses = {pool: Census() for pool in pools.by_shape.values()}
    going: Counter[str] = Counter()
    for name, runner in state.runners.items():
        pool = pool_of.get(runner.hello.token)
        if pool is None or name in desk.dismissed:
            going[job_name(runner.hello.token, runner.hello.index)] += 1
            continue
        census = censuses[pool]
        heads = [next(iter(state.parcels[parcel].tasks)) for parcel in runner.parcels]
        active = [task for task in heads if not promises.is_waiting(task)]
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
