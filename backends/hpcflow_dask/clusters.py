"""Where a keeper's workers come from: this machine, or an existing scheduler."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from distributed import Client, LocalCluster, Security

from hpcflow.site.model import Site
from hpcflow.util.errors import InputError, Problem
from hpcflow_dask.environment import OF_A_HOST, setup_lines
from hpcflow_dask.job import Job
from hpcflow_dask.mailbox import Mailbox
from hpcflow_dask.survey import USUAL

LOOPBACK = "127.0.0.1"
NO_DASHBOARD = f"{LOOPBACK}:0"  # Dask opens its HTTP port even so; it is closed again at once
CONNECT = 10  # seconds for an existing scheduler to answer


class Cluster:
    """Finds each job a worker."""

    of_worker: tuple[str, ...] = ()  # the variables that a runner takes from its worker

    def __init__(self, site: Site, box: Mailbox) -> None:
        self.site, self.box = site, box

    async def open(self) -> Client:
        raise NotImplementedError

    async def provide(self, jobs: list[Job], workers: dict[str, int]) -> None:
        """Give waiting jobs a worker, or a reason, or end them. `workers` has the threads at each address."""
        free, smallest_first = Counter(workers), sorted(workers, key=workers.__getitem__)
        for job in jobs:
            free[job.worker] -= job.cores
        for job in jobs:
            if job.is_waiting:
                job.worker = next((address for address in smallest_first if free[address] >= job.cores), "")
                free[job.worker] -= job.cores
                job.reason = "" if job.worker else "no Dask worker has room"

    def holds(self, job: Job) -> bool:
        """Whether something that was started for a job is yet to be ended."""
        return False

    def cleanup(self) -> list[str]:
        return []

    def wrapper(self) -> tuple[str, ...]:
        """The words that run the site's set-up lines before a runner."""
        script = "\n".join([*setup_lines(self.site.setup), 'exec "$@"'])
        return ("bash", "-c", script, "runner") if self.site.setup else ()


class Existing(Cluster):
    of_worker = OF_A_HOST

    async def open(self) -> Client:
        return await connect(self.site)


class Local(Cluster):
    """The worker only watches runners, so it can live in the keeper's own process."""

    async def open(self) -> Client:
        settings, security = self.site.dask, make_keys(self.box)
        cluster: Any = await LocalCluster(  # type: ignore[no-untyped-call]
            n_workers=1,
            threads_per_worker=self.site.partitions[USUAL].nodes[0].cores,
            processes=False,
            memory_limit=0,
            host=LOOPBACK,
            protocol="tls",
            security=security,
            scheduler_port=settings.port,
            scheduler_kwargs=dashboard_options(self.site),
            asynchronous=True,
        )
        for worker in cluster.workers.values():
            worker.http_server.stop()
        return await own_client(self.site, cluster, security)

    async def provide(self, jobs: list[Job], workers: dict[str, int]) -> None:
        for job in jobs:
            if job.is_waiting:  # the head submits only what this machine can hold
                job.worker = next(iter(workers))


def security_in(folder: str) -> Security:
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{part}": f"{folder}/{part}.pem" for role in roles for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=f"{folder}/cert.pem", **files)  # type: ignore[no-untyped-call]


def make_keys(box: Mailbox) -> Security:
    """Keys for this keeper alone. Their paths are relative, as dask-jobqueue quotes nothing."""
    keys = Security.temporary()  # type: ignore[no-untyped-call]
    box.write("cert.pem", keys.tls_ca_file.encode())
    box.write("key.pem", keys.tls_client_key.encode())
    return security_in(box.name)


def dashboard_options(site: Site) -> dict[str, object]:
    return {"dashboard": bool(site.dask.dashboard), "dashboard_address": site.dask.dashboard or NO_DASHBOARD}


async def own_client(site: Site, cluster: Any, security: Security) -> Client:
    if not site.dask.dashboard:
        cluster.scheduler.http_server.stop()
    client: Client = await Client(cluster, security=security, asynchronous=True)  # type: ignore[no-untyped-call]
    return client


async def connect(site: Site) -> Client:
    address, tls = site.dask.address, site.dask.tls
    for path in (tls.ca_file, tls.cert, tls.key, address if address.endswith(".json") else ""):
        if path and not os.access(path, os.R_OK):
            raise InputError(
                Problem(f"cannot read {path}.", "Check the path, under `dask` in the site file.")
            )
    files = {"tls_ca_file": tls.ca_file, "tls_client_cert": tls.cert, "tls_client_key": tls.key}
    stated = {key: path for key, path in files.items() if path}
    try:
        client: Client = await Client(  # type: ignore[no-untyped-call]
            **{"scheduler_file" if address.endswith(".json") else "address": address},
            # With keys given, a plain connection is a mistake. Without, Dask's own configuration holds.
            security=Security(require_encryption=True, **stated) if stated else None,  # type: ignore[no-untyped-call]
            timeout=min(CONNECT, site.timing.command),
            asynchronous=True,
        )
    except Exception as error:  # of many types, by protocol
        fix = "Check dask.address and that the scheduler runs. A tls:// address needs dask.tls."
        raise InputError(Problem(f"cannot reach the Dask scheduler at {address}: {error}", fix)) from None
    return client
