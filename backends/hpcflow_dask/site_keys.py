"""The `dask` section of a site file."""

from __future__ import annotations

import os
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from hpcflow.site.backend_keys import BackendKeys, read_keys
from hpcflow.site.model import JobTime, Seconds, Site, Size
from hpcflow.util.errors import Problem

DEFAULT_KIND = "dask"  # the name of the usual kind of worker, as a partition


class WorkerKind(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The size of one kind of worker, and how its batch job is asked for."""

    cores: int = 0
    memory: Size = 0
    gpus: int = 0
    walltime: JobTime = 0
    queue: str = ""
    account: str = ""
    options: dict[str, Any] = {}  # keyword arguments of the dask-jobqueue class


class Tls(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The files with which a client reaches an existing scheduler."""

    ca_file: str = ""
    cert: str = ""
    key: str = ""


class DaskSettings(WorkerKind, frozen=True, kw_only=True, omit_defaults=True):
    """The usual kind of worker, and where workers come from: `address`, `cluster`, or else a LocalCluster."""

    address: str = ""  # of an existing scheduler, or the path of its scheduler file
    tls: Tls = Tls()
    cluster: str = ""  # a class of dask-jobqueue
    kinds: dict[str, WorkerKind] = {}  # further kinds, each laid over the usual one
    host: str = ""  # where the scheduler listens; by default this host's name
    interface: str = ""  # the same, by network interface
    port: int = 0
    worker_interface: str = ""
    dashboard: str = ""  # "host:port"
    connect_within: Seconds = 120  # from the start of a worker's process
    queue_poll: Seconds = 60  # between questions to the batch system, while worker jobs wait


class DaskKeys(Struct, frozen=True):
    dask: DaskSettings = DaskSettings()


KEYS = BackendKeys(site=DaskKeys)
# The keys that can be used beside `address`, beside `cluster`, and with neither.
_KEYS_OF = {
    "address": {"address", "tls", "cores", "memory", "gpus"},
    "cluster": set(DaskSettings.__struct_fields__) - {"address", "tls"},
    "": {"cores", "memory", "gpus", "port", "dashboard"},
}


def dask_settings(site: Site) -> DaskSettings:
    return read_keys(site, DaskKeys).dask


def kinds_of(dask: DaskSettings) -> dict[str, WorkerKind]:
    """Every kind of worker, with all that holds for it."""
    usual = WorkerKind(**{key: getattr(dask, key) for key in WorkerKind.__struct_fields__})
    kinds = {DEFAULT_KIND: usual}
    for name, kind in dask.kinds.items():
        stated = {key: value for key, value in asdict(kind).items() if value}
        kinds[name] = replace(usual, **{**stated, "options": {**usual.options, **kind.options}})
    return kinds


def find_mistakes(site: Site) -> list[Problem]:
    """Keys that are missing, or that contradict each other. They matter only if Dask is the backend."""
    dask, found = dask_settings(site), []
    mode = "address" if dask.address else "cluster" if dask.cluster else ""
    for key in DaskSettings.__struct_fields__:
        if key not in _KEYS_OF[mode] and getattr(dask, key) != getattr(DaskSettings(), key):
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
    if DEFAULT_KIND in dask.kinds:
        found.append((f"dask.kinds.{DEFAULT_KIND} takes the name of the usual kind.", "Rename it."))
    host, _, port = dask.dashboard.rpartition(":")
    if dask.dashboard and not (host and port.isdigit()):
        found.append(("dask.dashboard needs a host and a port.", "Write it like 127.0.0.1:8787."))
    if not (dask.connect_within and dask.queue_poll):
        found.append(("dask.connect_within and dask.queue_poll must be above zero.", "Raise it."))
    if site.head.job:
        cause = "Dask cannot run the head as a job."
        found.append((cause, "Remove head.job, and use --detach, or submit from a batch job of your own."))
    return [Problem(cause, fix) for cause, fix in found]


def with_absolute_paths(dask: DaskSettings) -> DaskSettings:
    """The same settings for processes that start in another folder."""

    def absolute(path: str) -> str:
        return path and os.path.abspath(os.path.expandvars(os.path.expanduser(path)))

    address = absolute(dask.address) if dask.address.endswith(".json") else dask.address
    tls = Tls(**{key: absolute(path) for key, path in asdict(dask.tls).items()})
    return replace(dask, address=address, tls=tls)
