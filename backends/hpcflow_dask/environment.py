"""What a runner takes from the user's shell, and what from the worker that it runs on."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase

from hpcflow.backend import JOB_END
from hpcflow.util.host import GPU_VARIABLES

# These describe one host or one batch job.
OF_A_HOST = (
    *("HOSTNAME", "HOST", "TMPDIR", "TMP", "XDG_RUNTIME_DIR", "KRB5CCNAME", *GPU_VARIABLES, JOB_END),
    *("SLURM_*", "SLURMD_*", "SRUN_*", "PMI_*", "PMIX_*", "PBS_*", "LSB_*", "_CONDOR_*", "OAR_*", "MOAB_*"),
    *("SGE_*", "JOB_ID", "JOB_NAME", "NSLOTS", "NHOSTS", "QUEUE", "PE", "PE_HOSTFILE"),
)
_OF_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_", "SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID")


def as_exports(env: Mapping[str, str]) -> str:
    """A script that gives a batch job the user's environment, which only Slurm passes on by itself."""
    return "".join(
        f"export {name}={shlex.quote(value)}\n"
        for name, value in env.items()
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
        and not any(fnmatchcase(name, pattern) for pattern in (*OF_A_HOST, *_OF_THE_SHELL))
    )


def setup_lines(lines: tuple[str, ...]) -> list[str]:
    """The site's set-up lines, each of which stops the job if it fails."""
    complaint = "hpcflow: this set-up line of the site file failed: $hpcflow_line"
    stop = f'{{ echo "{complaint}" >&2; exit 1; }}'
    return [f'hpcflow_line={shlex.quote(line)}; eval "$hpcflow_line" || {stop}' for line in lines]
