"""The command line that runs a program in a container."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from hpcflow.launch.expansion import expand_command
from hpcflow.site.model import CONTAINER_VARIABLE, ON_HOST, Launch
from hpcflow.util.errors import InputError, Problem
from hpcflow.util.files import which

_APPTAINERS = ("apptainer", "singularity")
_WHAT = "the container command"
USE_THE_HOST = f"To use this host's own programs instead, set {CONTAINER_VARIABLE}={ON_HOST}."


def image_for(launch: Launch, name: str, env: Mapping[str, str]) -> str:
    """What the site has in place of an image. Empty if the task is to run on the host."""
    matches = (image for pattern, image in reversed(launch.images.items()) if fnmatchcase(name, pattern))
    image = launch.images.get(name) or next(matches, name)
    return "" if ON_HOST in (image, named_runtime(launch, env)) else image


def named_runtime(launch: Launch, env: Mapping[str, str]) -> str:
    return env.get(CONTAINER_VARIABLE, "").strip() or launch.container.strip()


class ContainerRuntime:
    """Apptainer, Singularity or the site's own template."""

    SETTINGS = ("APPTAINER", "SINGULARITY")  # variables that it reads, whatever the task's environment

    def __init__(self, launch: Launch, env: Mapping[str, str]) -> None:
        self.launch = launch
        self.command = named_runtime(launch, env) or next((n for n in _APPTAINERS if which(n, env)), "")
        if not self.command:
            fix = f"Install one, or name a runtime under `launch` in the site file.\n  {USE_THE_HOST}"
            raise InputError(Problem("it needs an image, but there is no apptainer or singularity.", fix))
        self.is_template = "{image}" in self.command
        self.program = self.words("image", "/", [], 0)[0]
        if not self.is_template and os.path.basename(self.program) not in _APPTAINERS:
            fix = f"Write apptainer, singularity, {ON_HOST}, or a command like `shifter --image={{image}}`."
            raise InputError(Problem(f"{_WHAT} {self.command!r} does not say where the {{image}} goes.", fix))

    def require(self, env: Mapping[str, str]) -> str:
        """The path of the runtime's program. Raises InputError if that is not on the PATH."""
        if path := which(self.program, env):
            return path
        cause = f"it needs an image, but {self.program} is not on the PATH."
        raise InputError(Problem(cause, f"Load its module in the site file's `setup`.\n  {USE_THE_HOST}"))

    def words(self, image: str, folder: str, binds: Sequence[str], gpus: int) -> list[str]:
        """The command line that goes before a program, to run it in `folder` with `binds` visible."""
        launch = self.launch
        if self.is_template:
            options = [
                expand_command(launch.bind or "--volume={path}:{path}", {"path": path}, "launch.bind")
                for path in binds
            ]
            values = {
                "image": image,
                "folder": folder,
                "binds": [word for option in options for word in option],
                "gpus": expand_command(launch.gpus, {}, "launch.gpus") if gpus else [],
            }
            return expand_command(self.command, values, _WHAT)
        program, *own = expand_command(self.command, {}, _WHAT)
        own = own[own[:1] == ["exec"] :]
        if gpus:
            own += expand_command(launch.gpus, {}, "launch.gpus") or [
                "--rocm" if os.path.exists("/dev/kfd") else "--nv"
            ]
        # The home folder would hide the image's software behind the user's.
        return [program, "exec", "--no-home", "--pwd", folder, *map(_bind_option, binds), *own, image]

    def variables(self, own: Mapping[str, str]) -> dict[str, str]:
        """The variables that make the runtime set a task's `own` in the container, over the image's."""
        prefix = "SINGULARITY" if os.path.basename(self.program) == "singularity" else "APPTAINER"
        passed = {f"{prefix}ENV_{name}": value for name, value in own.items() if name.isidentifier()}
        return {} if self.is_template else {**passed, f"{prefix}_NO_EVAL": "1"}


def _bind_option(path: str) -> str:
    if not set(path) & set(',:"\\\n'):
        return f"--bind={path}"
    quoted = path.replace('"', '""')
    return f'--mount=type=bind,"source={quoted}","destination={quoted}"'
