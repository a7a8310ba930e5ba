"""mpi4py's side of a Python task."""

from __future__ import annotations

import os
import sys
from typing import Any

from hpcflow.util.errors import HpcflowError


def import_mpi() -> Any:
    """mpi4py's MPI module, initialised."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "mpi4py":
            raise HpcflowError(f"{needs_mpi4py()}\n  {install_command('mpi4py')}") from None
        fix = f"Load an MPI module in the task's software. {install_command('mpich', 'Or install one')}"
        raise HpcflowError(f"mpi4py cannot start: {error}\n  {fix}") from None
    return MPI


def needs_mpi4py() -> str:
    return "a Python task with ranks needs mpi4py."


def install_command(package: str, opening: str = "Install it") -> str:
    return f"{opening} with: {sys.executable} -m pip install {package}"


def lone_communicator() -> Any:
    """For a task of one rank, which no launcher has started."""
    # The runner may be a step of its job, and Open MPI would then look for that step's other ranks.
    of_step = {name: os.environ.pop(name) for name in ("SLURM_STEP_ID", "SLURM_STEPID") if name in os.environ}
    try:
        return import_mpi().COMM_WORLD
    finally:
        os.environ.update(of_step)
