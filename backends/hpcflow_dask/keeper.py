"""`python -m hpcflow_dask.keeper NAME`: the process that holds a head's Dask cluster and client.

It outlives that head for as long as it has jobs, so that a later head can adopt or cancel them.
If it dies, Dask drops its tasks, and their runners are told to stop.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import sys
import time
from functools import partial
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import dask.config
from distributed import Client
from msgspec.structs import replace

from hpcflow.backend import JOB_END, JOB_ID, JOB_INDEX, NODE
from hpcflow.instance.files import DISK_FULL
from hpcflow.util.processes import is_alive
from hpcflow_dask import task
from hpcflow_dask.clusters import Cluster, Existing, Local
from hpcflow_dask.job import Job
from hpcflow_dask.mailbox import BEAT, Cancel, Finish, Mailbox, Report, Start, job_ids, key_of

TURN = 0.5  # the most seconds between looks at the orders and the workers
IN_FLIGHT = 2  # how long word of a cancelled task's start may still come
_CONFIG = {
    "distributed.worker.use-file-locking": False,  # some shared filesystems have no locks
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.idle-timeout": None,
    "distributed.admin.tick.limit": "1h",  # a busy login node is no news
}


class Keeper:
    def __init__(self, box: Mailbox) -> None:
        charter = box.charter()
        self.box, self.site, self.head = box, charter.site, charter.head
        self.jobs: dict[str, Job] = {}
        self.cluster = self._choose_cluster()
        self.client: Client | None = None
        self._fault = ""  # why there is no client
        self._finishing = False
        self._offset = 0
        self._report, self._reported_at = Report(), time.monotonic()
        self._news = asyncio.Event()

    def _choose_cluster(self) -> Cluster:
        if self.site.dask.cluster:
            from hpcflow_dask.jobqueue import JobQueue

            return JobQueue(self.site, self.box)
        return (Existing if self.site.dask.address else Local)(self.site, self.box)

    async def run(self) -> None:
        loop, work = asyncio.get_running_loop(), asyncio.create_task(self._work())
        loop.add_signal_handler(signal.SIGURG, self._news.set)
        loop.add_signal_handler(signal.SIGTERM, work.cancel)
        # A slow batch system must not make this keeper look dead.
        while not (await asyncio.wait([work], timeout=1))[0]:
            self._post()
        if not work.cancelled():
            work.result()

    async def _work(self) -> None:
        # Without its folder, it has been given up for dead, or the instance has been deleted.
        while os.path.isdir(self.box.folder):
            self._news.clear()
            # Asked first, so that the head's last orders are read below.
            self._finishing |= not is_alive(self.head)
            self._heed_orders()
            if self.jobs:
                await self._tend_jobs()
            if self._finishing and not self.jobs:
                return
            self._post()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), TURN)

    def _heed_orders(self) -> None:
        orders, self._offset = self.box.orders(self._offset)
        for order in orders:
            match order:
                case Start(token, count):
                    self.jobs.update((job_id, Job(job_id, order)) for job_id in job_ids(token, count))
                case Cancel(ids, pending_only):
                    for job in filter(None, map(self.jobs.get, ids)):
                        if not job.worker:
                            job.end()
                        elif not pending_only and job.future and job.cancelled_at is None:
                            job.cancelled_at = time.monotonic()
                            job.future.release()  # type: ignore[no-untyped-call]
                case Finish():
                    self._finishing = True

    async def _tend_jobs(self) -> None:
        jobs, workers = list(self.jobs.values()), await self._workers()
        for job in jobs:
            if job.worker and not job.over:
                self._watch(job, workers)
            elif job.hopeless and self._finishing:
                job.end()
            elif job.is_waiting and self._fault:
                job.give_up(self._fault)
        await self.cluster.provide(jobs, workers)
        for job in jobs:
            if job.over and not self.cluster.holds(job):
                del self.jobs[job.id]
            elif job.worker and not job.future:
                self._start(job)

    async def _workers(self) -> dict[str, int]:
        """The threads of each worker. The cluster is opened for the first job."""
        if self._fault:
            return {}
        try:
            if self.client is None:
                self.client = await self.cluster.open()
                self.client.subscribe_topic(self.box.name, self._hear)  # type: ignore[no-untyped-call]
            workers: dict[str, int] = await asyncio.wait_for(self.client.nthreads(), self.site.timing.command)  # type: ignore[no-untyped-call]
        except Exception as error:  # of many types, by protocol
            self._fault = "the Dask scheduler has gone, or gives no answer." if self.client else str(error)
            logging.exception("no Dask scheduler")
            return {}
        return workers

    def _start(self, job: Job) -> None:
        assert self.client
        errand = task.Errand(
            key=job.id,
            topic=self.box.name,
            description=f"{self.box.folder}/{job.token}",
            patience=self.site.timing.grace,
            folder=self.box.jobs,
            log=f"{self.box.jobs}/{job.log}",
            wrapper=self.cluster.wrapper(),
            variables={JOB_ID: job.id, JOB_INDEX: str(key_of(job.id)[1])},
            of_worker=self.cluster.of_worker,
            names=(JOB_END, NODE),
        )
        # Dask would send our function by name, which a worker without hpcflow cannot import.
        call = cloudpickle.dumps(partial(task.run_job, errand))
        # Tied to one worker, Dask cannot run it again elsewhere: retries are the head's.
        job.future = self.client.submit(lambda: pickle.loads(call)(), key=job.id, workers=[job.worker])

    def _hear(self, event: tuple[float, Any]) -> None:
        job_id, ended, fault = event[1]
        if job := self.jobs.get(job_id):
            job.started = True
            if ended:
                job.end(fault)
                self._news.set()

    def _watch(self, job: Job, workers: dict[str, int]) -> None:
        assert job.future
        if job.worker not in workers:
            job.end(f"the Dask worker at {job.worker} has gone.")
        elif job.cancelled_at is not None:
            if not job.started and time.monotonic() - job.cancelled_at > IN_FLIGHT:
                job.end()
        elif job.future.status in ("error", "cancelled") and not job.started:
            job.end("Dask could not run the task. Do its workers have this Python's version, and Dask's?")

    def _post(self) -> None:
        jobs = [job.listed() for job in self.jobs.values()]
        report = Report(
            beat=self._report.beat, offset=self._offset, jobs=jobs, cleanup=self.cluster.cleanup()
        )
        if report != self._report or time.monotonic() - self._reported_at > BEAT:
            try:
                self.box.post(report := replace(report, beat=report.beat + 1))
                self._report, self._reported_at = report, time.monotonic()
            except OSError as error:
                if error.errno not in DISK_FULL:  # which must not end the running tasks
                    raise


async def keep(box: Mailbox) -> None:
    dask.config.set({**_CONFIG, "temporary-directory": box.folder})
    keeper = Keeper(box)
    status = 0
    try:
        await keeper.run()
    except Exception:
        logging.exception("the keeper of the Dask cluster has failed")
        status = 1
    if cleanup := keeper.cluster.cleanup():
        from hpcflow.util.commands import run_command

        run_command(cleanup, os.environ, keeper.site.timing.command)
    box.remove()
    os._exit(status)  # closing Dask takes seconds, and nothing of it is worth saving


if __name__ == "__main__":
    cloudpickle.register_pickle_by_value(task)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(keep(Mailbox(os.getcwd(), sys.argv[1])))
