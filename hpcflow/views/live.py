"""The display that the head keeps up to date on a terminal."""

from __future__ import annotations

import sys

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hpcflow.state.run import RunState
from hpcflow.state.tasks import DONE
from hpcflow.units import format_time
from hpcflow.views.console import write
from hpcflow.views.counts import jobs_in_words, tasks_in_words


class LiveDisplay:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._console = Console(stderr=True)
        self._height = 0
        self.held = False  # a task has printed half a line

    def draw(self, elapsed: float) -> None:
        if self.held:
            return
        counts = self._state.graph.counts
        table = Table.grid(padding=(0, 1))
        bar = ProgressBar(sum(counts) or 1, sum(counts[DONE:]), width=20)
        table.add_row(bar, Text(format_time(round(elapsed))), Text(tasks_in_words(counts)))
        with self._console.capture() as drawing:
            self._console.print(table)
            if jobs := jobs_in_words(self._state):
                self._console.print(Text(jobs))
        text = drawing.get()
        write(sys.stderr, self._erasure() + text)
        self._height = text.count("\n")

    def clear(self) -> None:
        write(sys.stderr, self._erasure())
        self._height = 0

    def _erasure(self) -> str:
        return f"\x1b[{self._height}F\x1b[J" if self._height else ""
