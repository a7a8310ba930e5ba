"""A stream's size and colours, and redrawing in place."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TextIO

from hpcflow.views.console import write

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
