"""Writing to a terminal or a pipe, which may close at any time."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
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


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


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


def first_few(names: Iterable[str], most: int) -> str:
    """Like "a, b, ...". It reads at most one name more than it shows."""
    few = list(islice(names, most + 1))
    return ", ".join([*few[:most], "..."] if len(few) > most else few)


def indented(text: str, margin: str) -> str:
    return "\n".join(margin + line for line in text.splitlines())


def shown_path(path: str) -> str:
    """A path as the user would type it: relative if it is in the current folder, and quoted if need be."""
    with contextlib.suppress(OSError):
        path = path.removeprefix(os.getcwd() + "/")
    return path if re.fullmatch(r"[\w@%+=:,./#-]+", path) else "'" + path.replace("'", "'\\''") + "'"


_STYLE_CODES = {
    "bold": "1",
    "dim": "2",
    "waiting": "2",
    "queued": "33",
    "running": "36",
    "done": "32",
    "failed": "1;31",
    "skipped": "2",
    "cancelled": "35",
    "interrupted": "33",
}


class Screen:
    """An output stream, with colours and redrawing if it is a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._coloured = self.is_terminal and not os.environ.get("NO_COLOR")
        self._drawn = 0

    @property
    def size(self) -> os.terminal_size:
        """Unlimited for a pipe, and for a terminal that reports no size."""
        try:
            columns, lines = os.get_terminal_size(self.stream.fileno())
        except (OSError, ValueError):
            columns = lines = 0
        return os.terminal_size((columns or sys.maxsize, lines or sys.maxsize))

    def paint(self, text: str, style: str) -> str:
        """Colour the text. `style` is the label of a state, "bold" or "dim"."""
        return f"\x1b[{_STYLE_CODES[style]}m{text}\x1b[0m" if self._coloured and text else text

    def redraw(self, lines: Sequence[str]) -> bool:
        """Replace what was drawn last. Wrapping is off meanwhile, so that the count of lines is true."""
        lines = lines[: self.size.lines - 1]
        back = f"\x1b[{self._drawn}F" if self._drawn else ""
        # Erase line by line: tmux copies the screen to its history when it is erased from the top corner.
        spare = self._drawn - len(lines)
        rest = "\x1b[2K\n" * spare + f"\x1b[{spare}F" if spare > 0 else ""
        self._drawn = len(lines)
        text = "".join(f"\x1b[2K{line}\n" for line in lines)
        return write(self.stream, f"{back}\x1b[?7l{text}\x1b[?7h{rest}")

    def clear(self) -> None:
        if self._drawn:
            self.redraw([])


def draw_table(screen: Screen, columns: Mapping[str, list[str]], right: Collection[str] = ()) -> list[str]:
    """The heading, and a line for each row. On a terminal the last column is cut to fit."""
    padded: list[list[str]] = []
    used = 0
    for at, (title, cells) in enumerate(columns.items(), 1):
        cells = [title.upper(), *cells]
        width = max(map(len, cells))
        if title in right:
            texts = [cell.rjust(width) for cell in cells]
        elif at < len(columns):
            texts = [cell.ljust(width) for cell in cells]
        elif at > 1 and width > (room := max(12, screen.size.columns - 1 - used)):
            texts = [shortened(cell, room) for cell in cells]
        else:
            texts = cells
        if title == "state" and screen.is_terminal:
            texts[1:] = map(screen.paint, texts[1:], cells[1:])
        padded.append(texts)
        used += width + 2
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    lines[0] = screen.paint(lines[0], "bold")
    return lines
