"""Progress while the head runs: a live display on a terminal, plain lines anywhere else."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import Manifest
from hpcflow.instance.markers import Printed
from hpcflow.state.run import RunState
from hpcflow.units import format_time
from hpcflow.views.console import say, shown_path, write
from hpcflow.views.counts import jobs_in_words, tasks_in_words

if TYPE_CHECKING:
    from hpcflow.views.live import LiveDisplay

DRAW_AFTER = 0.4  # a run that is over sooner is not worth drawing
OBSERVE_EVERY = 3.0


class ProgressDisplay:
    def __init__(
        self, layout: Layout, manifest: Manifest, state: RunState, observe: Callable[[], None]
    ) -> None:
        self._state, self._observe = state, observe
        self._began = self._logged_at = self._observed_at = time.monotonic()
        self._on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._live: LiveDisplay | None = None
        self._last_line = self._complaint = ""
        self._observed_open = -1
        self._stopping = False
        state.reviser.changes.clear()
        site = state.settings.site
        say(f"Running {manifest.name} on {site.name or site.backend}, in {shown_path(layout.root)}")

    def tick(self, complaint: str) -> float:
        now, state = time.monotonic(), self._state
        self._announce(complaint or state.refusal)
        if now - self._observed_at >= OBSERVE_EVERY and state.graph.open != self._observed_open:
            self._observed_at, self._observed_open = now, state.graph.open
            self._observe()
        elapsed = now - self._began
        if elapsed < DRAW_AFTER:
            return DRAW_AFTER - elapsed
        line = ", ".join(filter(None, [tasks_in_words(state.graph.counts), jobs_in_words(state)]))
        if self._on_terminal:
            if self._live is None:
                from hpcflow.views.live import LiveDisplay

                self._live = LiveDisplay(state)
            changed, self._last_line = line != self._last_line, line
            self._live.draw(elapsed)
            # Drawing may take a twentieth of the head's time, and far less while it only waits.
            cost = time.monotonic() - now
            return max(0.2, 20 * cost) if changed else max(1, 200 * cost)
        if line != self._last_line and now - self._logged_at >= min(60, max(1, elapsed / 10)):
            self._last_line, self._logged_at = line, now
            say(f"[{format_time(elapsed)}] {line}")
        return 1

    def printed(self, marker: Printed) -> None:
        self._clear()
        write(sys.stdout if marker.stream == 1 else sys.stderr, marker.text)
        if self._live:
            self._live.held = not marker.text.endswith("\n")

    def close(self) -> None:
        self._clear()

    def _announce(self, complaint: str) -> None:
        state = self._state
        news = [f"{name} runs again: {why}" for name, why in state.reviser.changes]
        state.reviser.changes.clear()
        if complaint and complaint != self._complaint:
            news.append(f"Waiting for the scheduler, which says: {complaint}")
        if state.stopping and not self._stopping and state.stopping.ending == "cancelled":
            news.append("Cancelling the run's jobs.")
        self._complaint, self._stopping = complaint, state.stopping is not None
        if news:
            self._clear()
            say("\n".join(news))

    def _clear(self) -> None:
        if self._live:
            self._live.clear()
