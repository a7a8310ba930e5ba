"""Running a command with a time limit, as for every call of a scheduler."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

NOT_FOUND = 127  # the status of a command that does not exist, as in a shell


class Reply(NamedTuple):
    """How a command ended, and what it printed."""

    status: int  # negative if the command was killed
    out: str
    err: str
    started: bool = True  # if not, `err` says why

    @property
    def words(self) -> str:
        """What the command said, for a message. Some wrappers of sbatch complain on stdout."""
        lines = [line.strip() for line in f"{self.out}\n{self.err}".splitlines() if line.strip()]
        return "\n".join(lines[-20:]) or f"no message, and exit status {self.status}"


def run_command(
    argv: Sequence[str], env: Mapping[str, str], timeout: float, stdin: str = "", stop_at: bytes = b""
) -> Reply:
    """Run a command. It is killed after `timeout` seconds, or once its stderr holds `stop_at`."""
    with tempfile.TemporaryFile() as source:
        source.write(os.fsencode(stdin))
        source.seek(0)
        try:
            # In a session of its own, Ctrl-C cannot cut a submission short, and a wrapper dies whole.
            process = subprocess.Popen(
                argv,
                env=env,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else 1
            return Reply(status, "", f"cannot run {argv[0]}: {error.strerror}.", started=False)
    out, err = bytearray(), bytearray()
    deadline = time.monotonic() + timeout
    with process, selectors.DefaultSelector() as selector:
        assert process.stdout and process.stderr
        selector.register(process.stdout, selectors.EVENT_READ, out)
        selector.register(process.stderr, selectors.EVENT_READ, err)
        try:
            while selector.get_map() and not (stop_at and stop_at in err):
                if (left := deadline - time.monotonic()) <= 0:
                    raise subprocess.TimeoutExpired(argv, timeout)
                for key, _ in selector.select(left):
                    key.data.extend(chunk := os.read(key.fd, 1 << 16))
                    if not chunk:
                        selector.unregister(key.fd)
            if not selector.get_map():
                process.wait(max(deadline - time.monotonic(), 1))
        except subprocess.TimeoutExpired:
            err += f"\n{os.path.basename(argv[0])} gave no answer in {timeout:g} s".encode()
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Reply(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))
