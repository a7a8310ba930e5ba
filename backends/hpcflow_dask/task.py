"""The Dask task that is one job. It is sent by value, so a worker needs nothing of hpcflow."""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import subprocess
import time
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped]
from distributed import get_worker

LOOK = 0.05  # seconds between looks at the worker's own state
KILL_AFTER = 30  # seconds from SIGTERM to SIGKILL


class Errand(NamedTuple):
    key: str  # of the task
    topic: str  # for its events: the key, whether the runner has ended, and why it could not start
    description: str  # the private file with the command and its environment, which never cross the network
    patience: float  # for that file to appear
    folder: str
    log: str
    wrapper: tuple[str, ...]  # put before the command
    variables: dict[str, str]
    of_worker: tuple[str, ...]  # patterns of the variables that only the worker can give
    names: tuple[str, str]  # of the variables for the job's end and its node


def run_job(errand: Errand) -> None:
    worker: Any = get_worker()
    worker.log_event(errand.topic, (errand.key, False, ""))
    fault = ""
    try:
        command, env = _read_description(errand)
        lifeline, held = os.pipe()
        with open(lifeline, "rb"), open(held, "wb"), open(errand.log, "ab") as log:
            process = subprocess.Popen(
                (*errand.wrapper, *command),
                env=_environment(errand, env, worker),
                cwd=errand.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lifeline],
                start_new_session=True,
            )
            if hasattr(fcntl, "F_SETSIG"):
                # However the worker dies, its end of the pipe closes, and Linux then signals the runner.
                fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGTERM)
                fcntl.fcntl(lifeline, fcntl.F_SETOWN, process.pid)
                fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
            _supervise(process, worker, errand.key)
    except Exception as error:  # or only the worker's own log would have it
        fault = f"the Dask worker on {os.uname().nodename} cannot start a runner: {error}"
    finally:
        worker.log_event(errand.topic, (errand.key, True, fault))


def _read_description(errand: Errand) -> tuple[tuple[str, ...], dict[str, str]]:
    deadline = time.monotonic() + errand.patience
    while True:
        try:
            with open(errand.description, "rb") as file:
                command, env = pickle.load(file)
            return command, env
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _environment(errand: Errand, launch: dict[str, str], worker: Any) -> dict[str, str]:
    def is_of_worker(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in errand.of_worker)

    env = {name: value for name, value in launch.items() if not is_of_worker(name)}
    env.update((name, value) for name, value in os.environ.items() if is_of_worker(name))
    end, node = errand.names
    if worker.lifetime and end not in env:
        env[end] = str(psutil.Process().create_time() + worker.lifetime)
    env.setdefault(end, os.environ.get("SLURM_JOB_END_TIME", ""))
    env[node] = os.environ.get("SLURMD_NODENAME", "")
    return {**env, **errand.variables}


def _supervise(process: subprocess.Popen[bytes], worker: Any, key: str) -> None:
    """Dask never interrupts a task that it no longer wants, so this looks for itself."""
    kill_at = None
    while process.poll() is None:
        task = worker.state.tasks.get(key)
        wanted = task and task.state != "cancelled" and worker.status.name in ("running", "paused")
        if not wanted and kill_at is None:
            process.terminate()
            kill_at = time.monotonic() + KILL_AFTER
        elif kill_at and time.monotonic() > kill_at:
            process.kill()
        time.sleep(LOOK)
