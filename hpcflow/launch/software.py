"""Making a task's software ready: bash runs the lines once, and tasks get what they changed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import shlex
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from string import Template

from msgspec import Struct, msgpack

from hpcflow.graph.resources import Software
from hpcflow.launch.expansion import expand_path
from hpcflow.shell.setup import stop_on_failure
from hpcflow.util.errors import HpcflowError
from hpcflow.util.host import GPU_VARIABLES

# Runs a command that prepares for a task. Returns whether it succeeded, and the end of what it printed.
RunSetup = Callable[[list[str]], tuple[bool, str]]

_PRELUDE = os.path.join(os.path.dirname(__file__), "prelude.sh")
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "PS1")
# In the order of hpcflow_describe, with the bytes in each of ulimit's units.
_LIMITS = {
    resource.RLIMIT_STACK: 1024,
    resource.RLIMIT_MEMLOCK: 1024,
    resource.RLIMIT_CORE: 1024,
    resource.RLIMIT_NOFILE: 1,
}


class EnvironmentChanges(Struct):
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
        """Apply the changed ulimits to this process, for the programs that it starts meanwhile."""
        before = {kind: resource.getrlimit(kind) for kind in self.limits}
        try:
            for kind, soft in self.limits.items():
                resource.setrlimit(kind, (soft, before[kind][1]))
            yield
        finally:
            for kind, limits in before.items():
                resource.setrlimit(kind, limits)


def activate(
    software: Software, environ: Mapping[str, str], folder: str, cache_fd: int | None, run: RunSetup
) -> EnvironmentChanges:
    """Work out what software does to a slot's `environ`. Relative paths start at `folder`."""
    changes = EnvironmentChanges()
    if software.modules or software.conda or software.venv or software.setup:
        # The lines may read the slot's variables.
        key = repr((software, *map(environ.get, ("HPCFLOW_CPUS", *GPU_VARIABLES)))).encode()
        changed, changes.limits = msgpack.decode(
            _once_per_runner(cache_fd, key, lambda: _run_lines(software, folder, run))
        )
        changes.variables = {
            os.fsdecode(name): None if text is None else os.fsdecode(text) for name, text in changed
        }
    for name, text in software.variables.items():
        if not name or "=" in name or "\0" in name + text:
            raise HpcflowError(f"its software cannot set the variable {name!r}.\n  Write NAME: VALUE.")
        changes.variables[name] = Template(text).safe_substitute(changes.applied(environ, environ))
    return changes


def _lines(software: Software, folder: str) -> list[tuple[str, str]]:
    """Each line of the script, and what to call it if it fails."""
    lines = [(f"module load {shlex.quote(name)}", f"`module load {name}`") for name in software.modules]
    if software.conda:
        name = expand_path(software.conda, folder) if "/" in software.conda else software.conda
        lines.append((f"hpcflow_conda {shlex.quote(name)}", f"activating the conda environment {name}"))
    if software.venv:
        path = expand_path(software.venv, folder)
        lines.append((f"source {shlex.quote(path)}/bin/activate", f"activating the environment {path}"))
    lines += [(line, f"`{line.strip()}`") for text in software.setup for line in text.splitlines()]
    return [(part, label) for line, label in lines for part in line.split("\n")]


def _run_lines(software: Software, folder: str, run: RunSetup) -> bytes:
    """Run the lines in bash, and return the variables and limits that they changed, packed."""
    lines = _lines(software, folder)
    with tempfile.TemporaryDirectory(prefix="hpcflow-") as scratch:
        opening = [
            f"hpcflow_scratch={shlex.quote(scratch)}",
            f"source {shlex.quote(_PRELUDE)}; cd {shlex.quote(folder)}",
            'hpcflow_describe >"$hpcflow_scratch/before"',
            "hpcflow_find_module" if any("module" in line for line, _ in lines) else "",
        ]
        checked = stop_on_failure((line for line, _ in lines), 'echo $LINENO >"$hpcflow_scratch/failed"')
        script = [*opening, *checked, 'hpcflow_describe >"$hpcflow_scratch/after"\n']
        with open(f"{scratch}/setup", "wb") as file:
            file.write(os.fsencode("\n".join(script)))
        _, printed = run(["bash", f"{scratch}/setup"])
        if not os.path.exists(f"{scratch}/after"):
            what = "its set-up"
            with contextlib.suppress(OSError, ValueError, IndexError), open(f"{scratch}/failed") as failed:
                above = "\n".join([*opening, checked[0]]).count("\n") + 1  # the user's first line
                what = lines[int(failed.read()) - 1 - above][1]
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
    """The limits and variables that hpcflow_describe wrote."""
    with open(path, "rb") as file:
        figures, *entries = file.read().split(b"\0")
    limits = {
        kind: int(figure) * unit if figure.isdigit() else resource.RLIM_INFINITY
        for (kind, unit), figure in zip(_LIMITS.items(), figures.split(), strict=True)
    }
    return limits, dict(entry.partition(b"=")[::2] for entry in entries if entry)


_found: dict[bytes, bytes] = {}
_APPENDING = 1 << 32  # a byte to lock that no key's checksum names


def _once_per_runner(cache_fd: int | None, key: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which only the first of a runner's workers calls. If that fails, the next does."""
    if key not in _found:
        _found[key] = make() if cache_fd is None else _look_up_or_make(cache_fd, key, make)
    return _found[key]


def _look_up_or_make(cache_fd: int, key: bytes, make: Callable[[], bytes]) -> bytes:
    # The file is in this host's memory, so its locks are sound, and they end with their holder.
    try:
        fcntl.lockf(cache_fd, fcntl.LOCK_EX, 1, zlib.crc32(key))
        if (known := _read_cache(cache_fd).get(key)) is None:
            known = make()
            record = msgpack.encode((key, known)).hex().encode()
            fcntl.lockf(cache_fd, fcntl.LOCK_EX, 1, _APPENDING)
            os.pwrite(cache_fd, b"\n" + record + b".", os.fstat(cache_fd).st_size)
        return known
    finally:
        fcntl.lockf(cache_fd, fcntl.LOCK_UN)


def _read_cache(cache_fd: int) -> dict[bytes, bytes]:
    lines = os.pread(cache_fd, os.fstat(cache_fd).st_size, 0).split()
    return dict(msgpack.decode(bytes.fromhex(line[:-1].decode())) for line in lines if line.endswith(b"."))
