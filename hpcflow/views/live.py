"""The head's own view of its run: drawn on a terminal, and saved for `status`."""

from __future__ import annotations

import time

from hpcflow.instance.layout import Layout
from hpcflow.state.run_state import RunState
from hpcflow.util.units import format_time
from hpcflow.views.board import draw_board
from hpcflow.views.screen import Screen
from hpcflow.views.summary import Summariser, save_summary

MOST_LINES = 20
SAVE_EVERY = 2.0


class LiveDisplay:
    def __init__(self, layout: Layout, state: RunState, epoch: int, screen: Screen) -> None:
        self._layout, self._epoch, self._screen = layout, epoch, screen
        self._summariser = Summariser(state)
        self._saved: object = None
        self._saved_at = -SAVE_EVERY
        self._drawn: object = None
        self.held = False  # a task has printed half a line

    def update(self, elapsed: float) -> float:
        """Returns the seconds until the next update."""
        began, screen = time.process_time(), self._screen
        summary = self._summariser.summarise()
        standing = (
            [(row.counts, row.why) for row in summary.rows],
            summary.counts,
            summary.jobs,
            summary.notes,
        )
        if standing != self._saved and elapsed - self._saved_at >= SAVE_EVERY:
            self._saved, self._saved_at = standing, elapsed
            save_summary(self._layout, summary, self._epoch)
        if screen.is_terminal and not self.held:
            lines = draw_board(screen, summary, min(MOST_LINES, screen.size.lines - 3))
            screen.redraw([*lines, screen.paint(f"{format_time(round(elapsed))} so far", "dim")])
        changed, self._drawn = standing != self._drawn, standing
        # This may take a twentieth of the head's time, and far less while it only waits.
        cost = time.process_time() - began
        return max(0.2 if screen.is_terminal else 1, 20 * cost) if changed else max(1, 200 * cost)
