"""From a component's arguments to an argv, with as few shells as give the same result as ST4SD's two."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from hpcflow.flowir.programs import TOO_LONG_FIX
from hpcflow.flowir.running.shell_text import HOLE, Datum, Line, Slot, quoted
from hpcflow.util.errors import HpcflowError

MAX_ARGUMENT = 128 * 1024 - 1  # Linux's limit on any one of them
LONG_SCRIPT = ".command.sh"
_PLAIN_WORDS = re.compile(r"[\w./,:+@%= -]*", re.ASCII)
_SPECIAL_IN_QUOTES = re.compile(r'["$`\\]')
_LAUNCHERS = ("mpirun", "mpiexec", "srun")
_MARK = f"hpcflow{os.urandom(8).hex()}"
_BLANKS = re.compile(r"[ \t\n]+")


def split_text(text: str, root: str) -> Datum:
    """A producer's output. It splits into words, but not inside the instance's own path."""
    if root in text:
        return Datum(text, [field.replace(HOLE, root) for field in _BLANKS.split(text.replace(root, HOLE))])
    return Datum(text, _BLANKS.split(text))


def expand(arguments: str, data: list[Datum], env: Mapping[str, str], root: str) -> tuple[str, list[Datum]]:
    """The double-quote pass: what `echo "ARGUMENTS"` prints, though `echo` here knows no escapes."""
    if not _SPECIAL_IN_QUOTES.search(arguments):
        return arguments, data
    line = Line(f'_say "{arguments}"', data, env)
    # Data outside command substitutions only passes through, so a numbered mark stands in for it.
    inside = {index for start, end in line.fed for index in range(start, end)}
    passing: list[Datum] = []
    for index, piece in enumerate(line.pieces):
        if isinstance(piece, Slot) and index not in inside:
            passing.append(piece.original)
            piece.datum, piece.quoting = Datum.whole(f"{_MARK}N{len(passing) - 1}N"), "double"
    if line.plain:
        text = " ".join(line.argv()[1:])
    else:
        for start, end in line.fed:  # what a command makes of data is data too
            line.pieces[start] = f"{_MARK}B{line.pieces[start]}"
            line.pieces[end - 1] = f"{line.pieces[end - 1]}{_MARK}E"
        text = _printed_by('_say() { printf "%s\\n" "$*"; }; ' + line.script(), env)
    found: list[Datum] = []

    def restore(match: re.Match[str]) -> str:
        number, output = match.groups()
        found.append(
            passing[int(number)]
            if number
            else Datum.whole(root)
            if output is None
            else split_text(output, root)
        )
        return HOLE

    # The instance's path may have come from any variable, such as $INSTANCE_DIR or $PWD.
    pattern = f"{_MARK}N(\\d+)N|{_MARK}B(.*?){_MARK}E|{re.escape(root)}"
    return re.sub(pattern, restore, text, flags=re.DOTALL), found


def _printed_by(script: str, env: Mapping[str, str]) -> str:
    import subprocess

    done = subprocess.run(_shell(script), env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise HpcflowError(
            f"the shell could not expand the arguments: {os.fsdecode(done.stderr).strip()}\n"
            'They are first read as if inside double quotes. Write \\" for a quote that the command '
            "should see, or set command.expandArguments: none."
        )
    return os.fsdecode(done.stdout).replace(HOLE, "").rstrip("\n")


def _shell(script: str) -> list[str]:
    encoded = os.fsencode(script)
    if len(encoded) <= MAX_ARGUMENT:
        return ["/bin/sh", "-c", script]
    with open(os.open(LONG_SCRIPT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(encoded)
    return ["/bin/sh", LONG_SCRIPT]


def argv_of(program: str | None, arguments: str, data: Sequence[Datum]) -> list[str]:
    """With no `program`, the arguments are the whole line."""
    if program and not data and _PLAIN_WORDS.fullmatch(arguments):
        return [program, *arguments.split()]
    line = _line(f"{quoted(program)} " if program else "", arguments, data)
    return line.argv() if line.plain and program else _shell(line.script())


def launching_shell(program: str, arguments: str, data: Sequence[Datum], image: str = "") -> list[str]:
    """A shell that puts its own arguments, an MPI launcher, before the program alone."""
    launcher = "" if os.path.basename(program) in _LAUNCHERS else '"$@" '
    if image and not launcher:
        raise HpcflowError(
            f"{program} must run outside the image.\nRemove it: numberProcesses starts the ranks."
        )
    argv = _shell(_line(f"{launcher}{quoted(program)} ", arguments, data).script())
    return [*argv, "sh"] if argv[1] == "-c" else argv


def _line(start: str, arguments: str, data: Sequence[Datum]) -> Line:
    return Line(start + arguments.rstrip("\n"), data)


def too_long(what: str) -> HpcflowError:
    return HpcflowError(f"{what} more than the kernel allows for a program's arguments.\n{TOO_LONG_FIX}")


def check_size(argv: Sequence[str]) -> None:
    if 4 * sum(map(len, argv)) + 9 * len(argv) < MAX_ARGUMENT:  # however it is encoded
        return
    sizes = [len(os.fsencode(word)) for word in argv]
    if max(sizes) > MAX_ARGUMENT:
        raise too_long(f"one argument has {max(sizes):,} bytes:")
    if (total := sum(sizes) + 9 * len(sizes)) > os.sysconf("SC_ARG_MAX"):
        raise too_long(f"its {len(sizes):,} arguments take {total:,} bytes:")
