"""Running Slurm's commands so that every head of a run reaches the same cluster."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from hpcflow.site.backend_keys import read_keys
from hpcflow.site.model import Site
from hpcflow.util.commands import NOT_FOUND, Reply, run_command
from hpcflow.util.files import which
from hpcflow.util.submit_environment import CLUSTER_VARIABLES, submit_environment
from hpcflow_slurm.site_keys import SlurmKeys


class SlurmConnection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a run's first process reached Slurm, and what Slurm said of itself. Stored as `Site.connection`."""

    variables: dict[str, str] = {}  # an empty value means unset
    programs: str = ""  # the folder of its commands
    cluster: str = ""
    version: str = ""
    accounting: bool = False
    accounts: tuple[str, ...] = ()  # the user's


def connection_of(site: Site) -> SlurmConnection:
    return msgspec.convert(site.connection, SlurmConnection)


def find_connection() -> SlurmConnection:
    """How this process reaches Slurm."""
    variables = {name: os.environ.get(name, "") for name in CLUSTER_VARIABLES}
    if "/conf-cache/" in variables["SLURM_CONF"]:
        del variables["SLURM_CONF"]  # one node's copy, which other hosts lack
    sbatch = which("sbatch", os.environ)
    return SlurmConnection(variables=variables, programs=sbatch and os.path.dirname(os.path.abspath(sbatch)))


def environment_for(site: Site, source: Mapping[str, str]) -> dict[str, str]:
    """The environment of Slurm's commands, which sbatch passes on to the job."""
    connection = connection_of(site)
    env = submit_environment(source, read_keys(site, SlurmKeys).slurm.keep_variables)
    for name, value in connection.variables.items():
        if value:
            env[name] = value
        else:
            env.pop(name, None)
    path = env.get("PATH", os.defpath)
    if connection.programs and connection.programs not in path.split(os.pathsep):
        env["PATH"] = path + os.pathsep + connection.programs
    return env


def run_slurm(
    argv: Sequence[str], env: Mapping[str, str], timeout: float, stdin: str = "", stop_at: bytes = b""
) -> Reply:
    """As `run_command`, with advice for a host that lacks the command."""
    reply = run_command(argv, env, timeout, stdin, stop_at)
    if not reply.started and reply.status == NOT_FOUND:
        return reply._replace(err=f"{reply.err} Run this on the cluster, with Slurm's commands on PATH.")
    return reply
