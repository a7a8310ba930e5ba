"""`hpcflow doctor`: testing a site with one real job."""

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
from hpcflow.launch import probe as mpi_probe
from hpcflow.site.backend_keys import declared_keys
from hpcflow.site.model import Shape, Site
from hpcflow.site.placement import place
from hpcflow.util.errors import InputError, Problem
from hpcflow.util.units import format_time
from hpcflow.views.console import as_text, indented, say, show, warn

JOB_TIME = 300
SLOW_ROUND_TRIP = 10  # seconds for a parcel and its marker
_STARTED = "hpcflow: the job has started"  # separates the output of the set-up lines from Python's
# Patterns in the scheduler's message, and the key of the site file that each points to.
_KEYS_TO_CHECK = {
    "TimeLimit|MaxWall|time limit is": "the partition's `min_time` and `max_time`",
    "PartitionConfig|NodeLimit": "the partition's `nodes`, `min_time` and `max_time`",
    "account|Assoc": "`account`",
    "qos": "`qos`",
    "partition": "`partitions`",
    "node config|feature|constraint": "the partition's `nodes` and `constraint`",
}


class CheckFailed(Exception):
    """A failed check: its cause, the fix, and the output that shows it."""

    def __init__(self, cause: str, fix: str, evidence: str = "") -> None:
        super().__init__("\n".join(filter(None, (cause, indented(as_text(evidence), "  | "), fix))))


def check_site(site: Site, profile: str, wait: float, mpi: bool) -> int:
    """Print each check as it passes, and return the exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave no job behind
    with contextlib.closing(open_backend(site)) as backend:
        site = backend.survey()
        if (cluster := backend.cluster_info()).scheduler:
            _passed(f"{cluster.scheduler} answers, as cluster {cluster.name}")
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
            write_whole(f"{path}/{probe.FOLDER_MARK}", [])
            backend.attach(path, os.environ)
            try:
                with contextlib.closing(_TestJob(site, backend, path)) as job:
                    job.submit(shape, probe.__name__, path, str(site.timing.grace))
                    job.await_start(wait)
                    job.check_python()
                    job.time_markers()
                if mpi:
                    with contextlib.closing(_TestJob(site, backend, path)) as job:
                        job.submit(_two_ranks(site, profile), mpi_probe.__name__, path, site.launch.mpi)
                        job.await_start(wait)
                        job.check_launchers()
            except CheckFailed as failure:
                show(f"FAILED  {indented(str(failure), ' ' * 8).lstrip()}")
                return 1
    show("The site works from this folder.")
    return 0


def _two_ranks(site: Site, profile: str) -> Shape:
    """The job for two ranks: on two nodes, if the site has them."""
    if site.capabilities.one_host:
        return Shape()
    try:
        return place(site, Resources(ranks=2, nodes=2, profile=profile))
    except InputError:
        return place(site, Resources(ranks=2, profile=profile))


def _passed(text: str) -> None:
    show(f"ok      {text}")


def _fix_for(site: Site, words: str) -> str:
    """Which key to check, given the scheduler's message. If no pattern fits, the backend's own first key."""
    keys = [key for pattern, key in _KEYS_TO_CHECK.items() if re.search(pattern, words, re.IGNORECASE)]
    if own := declared_keys(site.backend).get(site.backend):
        keys += (f"the options under `{key}`" for key in own.site.__struct_encode_fields__)
    return f"In the site file, check {keys[0] if keys else 'what it asks of the scheduler'}."


def _is_write_failure(line: str) -> bool:
    try:
        return bool(msgspec.json.decode(line, type=probe.WriteFailed))
    except msgspec.DecodeError:
        return False


class _TestJob:
    """One job, from its submission to its end. Each check prints a line, or raises CheckFailed."""

    def __init__(self, site: Site, backend: Backend, folder: str) -> None:
        self.site, self.backend, self.folder = site, backend, folder
        self.python = site.python or sys.executable
        self.key = (f"hf{os.urandom(5).hex()}-doctor", 0)
        self.job = ""
        self.listed: Listed | None = None
        self._poll_at, self._pause = math.inf, site.timing.soonest_poll
        self._give_up_at = math.inf  # once the job has ended, and its files have had time to appear

    def submit(self, shape: Shape, module: str, *arguments: str) -> None:
        # A shell prints a line first, so that a missing folder and a missing Python look different.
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
                "never": _fix_for(self.site, answer.message),
                "limit": "If you have few jobs queued, check `account`: it may be missing or spent.",
            }.get(answer.kind, "Try again when the scheduler answers.")
            if answer.no_scheduler:
                fix = "To try this machine instead, give --backend fork."
            raise CheckFailed("the scheduler did not accept the job.", fix, answer.message)
        self.job, self._poll_at = answer[0], time.monotonic() + self._pause
        _passed(
            f"job {self.job} was accepted" + (f" in partition {shape.partition}" if shape.partition else "")
        )

    def await_start(self, wait: float) -> None:
        began = time.monotonic()

        def waited_enough() -> bool:
            return (
                time.monotonic() > began + wait and self.listed is not None and self.listed.state == "pending"
            )

        self._until(lambda: self._log_files() or waited_enough(), wait + JOB_TIME)
        if self._log_files():
            _passed(f"it started after {format_time(time.monotonic() - began)}, and sees {os.getcwd()}")
        elif waited_enough() and self.listed:
            fix = "Try a quicker partition with --profile, or a longer --wait."
            raise CheckFailed(
                f"the job is still in the queue ({self.listed.reason or 'no reason given'}).", fix
            )
        else:
            fix = "Run from a filesystem that the nodes mount and can write to, such as your scratch folder."
            raise CheckFailed(f"the job wrote nothing here, so its node does not share {os.getcwd()}.", fix)

    def check_python(self) -> None:
        self._until(self._markers, JOB_TIME)
        if not (markers := self._markers()):
            raise self._why_no_marker()
        there, here = markers[0], probe.node_versions()
        if (there.python, there.hpcflow) != (here.python, here.hpcflow):
            raise CheckFailed(
                f"the node has Python {there.python} and hpcflow {there.hpcflow}, "
                f"but this host has {here.python} and {here.hpcflow}.",
                "Set `python` in the site file to one with the same versions.",
            )
        _passed(f"Python {there.python} with hpcflow {there.hpcflow} starts on {there.node}")

    def time_markers(self) -> None:
        """Measure how long the job takes to see a new file and answer it."""
        trips = []
        for number in range(probe.ROUNDS):
            began = time.monotonic()
            write_whole(f"{self.folder}/{probe.PARCEL}{number}", [])
            if not self._until(partial(self._has_markers, number + 2), probe.PARCEL_WAIT):
                fix = "Run from another filesystem: this one must show new files and renames to both hosts."
                raise CheckFailed("the job did not answer a new file.", fix, self._log())
            trips.append(time.monotonic() - began)
        if max(trips) > self.site.timing.grace:
            fix = f"Set `timing: {{grace: {math.ceil(2 * max(trips))}s}}` in the site file."
            raise CheckFailed(
                f"a file took {format_time(max(trips))} to arrive, which is past the grace period.", fix
            )
        typical = statistics.median(trips)
        _passed(f"markers arrive: {format_time(typical)} there and back, {format_time(max(trips))} at worst")
        if typical > SLOW_ROUND_TRIP:
            warn("each dependent task may wait that long. A parallel filesystem would be quicker.")

    def check_launchers(self) -> None:
        # By listing the folder, since NFS would remember "not found".
        if not self._until(lambda: mpi_probe.RESULT_FILE in os.listdir(self.folder), JOB_TIME):
            fix = "Check `launch` in the site file."
            raise CheckFailed("the trial of MPI did not finish.", fix, self._log())
        with open(f"{self.folder}/{mpi_probe.RESULT_FILE}", "rb") as file:
            result = msgspec.json.decode(file.read(), type=mpi_probe.MpiResult)
        if not result.works:
            raise CheckFailed(result.text, "")
        _passed(result.text)

    def close(self) -> None:
        if self.job:
            try:
                self.backend.cancel([self.job])
            except SchedulerError as error:
                warn(f"job {self.job} may still be in the queue: {error}")

    def _why_no_marker(self) -> CheckFailed:
        before, started, after = self._log().partition(_STARTED)
        if not started:
            return CheckFailed(
                "the job ended during its set-up.", "Correct `setup` in the site file.", before
            )
        if failures := list(filter(_is_write_failure, after.splitlines())):
            fix = "Run from a filesystem that the nodes can write to, and check your quota."
            return CheckFailed(
                "the job cannot write its markers.", fix, after.replace(failures[0], "").strip()
            )
        if re.search("No module named|ImportError", after):
            fix = "Install hpcflow there, or set `python` in the site file to a Python that has it."
            return CheckFailed(f"on the node, {self.python} cannot import hpcflow.", fix, after.strip())
        fix = "In the site file, set `python` to one that nodes can reach, and load its modules in `setup`."
        return CheckFailed(f"{self.python} does not start on the node.", fix, after.strip())

    def _until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait for a condition, and watch the queue meanwhile. False if the time or the job ends first."""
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
            raise CheckFailed(
                "the queue cannot be read.", "Try again when the scheduler answers.", str(error)
            ) from None
        if listed is None:
            wait = min(timing.grace, 2) if self._log() else timing.grace
            self._poll_at, self._give_up_at = math.inf, time.monotonic() + wait
        else:
            self.job = listed.id
            if listed.hopeless:
                raise CheckFailed(
                    f"the job can never start: {listed.reason}.", _fix_for(self.site, listed.reason)
                )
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

    def _markers(self) -> list[probe.NodeVersions]:
        if probe.MARKERS not in os.listdir(self.folder):  # NFS would remember "not found"
            return []
        return read_lines(f"{self.folder}/{probe.MARKERS}", 0, msgspec.json.Decoder(probe.NodeVersions))[0]
