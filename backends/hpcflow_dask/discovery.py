"""Describing Dask's workers as partitions, and refusing what Dask cannot do. It starts no cluster."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcflow.site.model import Limits, NodeType, Partition, Site, Timing
from hpcflow.util.child_python import ChildDied, call_in_subprocess
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.util.files import tail
from hpcflow.util.host import this_machine
from hpcflow_dask.site_keys import (
    DEFAULT_KIND,
    DaskSettings,
    WorkerKind,
    dask_settings,
    find_mistakes,
    kinds_of,
    with_absolute_paths,
)

T = TypeVar("T")

OVERSIZE = "dask-oversize"  # the partition for a task that is too big for a LocalCluster's machine
MAX_WORKER_JOBS = 100  # each is submitted on its own
# The head learns of its jobs from a file, so asking often burdens no scheduler.
_TIMING = {"poll": 2.0, "soonest_poll": 0.2}
_LOCAL_TIMING = {"poll": 1.0, "soonest_poll": 0.05, "grace": 1.0}
_LOCAL_LIMITS = {"file_operations": 100_000}


def require_dask(site: Site) -> None:
    """Refuse a Python that lacks a package which this site's kind of cluster needs."""
    dask = dask_settings(site)
    needed = ["distributed", *["cryptography"] * (not dask.address)]
    needed += ["dask_jobqueue"] * bool(dask.cluster)
    if missing := [name for name in needed if not find_spec(name)]:
        cause = f"the Dask backend needs the extra `dask`: this Python lacks {', '.join(missing)}."
        fix = f"In your clone of hpcflow, run: {sys.executable} -m pip install '.[dask]'"
        raise InputError(Problem(cause, fix))


def fill_in(site: Site) -> Site:
    """`site`, with a partition for each kind of worker, and with the timing and limits that suit Dask."""
    require_dask(site)
    if problems := find_mistakes(site):
        raise _error_in(site, problems)
    dask, timing, limits = with_absolute_paths(dask_settings(site)), _TIMING, {}
    if dask.cluster:
        dask = replace(dask, queue=dask.queue or site.partition, account=dask.account or site.account)
    site = replace(site, backend_keys={**site.backend_keys, "dask": msgspec.to_builtins(dask)})
    if dask.cluster:
        job_scripts(site)  # for its errors
        partitions = {name: _partition(kind) for name, kind in kinds_of(dask).items()}
        limits = {"submitted_jobs": MAX_WORKER_JOBS}
    elif dask.address:
        partitions = _existing_partitions(dask, _call_with_dask(_worker_sizes, site))
    else:
        machine = this_machine(os.environ)
        size = WorkerKind(
            cores=dask.cores or machine.cores,
            memory=dask.memory or machine.memory,
            gpus=dask.gpus or machine.gpus,
        )
        # One job fills this machine. As on fork, a task that is too big for it runs alone.
        partitions = {DEFAULT_KIND: _partition(size), OVERSIZE: Partition(max_nodes=1)}
        timing, limits = _LOCAL_TIMING, _LOCAL_LIMITS
        site = replace(site, limits=replace(site.limits, submitted_jobs=1))
    # The names of a Slurm site's queues mean nothing here, but its rules for tasks may use them.
    profiles = {name: Partition() for name in (*site.partitions, *site.profiles) if name not in partitions}
    return replace(
        site,
        partition="",
        partitions=partitions,
        profiles=profiles,
        timing=replace(site.timing, **_unstated(timing, site.timing, Timing())),
        limits=replace(site.limits, **_unstated(limits, site.limits, Limits())),
    )


def job_scripts(site: Site) -> dict[str, str]:
    """The batch script for each kind of worker. Raises InputError if dask-jobqueue could not submit one."""
    return _call_with_dask(_job_scripts, site)


def _call_with_dask(function: Callable[[Site], T], site: Site) -> T:
    """Call a function that imports Dask in a child process, since Dask starts threads and the head forks."""
    with tempfile.TemporaryFile() as log:
        try:
            return call_in_subprocess(partial(function, site), stdout=subprocess.DEVNULL, stderr=log)
        except ChildDied:
            last_line = tail(log.fileno(), 1 << 16).strip().rpartition("\n")[2]
            raise HpcflowError(f"Dask does not start in this Python: {last_line}") from None
        except InputError as error:
            raise _error_in(site, error.problems) from None


def _job_scripts(site: Site) -> dict[str, str]:
    from hpcflow_dask.worker_jobs import checked_scripts

    os.chdir("/")  # dask-jobqueue makes its `log_directory` at once, which must not litter the user's folder
    return checked_scripts(site)


def _worker_sizes(site: Site) -> list[WorkerKind]:
    import asyncio

    from hpcflow_dask.clusters import worker_sizes

    return asyncio.run(worker_sizes(site))


def _error_in(site: Site, problems: Iterable[Problem]) -> InputError:
    where = f"site {site.name}" if site.name else ""
    return InputError(*(problem._replace(where=where) for problem in problems))


def _unstated(values: dict[str, float] | dict[str, int], given: Struct, default: Struct) -> dict[str, float]:
    """Those of `values` whose keys the site file leaves at their defaults."""
    return {key: value for key, value in values.items() if getattr(given, key) == getattr(default, key)}


def _partition(kind: WorkerKind) -> Partition:
    """Each runner fills one worker, for all of that worker's time."""
    node = NodeType(cores=kind.cores, memory=kind.memory, gpus=kind.gpus)
    time = kind.walltime
    return Partition(nodes=(node,), whole_nodes=True, max_nodes=1, min_time=time, max_time=time)


def _existing_partitions(dask: DaskSettings, sizes: list[WorkerKind]) -> dict[str, Partition]:
    """Runners have the smallest worker's size, so that every worker can hold one."""
    if dask.cores:
        sizes = [WorkerKind(cores=dask.cores)]
    if not sizes:
        fix = "Start some first, or state their size as dask.cores."
        raise InputError(Problem(f"the Dask scheduler at {dask.address} has no workers.", fix))
    names = [DEFAULT_KIND, *(f"{DEFAULT_KIND}-{size.cores}" for size in sizes[1:])]
    return {
        name: _partition(replace(size, memory=dask.memory or size.memory, gpus=dask.gpus))
        for name, size in zip(names, sizes, strict=True)
    }
