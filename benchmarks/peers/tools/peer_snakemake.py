"""Snakemake with wildcard rules; on Slurm, short jobs are packed into group jobs."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
from pathlib import Path

import workloads as w

LOCAL = w.ALL
SLURM = (*w.SHELL, *w.PYTHON)
STDOUT = "logs/*.out"
VENV = True

HEADER = """\
import sys
sys.setrecursionlimit(1_000_000)  # a chain is resolved recursively
import workloads as w
wildcard_constraints:
    i=r"\\d+"
"""
PREVIOUS = 'lambda wc: f"data/link_{int(wc.i) - 1}"'
LINK = '"data/link_{i,[1-9][0-9]*}"'


def rule(name: str, **directives: str) -> str:
    body = "".join(f"    {key}:\n        {value}\n" for key, value in directives.items())
    return f"rule {name}:\n{body}"


def shell_rule(name: str, line: str, **directives: str) -> str:
    """A rule that runs `line`, where @I@ is the wildcard and @P@ the rule's parameter."""
    stem = f"logs/{name}_{{i}}" if "@I@" in line else f"logs/{name}"
    line = line.replace("{", "{{").replace("}", "}}")
    line = line.replace("@I@", "{wildcards.i}").replace("@P@", "{params[0]}")
    if "output" in directives:
        logs, redirect = f'"{stem}.out", "{stem}.err"', "exec > {log[0]} 2> {log[1]}"
    else:  # stdout is all that the task produces
        directives["output"] = f'"{stem}.out"'
        logs, redirect = f'"{stem}.err"', "exec > {output} 2> {log}"
    return rule(name, **directives, log=logs, shell=repr(f"{redirect}; {line}"))


def rules(cell: w.Cell) -> list[str]:
    """The workflow, target first. The rule that has many jobs is always called `task`."""
    n = cell.n
    if cell.workload in ("one", "fanout"):
        return [
            rule("all", input=f'expand("logs/task_{{i}}.out", i=range({n}))'),
            shell_rule("task", w.echo("@I@")),
        ]
    if cell.workload == "chain":
        previous = "lambda wc: int(wc.i) - 1"
        return [
            rule("all", input=f'"data/link_{n}"'),
            shell_rule("task", w.link("@I@", "@P@"), input=PREVIOUS, output=LINK, params=previous),
        ]
    if cell.workload == "pyfan":
        squares = f'expand("data/square_{{i}}", i=range({n}))'
        total = f'w.write("result", sum(w.read("square_%d" % x) for x in range({n})))'
        square = 'w.write("square_" + wildcards.i, w.square(int(wildcards.i)))'
        return [
            rule("all", input=squares, output='"data/result"', localrule="True", run=total),
            rule("task", output='"data/square_{i}"', run=square),
        ]
    if cell.workload == "pychain":
        last = f'w.write("result", w.read("link_{n}"))'
        step = 'w.write("link_" + wildcards.i, w.increment(w.read(Path(input[0]).name)))'
        return [
            rule("all", input=f'"data/link_{n}"', output='"data/result"', localrule="True", run=last),
            rule("task", input=PREVIOUS, output=LINK, run=step),
        ]
    replicas = f'expand("data/rep_{{i}}", i=range({2 * n}))'
    return [
        shell_rule("aggregate", w.AGGREGATE, input=replicas, output='"data/result"'),
        shell_rule("generate", w.GENERATE, output='"data/seed"'),
        shell_rule("task", w.replica("@I@"), input='"data/seed"', output='"data/rep_{i}"'),
    ]


def slurm_options(cell: w.Cell) -> list[str]:
    """One single-CPU group job per slot; a chain is connected, so it is one group job."""
    tasks = 2 * cell.n if cell.workload == "sweep" else cell.n
    return [
        "--executor=slurm",
        f"--jobs={cell.slots}",
        "--cores=1",
        "--groups=task=pack",
        f"--group-components=pack={math.ceil(tasks / cell.slots)}",
        *("--default-resources", "mem_mb=0", "disk_mb=0"),
        "--slurm-status-command=squeue",
        "--slurm-init-seconds-before-status-checks=1",
        "--seconds-between-status-checks=1",
    ]


def wrap_srun() -> None:
    """The jobstep plugin drops $SLURM_CONF before it calls srun; put it back."""
    conf, srun = shlex.quote(os.environ["SLURM_CONF"]), shlex.quote(str(shutil.which("srun")))
    wrapper = Path("bin", "srun")
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexport SLURM_CONF={conf}\nexec {srun} "$@"\n')
    wrapper.chmod(0o755)


def command(cell: w.Cell) -> list[str]:
    Path("Snakefile").write_text(HEADER + "".join(rules(cell)))
    argv = ["snakemake", "--scheduler=greedy", "--max-jobs-per-timespan=1000000/1s"]
    argv += ["--quiet", "rules", "host", "reason"]
    if cell.workload == "plan":
        argv.append("--dry-run")
    if cell.workload in w.PYTHON:
        argv.append("--force-use-threads")  # else each `run:` job starts a new Snakemake
    if cell.slurm:
        wrap_srun()
        return argv + slurm_options(cell)
    return [*argv, f"--cores={cell.slots}"]


def planned(output: str) -> int:
    match = re.search(r"^total\s+(\d+)", output, re.M)
    return int(match[1]) if match else 0
