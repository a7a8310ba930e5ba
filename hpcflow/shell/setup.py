"""Set-up lines, such as `module load`, from a site file or a task's software."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

_COMPLAINT = "hpcflow: this set-up line of the site file failed"
SITE_LINE_FAILED = f'echo "{_COMPLAINT}: $BASH_COMMAND" >&2'


def stop_on_failure(lines: Iterable[str], report: str = SITE_LINE_FAILED) -> list[str]:
    """`lines` for a bash script, which runs `report` and exits with 1 as soon as one of them fails.

    Only the lines themselves count, which `set -e` cannot do: commands fail harmlessly within the
    files that they source, such as those of `module` and `conda`.
    """
    handler = f"(( ${{#BASH_SOURCE[@]}} > hpcflow_depth )) || {{ {report}; exit 1; }}"
    opening = f"hpcflow_depth=${{#BASH_SOURCE[@]}}; trap {shlex.quote(handler)} ERR"
    kept = [line.rstrip("\n") for line in lines]
    return [opening, *kept, "trap - ERR"] if kept else []


def stop_on_failure_in_any_shell(lines: Iterable[str]) -> list[str]:
    """A site's `lines` for a script whose shell is not ours to choose, and so may have no ERR trap.

    dask-jobqueue gives HTCondor's jobs to /bin/sh, for one. Here a line fails if its last command does.
    """
    stop = f'{{ echo "{_COMPLAINT}: $hpcflow_line" >&2; exit 1; }}'
    return [f'hpcflow_line={shlex.quote(line)}; eval "$hpcflow_line" || {stop}' for line in lines]
