"""The commented site file that `hpcflow site init` writes."""

from __future__ import annotations

from hpcflow.site.model import Site
from hpcflow.site.writing import key_texts
from hpcflow_slurm.connection import connection_of

_EXPLAINED = {
    "limits": "A limit that is missing here is learnt from the scheduler's refusals.",
    "partitions": "A task goes to the first that can hold it. One that is not automatic must be named.",
}
# For each key that the cluster does not state: what it is for, and an example.
_SUGGESTED = {
    "account": ("The project to charge.", "account: {account}"),
    "qos": ("", "qos: normal"),
    "python": (
        "The Python on nodes, if they cannot run the one that runs hpcflow.",
        "python: /PATH/bin/python",
    ),
    "setup": ("Shell lines that every job runs first.", "setup:\n  - module load gcc"),
    "sbatch": (
        "Options of sbatch to add, omit or rename.",
        "sbatch:\n  mail-type: FAIL\n  mem: false\n  gres: {{rename: gpus-per-node}}",
    ),
    "profiles": (
        "Settings that a task can ask for by name.",
        "profiles:\n  big: {{partition: {partition}, constraint: bigmem}}",
    ),
    "tasks": ("What tasks get, by a pattern of their names.", 'tasks:\n  "Assemble*": {{cpus: 8, time: 4h}}'),
    "timing": ("How often to ask the scheduler about jobs.", "timing:\n  poll: 60s"),
}


def commented_text(site: Site, pyslurm_fits: bool) -> str:
    """A first site file: what the cluster said, and then the usual additions as comments."""
    connection, stated = connection_of(site), key_texts(site)
    parts = [
        f"# The cluster {connection.cluster}, as its Slurm {connection.version} describes it.\n"
        "# Every key is optional: what you remove is asked of the cluster at each run.\n"
    ]
    for key, text in stated.items():
        parts.append((f"\n# {_EXPLAINED[key]}\n" if key in _EXPLAINED else "") + text)
    names = {
        "account": " or ".join(connection.accounts) or "NAME",
        "partition": next(iter(site.partitions), "NAME"),
    }
    suggested = {key: pair for key, pair in _SUGGESTED.items() if key not in stated}
    if pyslurm_fits:
        why = "The pyslurm here matches this cluster. It bypasses any wrapper around sbatch."
        suggested["slurm"] = (why, "slurm:\n  interface: pyslurm")
    for why, example in suggested.values():
        lines = [why] * bool(why) + example.format(**names).splitlines()
        parts.append("\n" * bool(why) + "".join(f"# {line}\n" for line in lines))
    return "".join(parts)
