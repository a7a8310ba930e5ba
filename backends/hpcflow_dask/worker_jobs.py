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
from collections.abc import Iterator
from typing import Any

import dask_jobqueue
from dask_jobqueue.core import JobQueueCluster
from distributed.utils import get_ip_interface

from hpcflow.backend import JOB_END
from hpcflow.site.dask import Workers
from hpcflow.site.model import Site
from hpcflow.util.errors import InputError, Problem, did_you_mean
from hpcflow_dask.clusters import NO_DASHBOARD, security_in
from hpcflow_dask.environment import setup_lines
from hpcflow_dask.mailbox import PREFIX, Mailbox
from hpcflow_dask.survey import kinds_of

PROLOGUE = "prologue.sh"
EXPORTS = "environment.sh"
EXITED = "exited"  # a folder, in which each batch job leaves its name as it ends
MARGIN = 30  # seconds before the walltime at which a job counts as over, or a tenth of it
_CLOSE_HTTP = "def dask_setup(worker): worker.http_server.stop()"
# The options that hpcflow decides, each with the key to use instead.
_OURS = {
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
    """Always stated: left to itself, Dask listens everywhere, and aims a socket at a public address."""
    if site.dask.interface:
        try:
            return str(get_ip_interface(site.dask.interface))  # type: ignore[no-untyped-call]
        except ValueError as error:
            raise InputError(Problem(f"dask.interface: {error}", "Name one that this host has.")) from None
    host = site.dask.host or socket.gethostname()
    try:
        with socket.create_server((host, 0)) as listener:
            address: str = listener.getsockname()[0]
    except OSError:
        address = ""
    if address in ("", "0.0.0.0"):
        fix = "Set dask.host or dask.interface to one of this host's own, which the nodes can reach."
        raise InputError(Problem(f"the Dask scheduler cannot listen at {host}.", fix))
    return address


def prologue(site: Site, box: Mailbox) -> str:
    """What a batch job does before it starts its worker.

    It is a file of its own, since HTCondor puts a job's lines into one, and takes `$(...)` for its own.
    """
    exited = shlex.quote(f"{box.folder}/{EXITED}")
    lines = [
        'exec >>"$hpcflow_job.out" 2>&1',
        f'hpcflow_exited={exited}/"$hpcflow_job" hpcflow_host=$(uname -n)',
        """trap 'touch "$hpcflow_exited" 2>/dev/null' EXIT""",
        f"export {JOB_END}=$(($(date +%s) + hpcflow_seconds))",
        f". ./{box.name}/{EXPORTS}",
        *setup_lines(site.setup),
        f"cd {shlex.quote(box.jobs)}",
    ]
    return "".join(f"{line}\n" for line in lines)


def job_options(site: Site, kind: Workers, box: Mailbox, name: str) -> dict[str, Any]:
    """For the cluster's job class. `name` is the job's, its worker's and its log's."""
    job_class, settings = cluster_class(site.dask.cluster).job_cls, site.dask
    extra = [str(word) for word in kind.options.get("worker_extra_args", ())]
    if not any(word.startswith(("--host", "--interface", "--listen-address")) for word in extra):
        interface = shlex.quote(settings.worker_interface)
        extra += ["--interface", interface] if settings.worker_interface else ["--host", '"$hpcflow_host"']
    extra += ["--no-dashboard", "--dashboard-address", NO_DASHBOARD, "--preload", shlex.quote(_CLOSE_HTTP)]
    seconds = round(kind.walltime - min(MARGIN, kind.walltime / 10))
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
        "security": security_in(box.name),
        "interface": "",
        "death_timeout": math.ceil(settings.connect_within),
        "job_script_prologue": [
            f"hpcflow_job={name} hpcflow_seconds={seconds}",
            f"cd {shlex.quote(box.jobs)} && . ./{box.name}/{PROLOGUE} || exit 1",
        ],
        "worker_extra_args": extra,
    }
    if "walltime" in parameters:  # HTCondor has none
        hours, minutes = divmod(math.ceil(kind.walltime / 60), 60)
        options["walltime"] = f"{hours:02}:{minutes:02}" + ("" if job_class.config_name == "lsf" else ":00")
    stated = {"queue": kind.queue, "account" if "account" in parameters else "project": kind.account}
    return options | {key: value for key, value in stated.items() if value}


def check(site: Site) -> dict[str, str]:
    """The script for each kind of worker. Raises InputError if none could be submitted."""
    job_class, host = cluster_class(site.dask.cluster).job_cls, scheduler_host(site)
    kinds, box = kinds_of(site.dask), Mailbox("INSTANCE/.hpcflow/jobs", f"{PREFIX}KEEPER")
    problems = {problem: None for kind in kinds.values() for problem in _bad_options(job_class, kind)}
    if problems:
        raise InputError(*problems)
    scripts = {}
    for name, kind in kinds.items():
        try:
            job = job_class(f"tls://{host}:PORT", name="JOB", **job_options(site, kind, box, "JOB"))
            scripts[name] = f"{job.job_script().strip()}\n\n# {PROLOGUE}:\n{prologue(site, box)}"
        except (TypeError, ValueError, KeyError, OSError) as error:
            cause = f"dask-jobqueue rejects these settings: {error}"
            raise InputError(
                Problem(cause, "Check the keys under `dask` against its documentation.")
            ) from None
        program = shlex.split(job.submit_command)[0]
        if not shutil.which(program):
            fix = "Run this on the cluster, with the batch system's commands on PATH."
            raise InputError(Problem(f"{site.dask.cluster} needs {program}, which is not on PATH.", fix))
    return scripts


def _parameters(job_class: Any) -> set[str]:
    initializers = (vars(base).get("__init__") for base in job_class.__mro__[:-1])
    signatures = (inspect.signature(init).parameters.values() for init in initializers if init)
    return {p.name for signature in signatures for p in signature if p.default is not p.empty}


def _bad_options(job_class: Any, kind: Workers) -> Iterator[Problem]:
    known = sorted(_parameters(job_class) - set(_OURS))
    for key, value in kind.options.items():
        if key in _OURS:
            fix = f"Use {_OURS[key]} instead." if _OURS[key] else "Remove it."
            yield Problem(f"dask.options.{key} is set by hpcflow.", fix)
        elif key not in known:
            fix = did_you_mean(key, known, f"The options are: {', '.join(known)}.")
            yield Problem(f"dask.options: {job_class.__name__} has no option {key!r}.", fix)
        elif re.search(r"_(directives|skip|args|extra)$", key) and not isinstance(value, (list, dict)):
            # Dask would take each letter for an item.
            yield Problem(f"dask.options.{key} must be a list.", f"Write `{key}: [{value}]`.")
