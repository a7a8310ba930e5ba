"""An attempt with software, ranks or an image."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hpcflow.graph.context import STDERR
from hpcflow.graph.outcomes import Outcome
from hpcflow.launch import mpi
from hpcflow.launch.helping import help_with, tail
from hpcflow.launch.mismatch import TRIPWIRES, mismatch, shows_mismatch
from hpcflow.launch.paths import launch_folder, located, which
from hpcflow.launch.software import Changes, activate
from hpcflow.runner.attempt import Attempt
from hpcflow.runner.shift import Unjudged, outliving

_HEAD_AND_TAIL = 1 << 16  # of a program's stderr, where a mismatch would show
_OF_THE_HOST = ("PYTHONPATH", "PYTHONHOME")  # they would hide an image's own packages


class LaunchedAttempt(Attempt):
    _changes = Changes()

    def _call(self) -> Outcome | None:
        if self.resources.software:
            self._changes = activate(self._shift, self.resources.software)
            self.environ = self._changes.applied(self.environ, self.environ)
        if self.resources.image:
            from hpcflow.launch.containers import image_for

            image = image_for(self._shift.brief.site.launch, self.resources.image, self.environ)
            self.resources = replace(self.resources, image=image)
        with self._changes.limiting():
            return super()._call() if self.group.spawns else self._host()

    def environment_for(self, env: Mapping[str, str]) -> dict[str, str]:
        merged = self._changes.applied(self._shift.environ, super().environment_for(env))
        if self.resources.ranks == 1:
            return merged
        return {
            **{name: text for name, text in self.environ.items() if name.startswith(mpi.TUNING)},
            **merged,
        }

    def run(self, argv: Sequence[str], env: Mapping[str, str], launches: bool = False) -> Outcome:
        self.enter()
        variables = self.environment_for(env)
        launcher, words = self._launcher(variables, TRIPWIRES)
        words += self._container(variables, self.folder, [])
        outcome, usage = self._shift.run([*argv, *words] if launches else [*words, *argv], variables)
        self._account(usage)
        if launcher and shows_mismatch(_ends_of(STDERR)):
            raise Unjudged(mismatch(launcher))
        return outcome

    def _host(self) -> Outcome:
        from hpcflow.launch.channel import Task
        from hpcflow.launch.hosting import host, lent_packages

        shift, resources, env = self._shift, self.resources, dict(self.environ)
        python = "python3" if resources.image else self._python()
        if resources.ranks > 1 and not resources.image and _has_own_mpi(programs := os.path.dirname(python)):
            env["PATH"] = f"{programs}:{env.get('PATH', os.defpath)}"
        os.chdir(folder := launch_folder(self.root))
        launcher, words = self._launcher(env, ())
        words += self._container(env, folder, [folder, *lent_packages()])
        item = replace(self._item, values=())
        task = Task(self.root, self.group, item, resources, list(self.values.items()), shift.patience)
        # The task's own signal comes to the worker too.
        with outliving(resources.signal_number) if resources.signal else contextlib.nullcontext():
            done = host(self, shift, task, [*words, python], env, launcher)
        self._cpu, self._memory = done.cpu, done.memory
        return done.outcome

    def _python(self) -> str:
        """The Python that the software brings, or else the worker's."""
        software, env = self.resources.software, self.environ
        named = {"VIRTUAL_ENV": software.venv, "CONDA_PREFIX": software.conda} if software else {}
        for variable, name in named.items():
            if name and (python := which(f"{env.get(variable)}/bin/python3", env)):
                return python
        python = which("python3", env)
        return python if python and python != which("python3", self._shift.environ) else sys.executable

    def _launcher(self, env: dict[str, str], variables: Sequence[str]) -> tuple[str, list[str]]:
        """Its name and its words, if the task has ranks. `env` gains what it needs."""
        if self.resources.ranks == 1:
            return "", []
        shift, shape = self._shift, self._shift.brief.shape
        search = {"PATH": ":".join(each.get("PATH", os.defpath) for each in (env, self.environ))}
        launcher = mpi.choose(shift.brief.site, self.resources, search)
        # Not by its path, which would have Open MPI put its own folder first on the ranks' PATH.
        if not which(program := launcher.split()[0], env) and (path := which(program, search)):
            env["PATH"] = f"{env.get('PATH', os.defpath)}:{os.path.dirname(path)}"
        packed = shape.packs and not shape.local and shift.brief.site.capabilities.owns_cores
        share = mpi.Share(shape.nodes, packed, shift.slot.cores or (0,), shape.cpus)
        return launcher, mpi.launcher_words(launcher, self.resources, share, env, variables)

    def _container(self, env: dict[str, str], folder: str, needed: list[str]) -> list[str]:
        """Its words, if the task has an image. `env` gains what it needs."""
        if not self.resources.image:
            return []
        from hpcflow.launch.binds import binds_for, inputs_of, links_in
        from hpcflow.launch.containers import ContainerRuntime
        from hpcflow.launch.images import fetched

        shift, launch, launched_in = self._shift, self._shift.brief.site.launch, launch_folder(self.root)
        runtime = ContainerRuntime(launch, self.environ)
        program = runtime.require(self.environ)
        image = fetched(
            runtime,
            self.resources.image,
            shift.layout,
            launched_in,
            lambda argv: help_with(shift, argv, dict(self.environ)),
        )
        places = (self.root, self.folder, *(f"{self.root}/{name}" for name in ("input", "data")))
        inputs = [
            *inputs_of(self),
            *(f"{self.root}/{product.path}" for product in self._item.products),
            *(link for place in places for link in links_in(place)),
        ]
        folders = [self.root, *needed, *(located(path, launched_in) for path in launch.binds)]
        binds = binds_for(filter(os.path.exists, folders), inputs, os.path.expanduser("~"))

        stated = self.resources.software.variables if self.resources.software else {}
        own = {name: text for name, text in env.items() if name in stated or text != self.environ.get(name)}
        for name in _OF_THE_HOST:
            if name not in own:
                env.pop(name, None)
        for name in ("PATH", "PWD", "HOME"):
            own.pop(name, None)
        env.update({name: text for name, text in self.environ.items() if name.startswith(runtime.SETTINGS)})
        env.update(runtime.variables(own), PYTHONNOUSERSITE="1")
        return [program, *runtime.words(image, folder, binds, self.resources.gpus)[1:]]


def _has_own_mpi(programs: str) -> bool:
    """Whether this is the bin folder of an environment with an MPI, which its mpi4py will then prefer."""
    is_environment = any(os.path.exists(f"{programs}/../{name}") for name in ("pyvenv.cfg", "conda-meta"))
    return is_environment and os.path.exists(f"{programs}/mpiexec")


def _ends_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(_HEAD_AND_TAIL).decode(errors="replace") + tail(file, _HEAD_AND_TAIL)
    return ""
