"""A site's settings as the arguments of dask-jobqueue: the script of one worker's batch job."""

from __future__ import annotations

import importlib
import inspect
import math
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import dask_jobqueue
from dask_jobqueue.core import JobQueueCluster
from distributed.utils import get_ip_interface

from hpcflow.backend import JOB_END
from hpcflow.shell.setup import stop_on_failure_in_any_shell
from hpcflow.site.model import Site
from hpcflow.util.errors import InputError, Problem, did_you_mean
from hpcflow_dask.clusters import HOST_VARIABLES, NO_DASHBOARD, security_in
from hpcflow_dask.manager_dir import PREFIX, ManagerDir
from hpcflow_dask.site_keys import WorkerKind, dask_settings, kinds_of

PROLOGUE = "prologue.sh"
EXPORTS = "environment.sh"
EXITED = "exited"  # a folder, in which each batch job leaves its name as it ends
WALLTIME_MARGIN = 30  # seconds before the walltime at which a job counts as over, or a tenth of it
_SHELL_VARIABLES = ("PWD", "OLDPWD", "SHLVL", "_", "SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID")
_CLOSE_HTTP = "def dask_setup(worker): worker.http_server.stop()"
# The options that hpcflow decides, each with the key to use instead.
_RESERVED = {
    **{key: f"dask.{key}" for key in ("cores", "memory", "walltime", "interface", "queue", "account")},
    "project": "dask.account",
    "python": "python",
    "job_script_prologue": "setup",
    "death_timeout": "dask.connect_within",
    "scheduler_options": "dask.host, dask.interface, dask.port or dask.dashboard",
    "n_workers": "limits.submitted_jobs",
    **dict.fromkeys(("processes", "nanny", "security", "protocol", "name", "scheduler"), ""),
}


def cluster_class(name: str) -> Any:
    """The class that `dask.cluster` names: PBSCluster, pbs, or module.Class."""
    known = {key: value for key, value in vars(dask_jobqueue).items() if getattr(value, "job_cls", None)}
    for key, value in known.items():
        if name.lower() in (key.lower(), key.lower().removesuffix("cluster")):
            return value
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute)
        if issubclass(found, JobQueueCluster) and found.job_cls:
            return found
    except (ImportError, AttributeError, ValueError, TypeError):
        pass
    fix = did_you_mean(name, known, f"Choose one of: {', '.join(known)}. Or give module.Class.")
    raise InputError(Problem(f"dask.cluster: {name!r} is not a cluster of dask-jobqueue.", fix))


def scheduler_host(site: Site) -> str:
    """The address at which the scheduler listens.

    It is always stated: left to itself, Dask listens everywhere, and aims a socket at a public address.
    """
    settings = dask_settings(site)
    if settings.interface:
        try:
            return str(get_ip_interface(settings.interface))  # type: ignore[no-untyped-call]
        except ValueError as error:
            raise InputError(Problem(f"dask.interface: {error}", "Name one that this host has.")) from None
    host = settings.host or socket.gethostname()
    try:
        with socket.create_server((host, 0)) as listener:
            address: str = listener.getsockname()[0]
    except OSError:
        address = ""
    if address in ("", "0.0.0.0"):
        fix = "Set dask.host or dask.interface to one of this host's own, which the nodes can reach."
        raise InputError(Problem(f"the Dask scheduler cannot listen at {host}.", fix))
    return address


def as_exports(env: Mapping[str, str]) -> str:
    """A script that gives a batch job the user's environment, which only Slurm passes on by itself."""
    return "".join(
        f"export {name}={shlex.quote(value)}\n"
        for name, value in env.items()
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
        and not any(fnmatchcase(name, pattern) for pattern in (*HOST_VARIABLES, *_SHELL_VARIABLES))
    )


def prologue(site: Site, directory: ManagerDir) -> str:
    """What a batch job does before it starts its worker.

    It is a file of its own, since HTCondor puts a job's lines into one, and takes `$(...)` for its own.
    """
    exited = shlex.quote(f"{directory.folder}/{EXITED}")
    lines = [
        'exec >>"$hpcflow_job.out" 2>&1',
        f'hpcflow_exited={exited}/"$hpcflow_job" hpcflow_host=$(uname -n)',
        """trap 'touch "$hpcflow_exited" 2>/dev/null' EXIT""",
        f"export {JOB_END}=$(($(date +%s) + hpcflow_seconds))",
        f". ./{directory.name}/{EXPORTS}",
        *stop_on_failure_in_any_shell(site.setup),
        f"cd {shlex.quote(directory.jobs)}",
    ]
    return "".join(f"{line}\n" for line in lines)


def job_options(site: Site, kind: WorkerKind, directory: ManagerDir, name: str) -> dict[str, Any]:
    """The arguments of the cluster's job class. `name` names the job, its worker and its log."""
    settings = dask_settings(site)
    job_class = cluster_class(settings.cluster).job_cls
    extra = [str(word) for word in kind.options.get("worker_extra_args", ())]
    if not any(word.startswith(("--host", "--interface", "--listen-address")) for word in extra):
        interface = shlex.quote(settings.worker_interface)
        extra += ["--interface", interface] if settings.worker_interface else ["--host", '"$hpcflow_host"']
    extra += ["--no-dashboard", "--dashboard-address", NO_DASHBOARD, "--preload", shlex.quote(_CLOSE_HTTP)]
    seconds = round(kind.walltime - min(WALLTIME_MARGIN, kind.walltime / 10))
    parameters = _parameters(job_class)
    options = {
        "job_name": name,
        **kind.options,
        "cores": kind.cores,
        "memory": f"{kind.memory}B",
        "processes": 1,
        "nanny": False,
        "python": shlex.quote(site.python or sys.executable),
        "protocol": "tls",
        "security": security_in(directory.name),
        "interface": "",
        "death_timeout": math.ceil(settings.connect_within),
        "job_script_prologue": [
            f"hpcflow_job={name} hpcflow_seconds={seconds}",
            f"cd {shlex.quote(directory.jobs)} && . ./{directory.name}/{PROLOGUE} || exit 1",
        ],
        "worker_extra_args": extra,
    }
    if "walltime" in parameters:  # HTCondor has none
        hours, minutes = divmod(math.ceil(kind.walltime / 60), 60)
        options["walltime"] = f"{hours:02}:{minutes:02}" + ("" if job_class.config_name == "lsf" else ":00")
    stated = {"queue": kind.queue, "account" if "account" in parameters else "project": kind.account}
    return options | {key: value for key, value in stated.items() if value}


def checked_scripts(site: Site) -> dict[str, str]:
    """The script for each kind of worker. Raises InputError if none could be submitted."""
    settings = dask_settings(site)
    job_class, host = cluster_class(settings.cluster).job_cls, scheduler_host(site)
    kinds, directory = kinds_of(settings), ManagerDir("INSTANCE/.hpcflow/jobs", f"{PREFIX}MANAGER")
    problems = {problem: None for kind in kinds.values() for problem in _bad_options(job_class, kind)}
    if problems:
        raise InputError(*problems)
    scripts = {}
    for name, kind in kinds.items():
        try:
            job = job_class(f"tls://{host}:PORT", name="JOB", **job_options(site, kind, directory, "JOB"))
            scripts[name] = f"{job.job_script().strip()}\n\n# {PROLOGUE}:\n{prologue(site, directory)}"
        except (TypeError, ValueError, KeyError, OSError) as error:
            cause = f"dask-jobqueue rejects these settings: {error}"
            raise InputError(
                Problem(cause, "Check the keys under `dask` against its documentation.")
            ) from None
        program = shlex.split(job.submit_command)[0]
        if not shutil.which(program):
            fix = "Run this on the cluster, with the batch system's commands on PATH."
            raise InputError(Problem(f"{settings.cluster} needs {program}, which is not on PATH.", fix))
    return scripts


def _parameters(job_class: Any) -> set[str]:
    """The optional arguments of a job class and of its bases."""
    initializers = (vars(base).get("__init__") for base in job_class.__mro__[:-1])
    signatures = (inspect.signature(init).parameters.values() for init in initializers if init)
    return {p.name for signature in signatures for p in signature if p.default is not p.empty}


def _bad_options(job_class: Any, kind: WorkerKind) -> Iterator[Problem]:
    known = sorted(_parameters(job_class) - set(_RESERVED))
    for key, value in kind.options.items():
        if key in _RESERVED:
            fix = f"Use {_RESERVED[key]} instead." if _RESERVED[key] else "Remove it."
            yield Problem(f"dask.options.{key} is set by hpcflow.", fix)
        elif key not in known:
            fix = did_you_mean(key, known, f"The options are: {', '.join(known)}.")
            yield Problem(f"dask.options: {job_class.__name__} has no option {key!r}.", fix)
        elif re.search(r"_(directives|skip|args|extra)$", key) and not isinstance(value, (list, dict)):
            # Dask would take each letter for an item.
            yield Problem(f"dask.options.{key} must be a list.", f"Write `{key}: [{value}]`.")
