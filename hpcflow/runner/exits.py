"""Why a process ended."""

from __future__ import annotations

import contextlib
import os
import signal

from hpcflow.graph.outcomes import Outcome, Reason
from hpcflow.instance.files import DISK_FULL

_BY_SIGNAL: dict[int, Reason] = {
    signal.SIGKILL: "killed",
    signal.SIGINT: "interrupted",
    signal.SIGTERM: "interrupted",
    signal.SIGXCPU: "time",
}
EXITED_WELL = Outcome("ok", 0)


def outcome_of(status: int) -> Outcome:
    if not status:
        return EXITED_WELL
    code = os.waitstatus_to_exitcode(status)
    # A shell reports the signal that ended its last command as 128 + n.
    number = -code if code < 0 else code - 128
    if 0 < number < 32:
        return Outcome(_BY_SIGNAL.get(number, "signal"), 128 + number)
    return Outcome("error", code)


def disk_is_full(folder: str) -> bool:
    probe = f"{folder}/.probe-{os.urandom(4).hex()}"
    try:
        with open(probe, "xb") as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        return error.errno in DISK_FULL
    finally:
        with contextlib.suppress(OSError):
            os.unlink(probe)
    return False


class OomCounter:
    """The kernel's count of processes that it killed for memory in this job's control group."""

    def __init__(self) -> None:
        self._path = ""
        with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:
            for line in file:
                _, controllers, group = line.rstrip("\n").split(":", 2)
                if "memory" in controllers.split(","):
                    self._path = f"/sys/fs/cgroup/memory{group}/memory.oom_control"
                elif not (controllers or self._path):
                    self._path = f"/sys/fs/cgroup{group}/memory.events"
        self._count = self._read()

    def has_struck(self) -> bool:
        """Since the last call."""
        before, self._count = self._count, self._read()
        return self._count > before

    def _read(self) -> int:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            return next((int(line.split()[1]) for line in file if line.startswith(b"oom_kill ")), 0)
        return 0
