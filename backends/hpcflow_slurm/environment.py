"""The environment of Slurm's commands, which sbatch passes on to the job."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase

from hpcflow.site.model import Contact, Site

# These choose the cluster.
_CONTACT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SBATCH_CLUSTERS")
# Users and centres set these for all their jobs; Slurm never sets them for one.
_PREFERENCES = (*_CONTACT, "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_TIME_FORMAT", "SLURM_SACK_*")
# What a job or step is told of itself. Passed on, it makes srun in the next job abort or crowd its ranks.
_OF_A_JOB = ("SLURM_*", "SLURMD_*", "SRUN_*", "PMI_*", "PMIX_*")
_GPUS_OF_A_JOB = ("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
# These would hide jobs from a query, or make a job other than the one that the head counts on.
_OVERRIDES = (
    *("SQUEUE_*", "SCANCEL_*", "SCONTROL_*"),
    *("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_INPUT", "SBATCH_REQUEUE", "SBATCH_SIGNAL"),
    *("SBATCH_MEM_PER_*", "SBATCH_GRES", "SBATCH_*GPU*", "SBATCH_EXCLUSIVE", "HPCFLOW_JOB_*", "HPCFLOW_NODE"),
)


def find_contact() -> Contact:
    """How this process reaches Slurm."""
    variables = {name: os.environ.get(name, "") for name in _CONTACT}
    if "/conf-cache/" in variables["SLURM_CONF"]:
        del variables["SLURM_CONF"]  # one node's copy, which other hosts lack
    program = shutil.which("sbatch")
    return Contact(variables=variables, programs=os.path.dirname(os.path.abspath(program)) if program else "")


def environment_for(site: Site, source: Mapping[str, str]) -> dict[str, str]:
    unwanted = _OVERRIDES + (_OF_A_JOB + _GPUS_OF_A_JOB if "SLURM_JOB_ID" in source else ())
    kept = _PREFERENCES + site.slurm.keep_variables
    env = {name: value for name, value in source.items() if _among(name, kept) or not _among(name, unwanted)}
    for name, value in site.contact.variables.items():
        if value:
            env[name] = value
        else:
            env.pop(name, None)
    if "SLURM_JOB_ID" in source and source["SLURM_JOB_ID"] in env.get("TMPDIR", ""):
        del env["TMPDIR"]  # the enclosing job's own, which other nodes lack
    path = env.get("PATH", os.defpath)
    if site.contact.programs and site.contact.programs not in path.split(os.pathsep):
        env["PATH"] = path + os.pathsep + site.contact.programs
    return env


def _among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
