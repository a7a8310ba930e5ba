"""Carrying out the core's instructions, and reporting back what came of them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping

import msgspec

from hpcflow.backend import Backend, JobArray, SchedulerError, local_backend
from hpcflow.head import desk as told
from hpcflow.head.core import Core
from hpcflow.head.journal import Journal
from hpcflow.head.listener import Listener
from hpcflow.instance import timing as pacing
from hpcflow.instance.files import write_whole
from hpcflow.instance.journal import Submitting
from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import append_lines
from hpcflow.instance.messages import Message
from hpcflow.site.model import Site


def job_array(
    layout: Layout, site: Site, record: Submitting, env: Mapping[str, str], avoid: tuple[str, ...]
) -> JobArray:
    python = sys.executable if record.shape.local else site.python or sys.executable
    return JobArray(
        token=record.token,
        count=record.count,
        shape=record.shape,
        runners=record.runners,
        time=record.time,
        command=(python, "-m", "hpcflow.runner", layout.root, record.token),
        env=env,
        folder=layout.jobs,
        avoid=avoid,
    )


class Courier:
    def __init__(
        self, core: Core, journal: Journal, listener: Listener, backend: Backend, env: Mapping[str, str]
    ) -> None:
        self.core, self.journal, self.listener, self.env = core, journal, listener, env
        self.layout, self.desk, self.state = journal.layout, core.desk, core.state
        self.local = local_backend(backend)
        self.remote = backend
        self.complaint = ""  # the scheduler's last error, until it answers again

    def carry_out(self, instructions: list[told.Instruction]) -> None:
        mail: dict[str, list[Message]] = {}
        slow = []
        published = False
        for instruction in instructions:
            if type(instruction) is told.Publish:
                self.journal.keep_hold()
                write_whole(self._parcel(instruction.name), [msgspec.json.encode(instruction.parcel)], 0o600)
                self._spend(pacing.READ + 1)
                published = True
            elif type(instruction) is told.Tell:
                mail.setdefault(instruction.runner, []).append(instruction.message)
            else:
                slow.append(instruction)
        for runner, messages in mail.items():
            append_lines(f"{self.layout.inboxes}/{runner}", messages)
            self._spend(pacing.READ)
        if published or mail:
            self.local.notify()
            self.listener.expect_news()
        for instruction in slow:
            if isinstance(instruction, told.Discard | told.Withdraw):
                self._carry_out(instruction)
            else:
                self.journal.keep_hold()
                with self.journal.beating():
                    self._carry_out(instruction)

    def _carry_out(self, instruction: told.Instruction) -> None:
        match instruction:
            case told.Discard(name, runner):
                self._spend(1)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{self._parcel(name)}.{runner}")
            case told.Withdraw(name):
                self._withdraw(name)
            case told.Audit(runners, jobs):
                starved = self.remote.out_of_memory(jobs, self.layout.jobs) if jobs else ()
                self.listener.read_whole(runners)
                self.core.audited(
                    (name for name in os.listdir(self.layout.parcels) if name[0] != "."), starved
                )
            case told.Submit(token, brief, avoid):
                write_whole(f"{self.layout.jobs}/{token}.json", [msgspec.json.encode(brief)], 0o600)
                array = job_array(self.layout, brief.site, self.state.arrays[token], self.env, avoid)
                self.core.submitted(token, self._backend(array.shape.local).submit(array))
            case told.Poll(local):
                self._poll(local)
            case told.Cancel(local, ids, pending_only):
                try:
                    self._backend(local).cancel(ids, pending_only)
                except SchedulerError as error:
                    self.complaint = str(error)
                    self.core.cancel_failed()

    def _withdraw(self, name: str) -> None:
        taken = f"{self._parcel(name)}.head"
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._parcel(name), taken)
        # Whatever rename said: NFS can report failure for one that happened.
        with contextlib.suppress(FileNotFoundError):
            os.stat(taken)
            self.core.withdrawn(name)

    def _poll(self, local: bool) -> None:
        jobs = self.state.jobs.values()
        known = {
            (job.token, job.index): job.id for job in jobs if job.id and self.desk.is_local(job) == local
        }
        try:
            queue = self._backend(local).poll(self.desk.prefix, known)
            self.complaint = self.complaint if local else ""
        except SchedulerError as error:
            self.complaint, queue = str(error), None
        self.core.polled(local, queue)

    def _backend(self, local: bool) -> Backend:
        return self.local if local else self.remote

    def _parcel(self, name: str) -> str:
        return f"{self.layout.parcels}/{name}"

    def _spend(self, operations: int) -> None:
        if self.remote is not self.local:
            self.listener.allowance.spend(operations, self.desk.now)
