"""Set-up lines, such as `module load`, from a site file or a task's software."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

SITE_LINE_FAILED = 'echo "hpcflow: this set-up line of the site file failed: $BASH_COMMAND" >&2'


def stop_on_failure(lines: Iterable[str], report: str = SITE_LINE_FAILED) -> list[str]:
    """`lines` for a bash script, which runs `report` and exits with 1 as soon as one of them fails.

    Only the lines themselves count, which `set -e` cannot do: commands fail harmlessly within the
    files that they source, such as those of `module` and `conda`.
    """
    handler = f"(( ${{#BASH_SOURCE[@]}} > hpcflow_depth )) || {{ {report}; exit 1; }}"
    opening = f"hpcflow_depth=${{#BASH_SOURCE[@]}}; trap {shlex.quote(handler)} ERR"
    kept = [line.rstrip("\n") for line in lines]
    return [opening, *kept, "trap - ERR"] if kept else []
