"""One process's time as the head of a run."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Iterator, Sequence

from hpcflow.backend import open_backend
from hpcflow.errors import HpcflowError, InputError, Problem
from hpcflow.graph.front_end import Conclusion, open_front_end
from hpcflow.head.journal import Journal
from hpcflow.head.loop import Head, Interrupted
from hpcflow.instance.epochs import list_heads, live_head
from hpcflow.instance.files import DISK_FULL
from hpcflow.instance.journal import Ended, Record, Settings
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import RUN_VARIABLE, Manifest, read_environment, require_own
from hpcflow.processes import host_of, pid_of
from hpcflow.state.loading import load_state
from hpcflow.views.console import say, shown_path
from hpcflow.views.ending import show_ending
from hpcflow.views.progress import ProgressDisplay


class HeadAlive(InputError):
    def __init__(self, layout: Layout, process: str) -> None:
        who = f" (process {pid_of(process)} on {host_of(process)})" if process else ""
        where = shown_path(layout.root)
        fix = f"Follow it with `hpcflow wait {where}`, or end the run with `hpcflow cancel {where}`."
        super().__init__(Problem(f"this run already has a head{who}.", fix))


@contextlib.contextmanager
def explaining_a_full_disk(remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise HpcflowError(
            f"the disk or the quota is full ({error.strerror}). Free some space, then {remedy}"
        ) from None


class Session:
    def __init__(self, layout: Layout, manifest: Manifest) -> None:
        require_own(layout)
        self.layout, self.manifest = layout, manifest
        # Chosen before the check, so that a head which starts after it collides with this one.
        self.epoch = max(list_heads(layout)[0], default=0) + 1
        if head := live_head(layout):
            raise HeadAlive(layout, head[1])
        self.state, self._position = load_state(layout)
        self._environment = {**read_environment(layout), RUN_VARIABLE: manifest.id}

    def lead(
        self, records: Sequence[Record], settings: Settings, detach: bool = False, once: bool = False
    ) -> int:
        """Record `records`, run the head, and return the exit code."""
        where = shown_path(self.layout.root)
        with (
            explaining_a_full_disk(f"continue with: hpcflow resume {where}"),
            contextlib.ExitStack() as stack,
        ):
            started = None
            if detach:
                from hpcflow.run.detaching import detach_from_terminal

                started = detach_from_terminal(self.layout)
                if started is None:
                    return 0
            journal = Journal(self.layout, self.state, self.epoch, self._position, settings)
            stack.callback(journal.close)
            for record in records:
                journal.record(record)
            if started:
                started()
            try:
                if not self._run_head(journal, once):
                    say(f"The run goes on. Continue it with: hpcflow resume {where}")
                    return 0
            except Interrupted as error:
                raise HpcflowError(f"{error} Continue with: hpcflow resume {where}") from None
            self._conclude(journal)
        return show_ending(self.layout, self.state)

    def _run_head(self, journal: Journal, once: bool) -> bool:
        state, site = self.state, self.state.settings.site
        os.environ[RUN_VARIABLE] = self.manifest.id
        # The graph only grows, so looking through it for garbage is wasted work.
        gc.freeze()
        gc.set_threshold(50_000)
        front_end = open_front_end(self.manifest.front_end)
        display = ProgressDisplay(
            self.layout, self.manifest, state, lambda: front_end.observe(self.layout.root, state.graph)
        )
        with contextlib.closing(open_backend(site)) as backend, contextlib.closing(display):
            head = Head(journal, self.manifest.job_prefix, backend, self._environment, display)
            with contextlib.closing(head.courier.local):
                over = head.run(once)
        if not over:
            journal.snapshot(final=True)
        elif state.jobs:
            ids = " ".join(job.id for job in state.jobs.values())
            say(f"warning: these jobs may still be in the queue: {ids}\n{head.courier.complaint}".rstrip())
        return over

    def _conclude(self, journal: Journal) -> None:
        state = self.state
        ending = state.verdict()
        try:
            conclusion = open_front_end(self.manifest.front_end).conclude(
                self.layout.root, state.graph, ending == "done"
            )
        except HpcflowError as error:
            conclusion = Conclusion(error=str(error))
        if conclusion.error and ending == "done":
            ending = "failed"
        journal.record(Ended(ending, time.time(), conclusion.error, conclusion.text))
        journal.snapshot(final=True)
