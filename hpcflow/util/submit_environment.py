"""The environment in which a backend runs a scheduler's commands, which pass it on to the jobs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SBATCH_CLUSTERS")  # choose it
# Users and centres set these for all their jobs; Slurm never sets them for one.
_PREFERENCES = (*CLUSTER_VARIABLES, "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_TIME_FORMAT", "SLURM_SACK_*")
# What a job or step is told of itself. Passed on, it makes srun in the next job abort or crowd its ranks.
_OF_A_JOB = ("SLURM_*", "SLURMD_*", "SRUN_*", "PMI_*", "PMIX_*")
_GPUS_OF_A_JOB = ("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
# These would hide jobs from a query, or make a job other than the one that the head counts on.
_OVERRIDES = (
    *("SQUEUE_*", "SCANCEL_*", "SCONTROL_*"),
    *("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_INPUT", "SBATCH_REQUEUE", "SBATCH_SIGNAL"),
    *("SBATCH_MEM_PER_*", "SBATCH_GRES", "SBATCH_*GPU*", "SBATCH_EXCLUSIVE", "HPCFLOW_JOB_*", "HPCFLOW_NODE"),
)


def submit_environment(source: Mapping[str, str], keep: Iterable[str] = ()) -> dict[str, str]:
    """`source` without the variables of an enclosing job, and without those that would alter new jobs.

    `keep` has patterns of names that stay all the same.
    """
    in_job = "SLURM_JOB_ID" in source
    unwanted = _OVERRIDES + (_OF_A_JOB + _GPUS_OF_A_JOB if in_job else ())
    kept = (*_PREFERENCES, *keep)
    env = {name: value for name, value in source.items() if _among(name, kept) or not _among(name, unwanted)}
    if in_job and "TMPDIR" in env and source["SLURM_JOB_ID"] in env["TMPDIR"]:
        del env["TMPDIR"]  # the enclosing job's own, which other nodes lack
    return env


def _among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
