"""Where the MPI launcher goes in a Command's line. The rest of the line runs once, and not on each rank."""

from __future__ import annotations

import os
import re

from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.shell.lexer import Hole, ShellScript
from hpcflow.util.errors import HpcflowError

LAUNCHER = "launcher"  # the name of the template's field
LAUNCHER_WORDS = '"${hpcflow_launcher[@]}"'
KEEP_LAUNCHER = 'hpcflow_launcher=("$@"); set --\n'  # the script gets the launcher as its arguments
_ESCAPE = re.compile(r"\\.", re.DOTALL)
# These two search a line whose quoted parts are masked.
_COMPOUND = re.compile(r"[;|\n]|(?<![<>])&(?!>)|^(\w+=|[(]|time\s)")
_OWN_LAUNCHER = re.compile(r"(?<![^\s/;&|(])(mpirun|mpiexec|srun|ibrun)\s")
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash "$@"; exec sh "$@"'


def with_launcher(line: str, step: str, image: str) -> str:
    """The line of a Command with ranks, with {launcher} put first if the line is one simple command.

    A line that has {launcher}, or a launcher of its own, is left as it is.
    """
    bare = _mask_quotes(line)
    if f"{{{LAUNCHER}}}" in line or (_OWN_LAUNCHER.search(bare) and not image):
        return line
    if _COMPOUND.search(bare) or _OWN_LAUNCHER.search(bare):
        raise HpcflowError(
            f"{step} has ranks, but its command does not show which program they are for.\n"
            f"  Write {{{LAUNCHER}}} before that program, in place of any mpirun."
        )
    return f"{{{LAUNCHER}}} {line}"


def _mask_quotes(line: str) -> str:
    """The line with "_" in place of each quoted text and each escaped character."""
    script = ShellScript(line, bash=True)
    pieces = [
        "_" if isinstance(piece, Hole) or _ESCAPE.fullmatch(piece) else piece for piece in script.pieces
    ]
    for construct in script.constructs:
        if construct.opener in ("'", "$'", '"'):
            pieces[construct.start : construct.end] = ["_"] + [""] * (construct.end - construct.start - 1)
    return "".join(pieces)


def run_script(ctx: Context, script: str) -> Outcome:
    """Run a Command's script file with bash, or with sh in an image that has no bash."""
    resources, arguments = ctx.resources, [script]
    if resources.signal:
        # The signal is for the script's programs. Bash would die of it, and they would then be killed.
        arguments = ["-c", f'trap : {resources.signal_number}; trap "exit 143" TERM; . "./$0"', script]
    if resources.image and resources.ranks == 1:
        return ctx.run(["sh", "-c", _BASH_OR_SH, "sh", *arguments], os.environ)
    return ctx.run(["bash", *arguments], os.environ, launches=resources.ranks > 1)
