"""`hpcflow doctor`: proving a site with one real job."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import msgspec

from hpcflow.backend import Backend, JobArray, Listed, Refused, SchedulerError, open_backend
from hpcflow.cli import doctor_probe as probe
from hpcflow.graph.resources import Resources
from hpcflow.instance.files import write_whole
from hpcflow.instance.logs import read_lines
from hpcflow.site.model import Shape, Site
from hpcflow.site.placement import place
from hpcflow.util.errors import InputError, Problem
from hpcflow.util.units import format_time
from hpcflow.views.console import as_text, indented, say, show

JOB_TIME = 300
SLOW = 10  # seconds for a parcel and its marker
MPI_PROBE = "hpcflow.launch.probe"
_STARTED = "hpcflow: the job has started"
# What the scheduler's words are about, and the key that sets it.
_KEYS = {
    "TimeLimit|MaxWall|time limit is": "the partition's `min_time` and `max_time`",
    "PartitionConfig|NodeLimit": "the partition's `nodes`, `min_time` and `max_time`",
    "account|Assoc": "`account`",
    "qos": "`qos`",
    "partition": "`partitions`",
    "node config|feature|constraint": "the partition's `nodes` and `constraint`",
}


class Finding(Exception):
    """What is wrong, what to change, and the words that show it."""

    def __init__(self, cause: str, fix: str, evidence: str = "") -> None:
        super().__init__("\n".join(filter(None, (cause, indented(as_text(evidence), "  | "), fix))))


def examine(site: Site, profile: str, wait: float, mpi: bool) -> int:
    """Print each check as it passes, and return the exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave no job behind
    with contextlib.closing(open_backend(site)) as backend:
        site = backend.survey()
        if site.contact.version:
            _passed(f"Slurm {site.contact.version} answers, as cluster {site.contact.cluster}")
        shape = Shape() if site.capabilities.one_host else place(site, Resources(profile=profile))
        try:
            folder = tempfile.TemporaryDirectory(
                prefix="hpcflow-doctor-", dir=".", ignore_cleanup_errors=True
            )
        except OSError as error:
            fix = "Run this from the folder where your runs will be."
            raise InputError(Problem(f"cannot write in the current folder: {error.strerror}.", fix)) from None
        with folder:
            path = os.path.abspath(folder.name)
            write_whole(f"{path}/{probe.INVITATION}", [])
            backend.attach(path, os.environ)
            try:
                with contextlib.closing(_Visit(site, backend, path)) as visit:
                    visit.submit(shape, probe.__name__, path, str(site.timing.grace))
                    visit.await_start(wait)
                    visit.check_python()
                    visit.time_markers()
                if mpi:
                    with contextlib.closing(_Visit(site, backend, path)) as visit:
                        visit.submit(_two_ranks(site, profile), MPI_PROBE, path, site.launch.mpi)
                        visit.await_start(wait)
                        visit.check_launchers()
            except Finding as finding:
                show(f"FAILED  {indented(str(finding), ' ' * 8).lstrip()}")
                return 1
    show("The site works from this folder.")
    return 0


def _two_ranks(site: Site, profile: str) -> Shape:
    """On two nodes, if the site has them."""
    if site.capabilities.one_host:
        return Shape()
    try:
        return place(site, Resources(ranks=2, nodes=2, profile=profile))
    except InputError:
        return place(site, Resources(ranks=2, profile=profile))


def _passed(text: str) -> None:
    show(f"ok      {text}")


def _fix_for(words: str) -> str:
    keys = [key for pattern, key in _KEYS.items() if re.search(pattern, words, re.IGNORECASE)]
    return f"In the site file, check {keys[0] if keys else 'the options under `sbatch`'}."


class _Visit:
    """One job, from its submission to its end."""

    def __init__(self, site: Site, backend: Backend, folder: str) -> None:
        self.site, self.backend, self.folder = site, backend, folder
        self.python = site.python or sys.executable
        self.key = (f"hf{os.urandom(5).hex()}-doctor", 0)
        self.job = ""
        self.listed: Listed | None = None
        self._poll_at, self._pause = math.inf, site.timing.soonest_poll
        self._give_up_at = math.inf  # once the job has ended, and its files have had time to appear

    def submit(self, shape: Shape, module: str, *arguments: str) -> None:
        # A shell speaks first, so that a missing folder and a missing Python look different.
        shell = ("/bin/sh", "-c", f'echo {_STARTED}; exec "$@"', "sh")
        array = JobArray(
            token=self.key[0],
            count=1,
            shape=shape,
            time=max(JOB_TIME, shape.min_time),
            command=(*shell, self.python, "-m", module, *arguments),
            env=os.environ,
            folder=self.folder,
        )
        answer = self.backend.submit(array)
        if isinstance(answer, Refused):
            if answer.kind == "unclear":
                self._poll()  # so that a job which exists is cancelled
            fix = {
                "never": _fix_for(answer.message),
                "limit": "If you have few jobs queued, check `account`: it may be missing or spent.",
            }.get(answer.kind, "Try again when the scheduler answers.")
            if answer.message.startswith("cannot run"):
                fix = "To try this machine instead, give --backend fork."
            raise Finding("the scheduler did not accept the job.", fix, answer.message)
        self.job, self._poll_at = answer[0], time.monotonic() + self._pause
        _passed(
            f"job {self.job} was accepted" + (f" in partition {shape.partition}" if shape.partition else "")
        )

    def await_start(self, wait: float) -> None:
        began = time.monotonic()

        def over() -> bool:
            return (
                time.monotonic() > began + wait and self.listed is not None and self.listed.state == "pending"
            )

        self._until(lambda: self._log_files() or over(), wait + JOB_TIME)
        if self._log_files():
            _passed(f"it started after {format_time(time.monotonic() - began)}, and sees {os.getcwd()}")
        elif over() and self.listed:
            fix = "Try a quicker partition with --profile, or a longer --wait."
            raise Finding(f"the job is still in the queue ({self.listed.reason or 'no reason given'}).", fix)
        else:
            fix = "Run from a filesystem that the nodes mount and can write to, such as your scratch folder."
            raise Finding(f"the job wrote nothing here, so its node does not share {os.getcwd()}.", fix)

    def check_python(self) -> None:
        self._until(self._markers, JOB_TIME)
        if not (markers := self._markers()):
            raise self._why_no_marker()
        there, here = markers[0], probe.greeting()
        if (there.python, there.hpcflow) != (here.python, here.hpcflow):
            raise Finding(
                f"the node has Python {there.python} and hpcflow {there.hpcflow}, "
                f"but this host has {here.python} and {here.hpcflow}.",
                "Set `python` in the site file to one with the same versions.",
            )
        _passed(f"Python {there.python} with hpcflow {there.hpcflow} starts on {there.node}")

    def time_markers(self) -> None:
        trips = []
        for number in range(probe.ROUNDS):
            began = time.monotonic()
            write_whole(f"{self.folder}/{probe.PARCEL}{number}", [])
            if not self._until(partial(self._has_markers, number + 2), probe.PATIENCE):
                fix = "Run from another filesystem: this one must show new files and renames to both hosts."
                raise Finding("the job did not answer a new file.", fix, self._log())
            trips.append(time.monotonic() - began)
        if max(trips) > self.site.timing.grace:
            fix = f"Set `timing: {{grace: {math.ceil(2 * max(trips))}s}}` in the site file."
            raise Finding(
                f"a file took {format_time(max(trips))} to arrive, which is past the grace period.", fix
            )
        typical = statistics.median(trips)
        _passed(f"markers arrive: {format_time(typical)} there and back, {format_time(max(trips))} at worst")
        if typical > SLOW:
            say("warning: each dependent task may wait that long. A parallel filesystem would be quicker.")

    def check_launchers(self) -> None:
        def verdict() -> re.Match[str] | None:
            return re.search(r"^(ok|failed): (.*)$", self._log(), re.MULTILINE)

        self._until(verdict, JOB_TIME)
        if not (found := verdict()):
            raise Finding("the trial of MPI did not finish.", "Check `launch` in the site file.", self._log())
        if found[1] != "ok":
            raise Finding(found[2], "")
        _passed(found[2])

    def close(self) -> None:
        if self.job:
            try:
                self.backend.cancel([self.job])
            except SchedulerError as error:
                say(f"warning: job {self.job} may still be in the queue: {error}")

    def _why_no_marker(self) -> Finding:
        before, started, after = self._log().partition(_STARTED)
        if not started:
            return Finding("the job ended during its set-up.", "Correct `setup` in the site file.", before)
        if "[Errno " in after:
            fix = "Run from a filesystem that the nodes can write to, and check your quota."
            return Finding("the job cannot write its markers.", fix, after.strip())
        if re.search("No module named|ImportError", after):
            fix = "Install hpcflow there, or set `python` in the site file to a Python that has it."
            return Finding(f"on the node, {self.python} cannot import hpcflow.", fix, after.strip())
        fix = "In the site file, set `python` to one that nodes can reach, and load its modules in `setup`."
        return Finding(f"{self.python} does not start on the node.", fix, after.strip())

    def _until(self, condition: Callable[[], object], seconds: float) -> bool:
        began = time.monotonic()
        while not condition():
            if (now := time.monotonic()) > min(began + seconds, self._give_up_at):
                return False
            if now >= self._poll_at:
                self._poll()
            time.sleep(min(max(0.005, (now - began) / 20), 1))
        return True

    def _poll(self) -> None:
        timing = self.site.timing
        self._pause = min(2 * self._pause, timing.poll)
        self._poll_at = time.monotonic() + self._pause
        try:
            listed = self.backend.poll(self.key[0], {self.key: self.job} if self.job else {}).jobs.get(
                self.key
            )
        except SchedulerError as error:
            raise Finding(
                "the queue cannot be read.", "Try again when the scheduler answers.", str(error)
            ) from None
        if listed is None:
            patience = min(timing.grace, 2) if self._log() else timing.grace
            self._poll_at, self._give_up_at = math.inf, time.monotonic() + patience
        else:
            self.job = listed.id
            if listed.hopeless:
                raise Finding(f"the job can never start: {listed.reason}.", _fix_for(listed.reason))
            if listed.state == "pending" and self.listed is None:
                say(f"The job waits in the queue ({listed.reason or 'no reason given'}).")
        self.listed = listed

    def _log_files(self) -> list[str]:
        return glob.glob(f"{glob.escape(self.folder)}/{self.key[0]}*.out")

    def _log(self) -> str:
        text = ""
        for path in self._log_files():
            with open(path, errors="replace") as file:
                text += file.read()
        return text.strip()

    def _has_markers(self, count: int) -> bool:
        return len(self._markers()) >= count

    def _markers(self) -> list[probe.Greeting]:
        if probe.MARKERS not in os.listdir(self.folder):  # NFS would remember "not found"
            return []
        return read_lines(f"{self.folder}/{probe.MARKERS}", 0, msgspec.json.Decoder(probe.Greeting))[0]
