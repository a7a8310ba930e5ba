"""A cluster of dask-jobqueue, with one batch job for each of our jobs.

So the cluster grows and shrinks as the head sizes the work, and every runner has its worker's whole walltime.
The cluster's own `scale` cannot say which worker to end, nor survive a refused submission.
"""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import time
from collections.abc import Collection, Sequence
from typing import Any

from distributed import Client

from hpcflow.site.model import Site
from hpcflow.util.commands import Reply, run_command
from hpcflow_dask.clusters import Cluster, dashboard_options, make_keys, own_client
from hpcflow_dask.environment import as_exports
from hpcflow_dask.job import Job
from hpcflow_dask.mailbox import Mailbox
from hpcflow_dask.survey import USUAL, kinds_of
from hpcflow_dask.worker_jobs import (
    EXITED,
    EXPORTS,
    PROLOGUE,
    cluster_class,
    job_options,
    prologue,
    scheduler_host,
)

BURST = 1.0  # seconds of submitting, after which the keeper sees to other things
FIRST_PAUSE = 2.0
# A refusal in such words may pass.
_PASSING = re.compile(
    r"submit|too many|per user|maximum number|threshold|temporar|try again|time[d ]*out|contact|connect", re.I
)
# dask-jobqueue never asks whether a job still waits. These list the user's jobs, by its name for the system.
_LISTINGS = {
    "slurm": 'squeue --all --noheader --format=%i --user="$(id -u)"',
    "sge": "qstat",
    "pbs": 'qselect -u "$(id -un)"',
    "lsf": "bjobs",
    "htcondor": "condor_q -nobatch",
}


class _Backoff:
    """When to repeat a command that fails."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self.succeeded()

    def succeeded(self) -> None:
        self._pause, self._next_at, self._since = min(FIRST_PAUSE, self._longest), 0.0, 0.0

    def failed(self) -> float:
        """Returns for how long it has been failing."""
        now = time.monotonic()
        self._since, self._next_at = self._since or now, now + self._pause
        self._pause = min(2 * self._pause, self._longest)
        return now - self._since

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_at


class JobQueue(Cluster):
    of_worker = ("*",)  # the batch job has had the user's environment, and then the set-up lines

    def __init__(self, site: Site, box: Mailbox) -> None:
        super().__init__(site, box)
        self._kinds = kinds_of(site.dask)
        self._cluster: Any = None
        self._batch_ids: dict[str, str] = {}  # by our job's id
        self._cancel_command: list[str] = []
        self._submissions, self._cancellations = (_Backoff(site.dask.queue_poll) for _ in range(2))
        self._list_at = 0.0
        self._listing_works = False  # it has shown a job of ours

    async def open(self) -> Client:
        site, security = self.site, make_keys(self.box)
        os.mkdir(f"{self.box.folder}/{EXITED}", 0o700)
        self.box.write(EXPORTS, os.fsencode(as_exports(os.environ)))
        self.box.write(PROLOGUE, os.fsencode(prologue(site, self.box)))
        scheduler = {"host": scheduler_host(site), "port": site.dask.port, **dashboard_options(site)}
        self._cluster = await cluster_class(site.dask.cluster)(
            **job_options(site, self._kinds[USUAL], self.box, "unused"),
            scheduler_options=scheduler,
            asynchronous=True,
        )
        return await own_client(site, self._cluster, security)

    def wrapper(self) -> tuple[str, ...]:
        return ()

    def holds(self, job: Job) -> bool:
        return job.id in self._batch_ids

    def cleanup(self) -> list[str]:
        return [*self._cancel_command, *self._batch_ids.values()] if self._batch_ids else []

    async def provide(self, jobs: list[Job], workers: dict[str, int]) -> None:
        if self._cluster is None:
            return
        scheduler = self._cluster.scheduler
        for job in jobs:
            if job.is_waiting and scheduler.aliases.get(job.id) in workers:
                job.worker = scheduler.aliases[job.id]
        await self._submit([job for job in jobs if job.is_waiting and not self.holds(job)])
        await self._look_for([job for job in jobs if job.is_waiting and self.holds(job)])
        wanted = {job.id for job in jobs if not job.over}
        for name, address in list(scheduler.aliases.items()):
            if name not in wanted:  # also one whose submission seemed to fail
                scheduler.close_worker(address)
        await self._cancel([job_id for job_id in self._batch_ids if job_id not in wanted])

    async def _submit(self, jobs: list[Job]) -> None:
        until = time.monotonic() + BURST
        for job in jobs:
            if not self._submissions.is_due or time.monotonic() > until:
                return
            options = job_options(self.site, self._kinds[job.kind], self.box, job.id)
            batch_job = self._cluster.job_cls(self._cluster.scheduler.address, name=job.id, **options)
            try:
                await asyncio.wait_for(batch_job.start(), self.site.timing.command)
            except asyncio.TimeoutError:
                self._refused(jobs, f"{batch_job.submit_command} timed out")
            except (RuntimeError, ValueError, OSError) as error:
                self._refused(jobs, _own_words(error))
            else:
                self._submissions.succeeded()
                self._cancel_command = shlex.split(batch_job.cancel_command)
                self._batch_ids[job.id] = batch_job.job_id
                job.reason = "in the batch queue"

    def _refused(self, jobs: list[Job], words: str) -> None:
        lasting = self._submissions.failed() >= self.site.timing.refusals
        # While jobs of ours are queued, their end may make room.
        hopeless = not self._batch_ids and (lasting or not _PASSING.search(words))
        for job in jobs:
            if not self.holds(job):
                job.reason, job.hopeless = words, hopeless

    async def _look_for(self, jobs: list[Job]) -> None:
        """End the jobs whose batch jobs have ended without bringing a worker."""
        if not jobs:
            return
        exited = set(os.listdir(f"{self.box.folder}/{EXITED}"))
        queued = None
        if time.monotonic() >= self._list_at:
            self._list_at = time.monotonic() + self.site.dask.queue_poll
            queued = await self._still_queued([job.id for job in jobs])
        for job in jobs:
            batch_job = f"batch job {self._batch_ids[job.id]}"
            if job.id in exited:
                job.end(
                    f"{batch_job} ended before its Dask worker reached {self._cluster.scheduler.address}.\n"
                    "If the nodes have no route to that address, set dask.interface or dask.host, and "
                    "dask.worker_interface. The Slurm backend needs no port."
                )
            elif queued is not None and job.id not in queued:
                job.end(f"{batch_job} left the queue without starting its Dask worker.")

    async def _cancel(self, job_ids: list[str]) -> None:
        if not (job_ids and self._cancellations.is_due):
            return
        reply = await self._run([*self._cancel_command, *(self._batch_ids[job_id] for job_id in job_ids)])
        left: Collection[str] = ()
        if reply.status and self._listing_works:  # some commands also fail for a job that has ended
            queued = await self._still_queued(job_ids)
            left = job_ids if queued is None else queued
        if not left or self._cancellations.failed() >= self.site.timing.refusals:
            self._cancellations.succeeded()
            left = ()
        for job_id in set(job_ids).difference(left):
            del self._batch_ids[job_id]

    async def _still_queued(self, job_ids: list[str]) -> set[str] | None:
        """None if the batch system does not say."""
        listing = _LISTINGS.get(self._cluster.job_cls.config_name)
        if not listing or (reply := await self._run(["sh", "-c", listing])).status:
            return None
        numbers = set(re.findall(r"\d+", reply.out))
        listed = {job_id for job_id, batch_id in self._batch_ids.items() if batch_id.split(".")[0] in numbers}
        self._listing_works |= bool(listed)
        return listed.intersection(job_ids) if self._listing_works else None

    async def _run(self, argv: Sequence[str]) -> Reply:
        return await asyncio.to_thread(run_command, argv, dict(os.environ), self.site.timing.command)


def _own_words(error: Exception) -> str:
    """What the batch system said, out of dask-jobqueue's account of the command."""
    _, found, output = str(error).partition("\nstdout:\n")
    return (output.replace("\nstderr:\n", "\n") if found else "").strip() or str(error)
