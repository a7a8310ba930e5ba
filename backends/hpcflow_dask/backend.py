"""The head's side of the Dask backend: it starts a keeper, and talks to it and to those of earlier heads."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping

from hpcflow.backend import Backend, JobArray, JobKey, Queue, Refused, SchedulerError
from hpcflow.site.model import Capabilities, Site
from hpcflow.util.processes import is_alive, name_process, pid_of
from hpcflow_dask import survey
from hpcflow_dask.mailbox import BEAT, Cancel, Charter, Finish, Mailbox, Order, Report, Start, job_ids, key_of

LEASE = 6 * BEAT  # a keeper on another host is dead once its report has stood still for so long
FAREWELL = 10  # seconds for a keeper without jobs to leave


class DaskBackend(Backend):
    capabilities = Capabilities(owns_cores=False, avoids_nodes=False)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._folder = ""
        self._env: Mapping[str, str] = {}
        self._keeper: tuple[Mailbox, subprocess.Popen[bytes]] | None = None
        self._beats: dict[str, tuple[int, float]] = {}  # each keeper's last, and when we first saw it

    def attach(self, folder: str, env: Mapping[str, str]) -> None:
        self._folder, self._env = folder, env

    def survey(self) -> Site:
        self.site = survey.survey(self.site)
        return self.site

    def preview(self, array: JobArray) -> str:
        task = f"A Dask task runs: {super().preview(array)}"
        if not self.site.dask.cluster:
            return task
        return f"{survey.probe(self.site).scripts[array.shape.partition].strip()}\n# {task}"

    def submit(self, array: JobArray) -> list[str] | Refused:
        if array.avoid:
            return Refused("never", "Dask cannot keep a job off a node.")
        if self._keeper is None or self._keeper[1].poll() is not None:
            self._keeper = self._start_keeper(array.token)
        box = self._keeper[0]
        try:
            box.describe(array)
            _send(box, Start(array.token, array.count, array.shape.partition, array.shape.cores))
        except FileNotFoundError:
            return Refused("busy", "the Dask cluster is being replaced.")
        return job_ids(array.token, array.count)

    def poll(self, prefix: str, known: Mapping[JobKey, str]) -> Queue:
        listed = (job for _, report in self._reports() for job in report.jobs)
        return Queue({key_of(job.id): job for job in listed if job.id.startswith(prefix)})

    def cancel(self, ids: Collection[str], pending_only: bool = False) -> None:
        for box, report in self._reports():
            if own := sorted({job.id for job in report.jobs}.intersection(ids)):
                try:
                    _send(box, Cancel(own, pending_only))
                except FileNotFoundError:
                    pass  # the keeper has just left, which it does only without jobs
                except OSError as error:
                    raise SchedulerError(f"cannot write to {box.folder}: {error.strerror}") from None

    def close(self) -> None:
        if self._keeper:
            (box, process), self._keeper = self._keeper, None
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                idle = not box.report().jobs
                _send(box, Finish())
                if idle:
                    process.wait(FAREWELL)

    def _start_keeper(self, token: str) -> tuple[Mailbox, subprocess.Popen[bytes]]:
        survey.require_dask(self.site)
        box = Mailbox.create(self._folder, Charter(self.site, name_process(os.getpid())))
        with open(f"{self._folder}/{token}_keeper.out", "ab") as log:
            process = subprocess.Popen(
                (sys.executable, "-m", "hpcflow_dask.keeper", box.name),
                cwd=self._folder,
                env=self._own_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # it outlives the head, and its terminal
            )
        box.write("process", name_process(process.pid).encode())
        return box, process

    def _own_environment(self) -> Mapping[str, str]:
        """For the batch system's commands, which pass it on to the workers' jobs."""
        if not self.site.dask.cluster:
            return self._env
        from hpcflow_slurm.environment import environment_for

        return environment_for(self.site, self._env)

    def _reports(self) -> Iterator[tuple[Mailbox, Report]]:
        """Those of the live keepers. A dead one's jobs have died with it."""
        try:
            for box in Mailbox.all_in(self._folder):
                with contextlib.suppress(FileNotFoundError):  # it has left, or was never started
                    alive = is_alive(box.read("process").decode())
                    report = box.report()
                    if alive or (alive is None and self._is_beating(box, report)):
                        yield box, report
                    else:
                        self._bury(box, report)
        except OSError as error:
            raise SchedulerError(f"cannot read {error.filename}: {error.strerror}") from None

    def _is_beating(self, box: Mailbox, report: Report) -> bool:
        now = time.monotonic()
        beat, since = self._beats.setdefault(box.name, (report.beat, now))
        if beat != report.beat:
            self._beats[box.name] = (report.beat, since := now)
        return now - since < LEASE

    def _bury(self, box: Mailbox, report: Report) -> None:
        if report.cleanup:
            from hpcflow.util.commands import run_command

            # A worker that this misses finds no keys, and ends as soon as it starts.
            run_command(report.cleanup, self._own_environment(), self.site.timing.command)
        box.remove()


def _send(box: Mailbox, order: Order) -> None:
    box.order(order)
    process = box.read("process").decode()
    if is_alive(process):
        with contextlib.suppress(ProcessLookupError):
            # Unlike SIGUSR1, this does no harm to a keeper that is still starting.
            os.kill(pid_of(process), signal.SIGURG)
