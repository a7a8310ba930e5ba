"""A worker's turn with one parcel: the environment of its slot, and starting programs in it."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hpcflow.graph.context import STDERR, STDOUT
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.resources import Resources
from hpcflow.instance.files import DISK_FULL
from hpcflow.runner.exits import disk_is_full, outcome_of
from hpcflow.runner.link import Link
from hpcflow.runner.sessions import signal_group
from hpcflow.runner.wire import Slot
from hpcflow.util.host import GPU_VARIABLES

if TYPE_CHECKING:
    from resource import struct_rusage

_JOB_PREFIXES = ("SLURM_", "SLURMD_", "HPCFLOW_", *GPU_VARIABLES)  # reach a program whatever its environment
_STREAMS = [
    (os.POSIX_SPAWN_OPEN, number, name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    for number, name in ((1, STDOUT), (2, STDERR))
]
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_LAUNCHER_GRACE = 5.0
Streams = Sequence[tuple[Any, ...]]  # file actions of posix_spawn


class Unjudged(BaseException):
    """An end that is not the task's doing, which no rule of the workflow may see."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Shift:
    def __init__(self, link: Link, resources: Resources, slot: Slot) -> None:
        self.link, self.resources, self.slot = link, resources, slot
        self.layout, self.brief = link.setting.layout, link.setting.brief
        self.patience = 0 if self.brief.site.capabilities.one_host else self.brief.site.timing.grace
        cpus = str(min(resources.cpus, len(slot.cores)) if self.brief.shape.packs else resources.cpus)
        os.environ["HPCFLOW_CPUS"] = cpus
        os.environ.setdefault("OMP_NUM_THREADS", cpus)
        # On a laptop, a task that does not mention GPUs keeps those that it would have had.
        if self.brief.shape.packs and self.brief.shape.gpus and (slot.gpus or not self.brief.shape.local):
            for name in [name for name in GPU_VARIABLES if name in os.environ] or GPU_VARIABLES[:1]:
                os.environ[name] = ",".join(slot.gpus)
        self.environ = dict(os.environ)
        self._defaults = {"OMP_NUM_THREADS": self.environ["OMP_NUM_THREADS"]}
        self._of_job = {name: value for name, value in self.environ.items() if name.startswith(_JOB_PREFIXES)}
        self._programs: dict[tuple[str, str], str] = {}
        self.seen: set[tuple[str, int]] = set()  # producers' files: replicas often share them
        self._catching = False
        self.is_plain = not resources.surroundings and resources.ranks == 1
        link.setting.oom.has_struck()

    def environment_for(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**self._defaults, **env, **self._of_job}

    def run(
        self, argv: Sequence[str], env: dict[str, str], streams: Streams = _STREAMS
    ) -> tuple[Outcome, struct_rusage | None]:
        """Run a program in the current folder, and end whatever it leaves behind."""
        began = time.monotonic()
        pid = self.start(argv, env, streams)
        if isinstance(pid, Outcome):
            return pid, None
        self.attend(pid)
        _, status, usage = os.wait4(pid, 0)
        if self.link.signalled or self.link.board.verdict != "ok" or self.link.board.warned:
            # A shell dies at once, while its program saves or its launcher ends the ranks.
            _await_group(pid, self.resources.signal_seconds if self.link.board.warned else _LAUNCHER_GRACE)
        signal_group(pid, signal.SIGKILL)
        self.attend(0)
        return self.judge(outcome_of(status), time.monotonic() - began), usage

    def start(self, argv: Sequence[str], env: dict[str, str], streams: Streams) -> int | Outcome:
        """The id of a new process that leads its own group, or why there is none."""
        if self.link.board.verdict != "ok":
            return Outcome(self.link.board.verdict)
        try:
            return self._spawn(argv, env, streams)
        except (OSError, ValueError) as error:
            return _cannot_start(argv[0], error)

    def attend(self, pid: int) -> None:
        """Make a process the one that the runner's signals are for. Zero for none."""
        link = self.link
        if not self._catching:
            # The worker outlives a signal to the job, so that the program can use its grace period.
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._catching = True
        link.board.command = pid
        try:  # noqa: SIM105
            link.tie_to_runner(pid or link.pid)
        except ProcessLookupError:
            pass

    def judge(self, outcome: Outcome, seconds: float) -> Outcome:
        link = self.link
        if link.signalled:
            link.signalled = False
            raise Unjudged(Outcome("lost", outcome.exit_code))
        if link.board.verdict == "time":
            return Outcome("time", outcome.exit_code)
        if link.board.verdict != "ok":
            raise Unjudged(Outcome(link.board.verdict, outcome.exit_code))
        if outcome.reason != "ok" and disk_is_full("."):
            raise Unjudged(Outcome("disk", outcome.exit_code))
        # A script may exit with 0 although the kernel killed its child. Where tasks share the
        # job, the count cannot say whose child that was.
        alone = not self.brief.shape.packs and (outcome.reason != "ok" or seconds > 0.05)
        if (alone or outcome.reason == "killed") and link.setting.oom.has_struck():
            return Outcome("memory", outcome.exit_code)
        return outcome

    def _on_sigterm(self, number: int, frame: object) -> None:
        self.link.signalled = True
        if not self.link.board.command:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _spawn(self, argv: Sequence[str], env: dict[str, str], streams: Streams) -> int:
        program = (
            argv[0]
            if "/" in argv[0]
            else self._find(argv[0], env.get("PATH", "/usr/local/bin:/usr/bin:/bin"))
        )
        try:
            return os.posix_spawn(
                program, list(argv), env, file_actions=streams, setpgroup=0, setsigdef=_IGNORED_BY_PYTHON
            )
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return self._spawn(["/bin/sh", program, *argv[1:]], env, streams)  # a script with no #! line

    def _find(self, name: str, path: str) -> str:
        if (name, path) not in self._programs:
            candidates = (os.path.join(folder or ".", name) for folder in path.split(":"))
            found = next(
                (file for file in candidates if os.access(file, os.X_OK) and os.path.isfile(file)), None
            )
            if found is None:
                raise FileNotFoundError(errno.ENOENT, "it is not on the task's PATH")
            self._programs[name, path] = found
        return self._programs[name, path]


def _await_group(pid: int, patience: float) -> None:
    """The runner ends the wait, with SIGKILL. The bound is for members that nobody reaps."""
    deadline = time.monotonic() + patience
    with contextlib.suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(pid, 0)
            time.sleep(0.02)


@contextlib.contextmanager
def outliving(number: int) -> Iterator[None]:
    """Let a signal pass. Unlike SIG_IGN, this is not inherited by programs."""
    before = signal.signal(number, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(number, before)


def _cannot_start(program: str, error: OSError | ValueError) -> Outcome:
    if isinstance(error, ValueError):
        return Outcome("setup", error=f"cannot start {program}: its arguments hold a NUL byte.")
    if error.errno in DISK_FULL:
        raise Unjudged(Outcome("disk"))
    text = f"cannot start {program}: {error.strerror}."
    if error.errno == errno.E2BIG:
        text += "\nPass a folder, or a file that lists the items, instead of an argument for each."
    return Outcome("setup", 127 if error.errno == errno.ENOENT else 126, text)
