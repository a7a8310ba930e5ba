"""Writing to a terminal or a pipe, which may close at any time."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import TextIO

_CONTROLS = r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def write(stream: TextIO, text: str) -> bool:
    """Write and flush. Returns False if the terminal or pipe has closed."""
    try:
        stream.write(text)
        stream.flush()
    except UnicodeEncodeError:
        return write(stream, text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
    except OSError:  # a closed terminal or pipe must not end the run
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def say(text: str) -> None:
    """Print a line of progress or an error, on stderr."""
    write(sys.stderr, text + "\n")


def show(text: str) -> None:
    """Print a line of results, on stdout."""
    write(sys.stdout, text + "\n")


def as_text(text: str) -> str:
    """Remove escape sequences and control characters, so that a task's output cannot steer the terminal."""
    return re.sub(_CONTROLS, "", text)


def one_line(text: str) -> str:
    return text if text.isprintable() else re.sub(r"\s+", " ", as_text(text))


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def indented(text: str, margin: str) -> str:
    return "\n".join(margin + line for line in text.splitlines())


def shown_path(path: str) -> str:
    """A path as the user would type it: relative if it is in the current folder, and quoted if need be."""
    with contextlib.suppress(OSError):
        path = path.removeprefix(os.getcwd() + "/")
    return path if re.fullmatch(r"[\w@%+=:,./#-]+", path) else "'" + path.replace("'", "'\\''") + "'"
