"""Making a task's software ready: bash runs the lines once, and tasks get what they changed."""

from __future__ import annotations

import contextlib
import os
import resource
import shlex
from collections.abc import Iterator, Mapping
from string import Template

from msgspec import Struct, msgpack

from hpcflow.graph.resources import Software
from hpcflow.launch.helping import help_with
from hpcflow.launch.paths import launch_folder, located
from hpcflow.launch.shelf import once
from hpcflow.runner.shift import Shift
from hpcflow.util.errors import HpcflowError

_PRELUDE = os.path.join(os.path.dirname(__file__), "prelude.sh")
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "PS1")
# In the order of hpcflow_describe, with the bytes in each of ulimit's units.
_LIMITS = {
    resource.RLIMIT_STACK: 1024,
    resource.RLIMIT_MEMLOCK: 1024,
    resource.RLIMIT_CORE: 1024,
    resource.RLIMIT_NOFILE: 1,
}


class Changes(Struct):
    """What a task's software does to the job's environment."""

    variables: dict[str, str | None] = {}  # None unsets one
    limits: dict[int, int] = {}

    def applied(self, job: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
        """`env` with the changes. What it sets for itself stays, but search paths gain the new folders."""
        result = dict(env)
        for name, value in self.variables.items():
            own, before = env.get(name), job.get(name)
            if own is None or own == before:
                result.pop(name, None)
                result.update({} if value is None else {name: value})
            elif value and name.endswith("PATH"):
                known = {*own.split(":"), *(before or "").split(":")}
                result[name] = ":".join([*(part for part in value.split(":") if part not in known), own])
        return result

    @contextlib.contextmanager
    def limiting(self) -> Iterator[None]:
        before = {kind: resource.getrlimit(kind) for kind in self.limits}
        try:
            for kind, soft in self.limits.items():
                resource.setrlimit(kind, (soft, before[kind][1]))
            yield
        finally:
            for kind, limits in before.items():
                resource.setrlimit(kind, limits)


def activate(shift: Shift, software: Software) -> Changes:
    changes = Changes()
    if software.modules or software.conda or software.venv or software.setup:
        # The lines may read the slot's variables.
        key = repr((software, shift.environ["HPCFLOW_CPUS"], shift.slot.gpus)).encode()
        changed, changes.limits = msgpack.decode(
            once(shift.link.setting.shelf, key, lambda: _run_lines(shift, software))
        )
        changes.variables = {
            os.fsdecode(name): None if text is None else os.fsdecode(text) for name, text in changed
        }
    for name, text in software.variables.items():
        if not name or "=" in name or "\0" in name + text:
            raise HpcflowError(f"its software cannot set the variable {name!r}.\n  Write NAME: VALUE.")
        changes.variables[name] = Template(text).safe_substitute(
            changes.applied(shift.environ, shift.environ)
        )
    return changes


def _lines(software: Software, folder: str) -> list[tuple[str, str]]:
    """Each line of the script, and what to call it if it fails."""
    lines = [(f"module load {shlex.quote(name)}", f"`module load {name}`") for name in software.modules]
    if software.conda:
        name = located(software.conda, folder) if "/" in software.conda else software.conda
        lines.append((f"hpcflow_conda {shlex.quote(name)}", f"activating the conda environment {name}"))
    if software.venv:
        path = located(software.venv, folder)
        lines.append((f"source {shlex.quote(path)}/bin/activate", f"activating the environment {path}"))
    lines += [(line, f"`{line.strip()}`") for text in software.setup for line in text.splitlines()]
    return [(part, label) for line, label in lines for part in line.split("\n")]


def _run_lines(shift: Shift, software: Software) -> bytes:
    import tempfile

    folder = launch_folder(shift.layout.root)
    lines = _lines(software, folder)
    with tempfile.TemporaryDirectory(prefix="hpcflow-") as scratch:
        opening = [
            f"hpcflow_scratch={shlex.quote(scratch)}",
            f"source {shlex.quote(_PRELUDE)}; cd {shlex.quote(folder)}",
            'hpcflow_describe >"$hpcflow_scratch/before"',
            "hpcflow_find_module" if any("module" in line for line, _ in lines) else "",
            "trap 'hpcflow_failed $LINENO' ERR",
        ]
        script = [*opening, *(line for line, _ in lines), "", 'hpcflow_describe >"$hpcflow_scratch/after"\n']
        with open(f"{scratch}/setup", "wb") as file:
            file.write(os.fsencode("\n".join(script)))
        _, printed = help_with(shift, ["bash", f"{scratch}/setup"], dict(shift.environ))
        if not os.path.exists(f"{scratch}/after"):
            what = "its set-up"
            with contextlib.suppress(OSError, ValueError, IndexError), open(f"{scratch}/failed") as failed:
                what = lines[int(failed.read()) - "\n".join(opening).count("\n") - 2][1]
            raise HpcflowError(f"its software is not ready: {what} failed.\n{printed}".rstrip())
        (limits_before, before), (limits, after) = (
            _read(f"{scratch}/{name}") for name in ("before", "after")
        )
    changed = [
        (name, after.get(name))
        for name in {**before, **after}
        if before.get(name) != after.get(name) and os.fsdecode(name) not in _OF_THE_SHELL
    ]
    return msgpack.encode((changed, dict(limits.items() - limits_before.items())))


def _read(path: str) -> tuple[dict[int, int], dict[bytes, bytes]]:
    with open(path, "rb") as file:
        figures, *entries = file.read().split(b"\0")
    limits = {
        kind: int(figure) * unit if figure.isdigit() else resource.RLIM_INFINITY
        for (kind, unit), figure in zip(_LIMITS.items(), figures.split(), strict=True)
    }
    return limits, dict(entry.partition(b"=")[::2] for entry in entries if entry)
