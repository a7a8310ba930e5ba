"""Checking a run's launchers, images and software before it starts, as far as this host can tell."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

from hpcflow.graph.resources import Resources
from hpcflow.launch import mpi
from hpcflow.launch.containers import ContainerRuntime, image_for, named_runtime
from hpcflow.launch.expansion import expand_path
from hpcflow.launch.images import local_file
from hpcflow.launch.mpi import NEEDS_MPI4PY, install_command
from hpcflow.site.model import Site
from hpcflow.util.errors import InputError, Problem
from hpcflow.util.files import which


def check_launch(site: Site, resources: Resources, spawns: bool, folder: str, same_programs: bool) -> None:
    """Raise InputError for a task that cannot start. With `same_programs`, it will have this PATH."""
    env, software = os.environ, resources.software
    image = resources.image and image_for(site.launch, resources.image, env)
    # What the site file names may be on its nodes alone.
    here = same_programs and (site.capabilities.one_host or resources.local)
    if software and software.venv and "$" not in software.venv:
        path = expand_path(software.venv, folder)
        if not os.path.isfile(f"{path}/bin/activate"):
            raise InputError(
                Problem(f"{path} is not a virtual environment.", f"Make it with: python3 -m venv {path}")
            )
    if image:
        if "$" not in image:
            local_file(image, folder)
        if same_programs or named_runtime(site.launch, env):
            runtime = ContainerRuntime(site.launch, env)
            if here:
                runtime.require(env)
    if resources.ranks > 1:
        path = env.get("PATH", os.defpath) + ("" if spawns else f":{os.path.dirname(sys.executable)}")
        if same_programs or site.launch.mpi or resources.launcher:
            _check_launcher(site, resources, {"PATH": path}, here)
        if same_programs and not (spawns or image or site.python or find_spec("mpi4py")):
            raise InputError(Problem(NEEDS_MPI4PY, install_command("mpi4py")))


def _check_launcher(site: Site, resources: Resources, env: dict[str, str], here: bool) -> None:
    try:
        launcher = mpi.choose(site, resources, env)
    except InputError:
        if here:
            raise
        return
    mpi.launcher_words(launcher, resources, mpi.Share(), env)
    if here and not which(program := launcher.split()[0], env):
        raise InputError(
            Problem(f"the MPI launcher {program} is not on the PATH.", "Install it, or name another.")
        )
