"""sbatch, squeue and scancel, as the backend calls them, done through pyslurm.

This is a script, and imports nothing of ours. libslurm can block for minutes or exit its process,
so it runs apart from the head, under the same time limit as Slurm's own commands.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

# sbatch's options, as attributes of a JobSubmitDescription.
TEXTS = {
    "account": "account",
    "array": "array",
    "chdir": "working_directory",
    "comment": "comment",
    "constraint": "constraints",
    "distribution": "distribution",
    "exclude": "excluded_nodes",
    "gpus": "gpus",
    "gres": "gres_per_node",
    "job-name": "name",
    "licenses": "licenses",
    "mail-type": "mail_types",
    "mail-user": "mail_user",
    "mem": "memory_per_node",
    "mem-per-cpu": "memory_per_cpu",
    "network": "network",
    "nodelist": "required_nodes",
    "open-mode": "log_files_open_mode",
    "output": "standard_output",
    "partition": "partitions",
    "qos": "qos",
    "reservation": "reservations",
    "time": "time_limit",
    "tmp": "temporary_disk_per_node",
    "wckey": "wckey",
}
NUMBERS = {
    "core-spec": "cores_reserved_for_system",
    "cpus-per-task": "cpus_per_task",
    "nice": "nice",
    "nodes": "nodes",
    "ntasks": "ntasks",
    "ntasks-per-node": "ntasks_per_node",
    "threads-per-core": "threads_per_core",
}
FLAGS: dict[str, tuple[str, object]] = {
    "exclusive": ("resource_sharing", "no"),
    "hold": ("priority", 0),
    "no-kill": ("kill_on_node_fail", False),
    "no-requeue": ("is_requeueable", False),
    "requeue": ("is_requeueable", True),
}
# Only sbatch itself reads these.
VARIABLES = {"SBATCH_ACCOUNT": "account", "SBATCH_QOS": "qos", "SBATCH_RESERVATION": "reservation"}


def check(pyslurm: Any, options: dict[str, str], words: list[str]) -> None:
    """pyslurm is compiled against one release of Slurm, and misreads the answers of any other."""
    cluster = "".join(words)
    if cluster and re.findall(r"\d+", cluster)[:2] != re.findall(r"\d+", pyslurm.__version__)[:2]:
        sys.exit(f"pyslurm {pyslurm.__version__} does not match this cluster's Slurm {cluster}.")


def description(options: dict[str, str]) -> dict[str, Any]:
    """sbatch's options as the fields of a JobSubmitDescription."""
    defaults = {option: os.environ[name] for name, option in VARIABLES.items() if os.environ.get(name)}
    fields: dict[str, Any] = {}
    for name, value in {**defaults, **options}.items():
        if name in TEXTS:
            fields[TEXTS[name]] = value
        elif name in NUMBERS:
            fields[NUMBERS[name]] = int(value)
        elif name in FLAGS and not value:
            fields.update([FLAGS[name]])
        elif name not in ("parsable", "gpus-per-node"):
            sys.exit(
                f"pyslurm: cannot pass on --{name}. Remove it from the site file, or use Slurm's commands."
            )
    if gpus := options.get("gpus-per-node"):
        fields["gres_per_node"] = ",".join(filter(None, (fields.get("gres_per_node"), f"gpu:{gpus}")))
    # sbatch works this out; pyslurm would ask for one task.
    fields.setdefault("ntasks", fields.get("nodes", 1) * fields.get("ntasks_per_node", 1))
    return fields


def sbatch(pyslurm: Any, options: dict[str, str], words: list[str]) -> None:
    try:
        # With its default environment, pyslurm sends an empty one, which Slurm refuses.
        job = pyslurm.JobSubmitDescription(
            script="/dev/stdin", environment={**os.environ}, **description(options)
        )
        print(job.submit())
    except ValueError as error:
        sys.exit(f"pyslurm: {error}")
    except pyslurm.RPCError as error:
        sys.exit(f"Batch job submission failed: {error}")


def squeue(pyslurm: Any, options: dict[str, str], words: list[str]) -> None:
    for job in _own_jobs(pyslurm):
        print(_id(job), job.state, job.state_reason, job.name, sep="|")


def scancel(pyslurm: Any, options: dict[str, str], words: list[str]) -> None:
    wanted = {job for word in words for job in _unfolded(word)}
    states = [options["state"]] if "state" in options else ["PENDING", "CONFIGURING", "RUNNING", "SUSPENDED"]
    for job in _own_jobs(pyslurm):
        if job.state in states and (chosen := [name for name in _unfolded(_id(job)) if name in wanted]):
            # By element: the number of an array's first record stands for the whole array.
            number, _, index = chosen[0].partition("_")
            indices = ",".join(name.partition("_")[2] for name in chosen)
            try:
                pyslurm.slurm_kill_job2((f"{number}_[{indices}]" if index else number).encode(), 9)
            except ValueError as error:
                if not re.search("already|Invalid job id", str(error)):
                    raise


def _own_jobs(pyslurm: Any) -> list[Any]:
    return [job for job in pyslurm.Jobs.load().values() if job.user_id == os.getuid()]


def _id(job: Any) -> str:
    if not job.array_id:
        return str(job.id)
    # pyslurm gives None for element 0.
    return f"{job.array_id}_[{job.array_tasks_waiting or job.array_task_id or 0}]"


def _unfolded(word: str) -> Iterator[str]:
    """The ids in a word like 7_[0-2,9]."""
    number, _, elements = word.partition("_")
    if not elements:
        yield number
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", elements):
        yield from (
            f"{number}_{index}" for index in range(int(first), int(last or first) + 1, int(step or 1))
        )


def main(command: str, *arguments: str) -> None:
    try:
        import pyslurm  # type: ignore[import-not-found, unused-ignore]
    except ImportError as error:
        sys.exit(f"pyslurm does not import: {error}.")
    options = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    if "clusters" in options:
        sys.exit("pyslurm: cannot reach another cluster. Use Slurm's commands.")
    action = {"check": check, "sbatch": sbatch, "squeue": squeue, "scancel": scancel}[command]
    try:
        action(pyslurm, options, [word for word in arguments if not word.startswith("--")])
    except Exception as error:  # its classes differ between releases
        sys.exit(f"pyslurm: error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
