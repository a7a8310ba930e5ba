"""`python -m hpcflow.launch.probe FOLDER [LAUNCHER]`: which launchers work in this job."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from msgspec import Struct, json

from hpcflow.graph.resources import Resources
from hpcflow.instance.files import write_whole
from hpcflow.launch.mpi import Share, launcher_words
from hpcflow.util.errors import InputError
from hpcflow.util.files import which

RANKS = 2
LAUNCHER_TIMEOUT = 60
RESULT_FILE = "mpi-result"  # in FOLDER, for `hpcflow doctor`
_PYTHON = "from mpi4py import MPI; print('world of', MPI.COMM_WORLD.size, flush=True)"
_C = r"""
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("world of %d\n", size);
    return MPI_Finalize();
}
"""


class MpiResult(Struct):
    """Whether tasks with ranks will work, and what to tell the user."""

    works: bool
    text: str


class LauncherTrial(Struct):
    """One launcher's try at starting the test program."""

    launcher: str
    works: bool
    detail: str


def try_launchers(folder: str, nodes: int, configured: str) -> list[LauncherTrial]:
    """The first trial is of the launcher that tasks would get. There are none without mpi4py or mpicc."""
    program = _program(folder)
    in_job = "SLURM_JOB_ID" in os.environ
    mpiexec = next((name for name in ("mpiexec", "mpirun") if which(name, os.environ)), "")
    candidates = [configured, mpiexec]
    if in_job:
        offered = _run(["srun", "--mpi=list"])[1]
        kinds = [kind for kind in ("pmix", "pmi2", "cray_shasta") if re.search(rf"\b{kind}\b", offered)]
        candidates += ["srun", *(f"srun --mpi={kind}" for kind in kinds)]
    return [_try(launcher, program, nodes) for launcher in dict.fromkeys(candidates) if launcher and program]


def advice(trials: Sequence[LauncherTrial]) -> MpiResult:
    if not trials:
        return MpiResult(True, "MPI was not tried: that takes a launcher, and mpi4py or mpicc")
    first, others = trials[0], [trial.launcher for trial in trials[1:] if trial.works]
    if first.works:
        also = f", and so does {' and '.join(f'`{name}`' for name in others)}" if others else ""
        return MpiResult(True, f"`{first.launcher}` starts one MPI world of {RANKS} ranks{also}")
    fix = "No other launcher works either. Load the cluster's own MPI in the site file's `setup`."
    if others:
        best = next((name for name in others if name.startswith("srun")), others[0])
        fix = f"Put this in the site file: launch: {{mpi: {best}}}"
    return MpiResult(False, f"`{first.launcher}` does not suit the MPI library: {first.detail}. {fix}")


def _program(folder: str) -> list[str]:
    """A command that prints the size of its MPI world, or nothing if there is no way to make one."""
    if which("mpicc", os.environ):
        write_whole(source := f"{folder}/world.c", [_C.encode()])
        if _run(["mpicc", source, "-o", f"{folder}/world"])[0] == 0:
            return [f"{folder}/world"]
    return [sys.executable, "-c", _PYTHON] if find_spec("mpi4py") else []


def _try(launcher: str, program: list[str], nodes: int) -> LauncherTrial:
    try:
        words = launcher_words(launcher, Resources(ranks=RANKS), Share(nodes), os.environ)
    except InputError as error:
        return LauncherTrial(launcher, False, error.problems[0].cause.rstrip("."))
    status, printed = _run([*words, *program])
    sizes = re.findall(r"world of (\d+)", printed)
    if sizes == ["1"] * RANKS:
        return LauncherTrial(launcher, False, f"it starts {RANKS} worlds of one rank")
    if status == 0 and sizes == [str(RANKS)] * RANKS:
        return LauncherTrial(launcher, True, "")
    said = " ".join(line.strip() for line in printed.splitlines() if re.search(r"\w", line))
    return LauncherTrial(
        launcher, False, f"it failed: {said[:200]}" if said else "it did not start the ranks"
    )


def _run(argv: list[str]) -> tuple[int | None, str]:
    """A command's status, or None, and its output.

    Not `run_command`: its SIGKILL would give a launcher that hangs no chance to end its ranks.
    """
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return None, str(error)
    try:
        printed = process.communicate(timeout=LAUNCHER_TIMEOUT)[0]
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # so that it ends its ranks
        return None, f"it gave no answer in {LAUNCHER_TIMEOUT} seconds"
    return process.returncode, printed


def main(folder: str, configured: str = "") -> int:
    nodes = min(RANKS, int(os.environ.get("SLURM_JOB_NUM_NODES", 1)))
    result = advice(try_launchers(folder, nodes, configured))
    print(f"{'ok' if result.works else 'failed'}: {result.text}")
    write_whole(f"{folder}/{RESULT_FILE}", [json.encode(result)])
    return 0 if result.works else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
