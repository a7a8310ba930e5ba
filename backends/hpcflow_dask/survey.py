"""Describing Dask's workers to placement, and refusing what Dask cannot do. It starts no cluster."""

from __future__ import annotations

import os
import subprocess
import sys
from importlib.util import find_spec

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from hpcflow.site.dask import Dask, Tls, Workers
from hpcflow.site.model import Limits, NodeType, Partition, Site, Timing
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.util.host import this_machine

USUAL = "dask"  # the usual kind of worker, as a partition
OVERSIZE = "dask-oversize"
MOST_WORKER_JOBS = 100  # each is submitted on its own
# The head learns of its jobs from a file, so asking often burdens no scheduler.
_TIMING = {"poll": 2.0, "soonest_poll": 0.2}
_LOCAL_TIMING = {"poll": 1.0, "soonest_poll": 0.05, "grace": 1.0}
_LOCAL_LIMITS = {"file_operations": 100_000}
_KEYS_OF = {
    "address": {"address", "tls", "cores", "memory", "gpus"},
    "cluster": set(Dask.__struct_fields__) - {"address", "tls"},
    "": {"cores", "memory", "gpus", "port", "dashboard"},
}


class Findings(Struct, kw_only=True):
    """What only a process that has imported Dask can say."""

    problems: list[Problem] = []
    workers: list[Workers] = []  # an existing scheduler's sizes, smallest first
    scripts: dict[str, str] = {}  # by kind of worker


def require_dask(site: Site) -> None:
    needed = ["distributed", *["cryptography"] * (not site.dask.address)]
    needed += ["dask_jobqueue"] * bool(site.dask.cluster)
    if missing := [name for name in needed if not find_spec(name)]:
        cause = f"the Dask backend needs the extra `dask`: this Python lacks {', '.join(missing)}."
        fix = f"In your clone of hpcflow, run: {sys.executable} -m pip install '.[dask]'"
        raise InputError(Problem(cause, fix))


def kinds_of(dask: Dask) -> dict[str, Workers]:
    """Every kind of worker, with all that holds for it."""
    usual = Workers(**{key: getattr(dask, key) for key in Workers.__struct_fields__})
    kinds = {USUAL: usual}
    for name, kind in dask.kinds.items():
        stated = {key: value for key, value in asdict(kind).items() if value}
        kinds[name] = replace(usual, **{**stated, "options": {**usual.options, **kind.options}})
    return kinds


def survey(site: Site) -> Site:
    require_dask(site)
    if problems := _mistakes(site):
        raise InputError(*problems)
    site = replace(site, dask=_with_absolute_paths(site.dask))
    dask, timing, limits = site.dask, _TIMING, {}
    if dask.cluster:
        site.dask = dask = replace(
            dask, queue=dask.queue or site.partition, account=dask.account or site.account
        )
        probe(site)
        partitions = {name: _partition(kind) for name, kind in kinds_of(dask).items()}
        limits = {"submitted_jobs": MOST_WORKER_JOBS}
    elif dask.address:
        partitions = _existing_partitions(dask, probe(site).workers)
    else:
        machine = this_machine(os.environ)
        size = Workers(
            cores=dask.cores or machine.cores,
            memory=dask.memory or machine.memory,
            gpus=dask.gpus or machine.gpus,
        )
        # One job fills this machine. As on fork, a task that is too big for it runs alone.
        partitions = {USUAL: _partition(size), OVERSIZE: Partition(max_nodes=1)}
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


def probe(site: Site) -> Findings:
    """Ask a process of its own, since Dask starts threads and the head forks."""
    argv = (sys.executable, "-m", "hpcflow_dask.probe")
    # Not in the user's folder, whose own modules could hide Dask's.
    done = subprocess.run(argv, input=msgspec.json.encode(site), capture_output=True, cwd="/")
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HpcflowError(f"Dask does not start in this Python: {last_words}")
    findings = msgspec.json.decode(done.stdout.splitlines()[-1], type=Findings)
    if findings.problems:
        raise InputError(*(problem._replace(where=_where(site)) for problem in findings.problems))
    return findings


def _unstated(values: dict[str, float] | dict[str, int], given: Struct, default: Struct) -> dict[str, float]:
    return {key: value for key, value in values.items() if getattr(given, key) == getattr(default, key)}


def _where(site: Site) -> str:
    return f"site {site.name}" if site.name else ""


def _mistakes(site: Site) -> list[Problem]:
    dask, found = site.dask, []
    mode = "address" if dask.address else "cluster" if dask.cluster else ""
    for key in Dask.__struct_fields__:
        if key not in _KEYS_OF[mode] and getattr(dask, key) != getattr(Dask(), key):
            if mode:
                found.append((f"dask.{key} has no use beside dask.{mode}.", "Remove one of them."))
            else:
                owner = "cluster" if key in _KEYS_OF["cluster"] else "address"
                found.append((f"dask.{key} needs dask.{owner}.", "Add that, or remove this."))
    if mode == "cluster":
        for key, example in (("cores", "32"), ("memory", "120G"), ("walltime", "4h")):
            if not getattr(dask, key):
                found.append((f"dask.{key} is missing.", f"Give each worker's, as in `{key}: {example}`."))
    if dask.host and dask.interface:
        found.append(("dask.host and dask.interface both say where to listen.", "Remove one of them."))
    if USUAL in dask.kinds:
        found.append((f"dask.kinds.{USUAL} takes the name of the usual kind.", "Rename it."))
    host, _, port = dask.dashboard.rpartition(":")
    if dask.dashboard and not (host and port.isdigit()):
        found.append(("dask.dashboard needs a host and a port.", "Write it like 127.0.0.1:8787."))
    if not (dask.connect_within and dask.queue_poll):
        found.append(("dask.connect_within and dask.queue_poll must be above zero.", "Raise it."))
    if site.head.job:
        cause = "Dask cannot run the head as a job."
        found.append((cause, "Remove head.job, and use --detach, or submit from a batch job of your own."))
    return [Problem(cause, fix, _where(site)) for cause, fix in found]


def _with_absolute_paths(dask: Dask) -> Dask:
    def absolute(path: str) -> str:
        return path and os.path.abspath(os.path.expandvars(os.path.expanduser(path)))

    address = absolute(dask.address) if dask.address.endswith(".json") else dask.address
    tls = Tls(**{key: absolute(path) for key, path in asdict(dask.tls).items()})
    return replace(dask, address=address, tls=tls)


def _partition(kind: Workers) -> Partition:
    """Each runner fills one worker, for all of that worker's time."""
    node = NodeType(cores=kind.cores, memory=kind.memory, gpus=kind.gpus)
    time = kind.walltime
    return Partition(nodes=(node,), whole_nodes=True, max_nodes=1, min_time=time, max_time=time)


def _existing_partitions(dask: Dask, sizes: list[Workers]) -> dict[str, Partition]:
    """Runners have the smallest worker's size, so that every worker can hold one."""
    if dask.cores:
        sizes = [Workers(cores=dask.cores)]
    if not sizes:
        fix = "Start some first, or state their size as dask.cores."
        raise InputError(Problem(f"the Dask scheduler at {dask.address} has no workers.", fix))
    names = [USUAL, *(f"{USUAL}-{size.cores}" for size in sizes[1:])]
    return {
        name: _partition(replace(size, memory=dask.memory or size.memory, gpus=dask.gpus))
        for name, size in zip(names, sizes, strict=True)
    }
