"""MPI: choosing a launcher, its command line, noticing one that does not suit the library, and mpi4py."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hpcflow.backend import NODE
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.resources import Resources
from hpcflow.launch.expansion import expand_command
from hpcflow.site.model import Site
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.util.files import which
from hpcflow.util.host import GPU_VARIABLES, usable_cores

# These tune MPI for the cluster, so they reach a program whatever its environment.
TUNING = ("OMPI_", "PRTE_", "PMIX_MCA_", "MPICH_", "MPIR_CVAR_", "HYDRA_", "I_MPI_", "MV2_", "FI_", "UCX_")
NEEDS_MPI4PY = "a Python task with ranks needs mpi4py."
_NEEDS_A_JOB = ("srun", "ibrun")
_MPIEXECS = ("mpiexec", "mpirun", "orterun", "prterun")
# They describe the job, or the step that the runner is, and srun would take them for options.
_INHERITED_BY_SRUN = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_NODE"),
    *("SLURM_DISTRIBUTION", "SLURM_NO_KILL"),
)
# Settings for mpiexec go by variables, which each implementation ignores unless they are its own.
_ON_THIS_HOST = {
    **{f"{kind}_MCA_{part}": "^slurm" for kind in ("OMPI", "PRTE") for part in ("ras", "plm")},
    **{f"{kind}HYDRA_RMK": "user" for kind in ("", "I_MPI_")},
    **{f"{kind}HYDRA_BOOTSTRAP": "fork" for kind in ("", "I_MPI_")},
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# Left alone, Open MPI binds a rank's threads to one core, and every task's first rank to the same one.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "I_MPI_PIN": "0",
}


class Share(NamedTuple):
    """Where in its job a task's ranks go."""

    nodes: int = 1
    packed: bool = False  # it shares a whole node with other tasks
    cores: Sequence[int] = (0,)  # if so its own, numbered from 0
    node_cores: int = 1


def choose(site: Site, resources: Resources, env: Mapping[str, str]) -> str:
    """A task's launcher: the one that is named, or else mpiexec, or else the scheduler's own.

    An mpiexec on the task's PATH came with its MPI library, and so is the likeliest to suit it.
    """
    in_job = "" if resources.local else site.capabilities.mpi_launcher
    named = resources.launcher.strip() or site.launch.mpi.strip()
    if named and (in_job or os.path.basename(named.split()[0]) not in _NEEDS_A_JOB):
        return named
    if found := next((name for name in ("mpiexec", "mpirun") if which(name, env)), in_job):
        return found
    fix = "Install MPI (`pip install mpich` is one way), or load its module in the task's software."
    raise InputError(Problem(f"it has {resources.ranks} ranks, but there is no mpiexec on the PATH.", fix))


def launcher_words(
    launcher: str, resources: Resources, share: Share, env: Mapping[str, str], variables: Sequence[str] = ()
) -> list[str]:
    """The command line that goes before a program: the launcher with the task's counts.

    `variables` are NAME=VALUE words, which are set for the launcher alone.
    """
    counts = {
        "ranks": resources.ranks,
        "nodes": share.nodes,
        "ranks_per_node": -(-resources.ranks // share.nodes),
        "cpus": resources.cpus,
        "gpus": resources.gpus,
        "node": env.get(NODE) or os.uname().nodename,
        "first_core": share.cores[0],
    }
    words = expand_command(launcher, counts, "the MPI launcher")
    program = os.path.basename(words[0]).partition(".")[0]
    settings: dict[str, str] = {}
    unset: list[str] = []
    if program in _MPIEXECS:
        settings.update(_ON_THIS_HOST if share.nodes == 1 else {})
        settings.update(_UNBOUND if share.nodes == 1 or resources.cpus > 1 else {})
    elif program == "srun":
        unset = [word for name in _INHERITED_BY_SRUN if name in env for word in ("-u", name)]
        unset += ["-u", "SLURM_MPI_TYPE"] * (env.get("SLURM_MPI_TYPE") == "none")  # the runner's own
    if "{ranks}" not in launcher:
        words += expand_command(_counts_for(program, share), counts, "the MPI launcher")
    assignments = [f"{name}={value}" for name, value in settings.items() if name not in env]
    if share.packed:
        # A launcher hands out the whole job's cores and GPUs, so each rank narrows them itself.
        if gpus := [f"{name}={env[name]}" for name in GPU_VARIABLES if name in env]:
            words += ["/usr/bin/env", *gpus]
        if taskset := which("taskset", os.environ):
            processors = processors_of(share.cores, share.node_cores, _cores())
            words += [taskset, "--cpu-list", ",".join(map(str, processors))]
    return ["/usr/bin/env", *unset, *assignments, *variables, *words]


def _counts_for(program: str, share: Share) -> str:
    if program in _MPIEXECS:
        return "-n {ranks}"
    if program == "ibrun":
        return "-n {ranks} -o {first_core}"
    if program == "srun":
        # srun does not inherit --cpus-per-task. On a shared node that would have Slurm pick the cores.
        place = "--nodelist={node}" if share.packed else "--cpus-per-task={cpus}"
        return "--nodes={nodes} --ntasks={ranks} --overlap --kill-on-bad-exit=1 " + place
    fix = "Put {ranks} where it takes their number, as in `aprun -n {ranks}`."
    raise InputError(Problem(f"hpcflow does not know how to tell {program} the number of ranks.", fix))


def processors_of(own: Sequence[int], count: int, cores: Sequence[Sequence[int]]) -> list[int]:
    """The kernel's numbers for some of a node's `count` cores, given the hardware threads of each core."""
    if count > len(cores):  # the site counts threads
        cores = [[thread] for core in cores for thread in core]
    return sorted({thread for number in own for thread in cores[number % len(cores)]})


@lru_cache(maxsize=1)
def _cores() -> list[list[int]]:
    cores: dict[object, list[int]] = {}
    for processor in usable_cores():
        siblings: object = processor
        path = f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list"
        with contextlib.suppress(OSError), open(path) as file:
            siblings = file.read()
        cores.setdefault(siblings, []).append(processor)
    return list(cores.values())


# A launcher that does not suit the MPI library starts N worlds of one rank, and reports success.
_MARK = "wrong-MPI-launcher"
# A library reads these only when it finds no launcher and is about to run alone, and then it aborts:
# the first for MPICH and its descendants, the second for Open MPI up to 4. Neither is an address.
ABORT_IF_ALONE = (f"PMI_PORT={_MARK}", f"OMPI_MCA_ess_singleton_server=file:/{_MARK}")
_SIGNS = (
    _MARK,
    "PMI_Init returned",
    "unsupported PMI version",
    "not built with SLURM's PMI",
    "singletons will be started",  # Open MPI 5, which goes on
    "suspicious MPI execution environment",  # mpi4py, which goes on
)


def shows_mismatch(printed: str) -> bool:
    return any(sign in printed for sign in _SIGNS)


def mismatch(launcher: str, evidence: str = "") -> Outcome:
    """The outcome of a task whose ranks each ran alone. A retry would not help."""
    text = (
        f"its ranks did not find each other{evidence}: `{launcher}` does not suit its MPI library.\n"
        "  `hpcflow doctor --mpi` finds a launcher that does, to name in the site file."
    )
    return Outcome("setup", error=text, then="fail")


def import_mpi() -> Any:
    """mpi4py's MPI module, initialised."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "mpi4py":
            raise HpcflowError(f"{NEEDS_MPI4PY}\n  {install_command('mpi4py')}") from None
        fix = f"Load an MPI module in the task's software. {install_command('mpich', 'Or install one')}"
        raise HpcflowError(f"mpi4py cannot start: {error}\n  {fix}") from None
    return MPI


def install_command(package: str, opening: str = "Install it") -> str:
    return f"{opening} with: {sys.executable} -m pip install {package}"


def lone_communicator() -> Any:
    """COMM_WORLD for a task of one rank, which no launcher has started."""
    # The runner may be a step of its job, and Open MPI would then look for that step's other ranks.
    of_step = {name: os.environ.pop(name) for name in ("SLURM_STEP_ID", "SLURM_STEPID") if name in os.environ}
    try:
        return import_mpi().COMM_WORLD
    finally:
        os.environ.update(of_step)
