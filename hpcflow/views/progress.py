"""Progress while the head runs: a live display on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hpcflow.instance.epochs import list_heads
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import Manifest
from hpcflow.instance.markers import Finished, Marker, Printed, Started
from hpcflow.state.run_state import RunState
from hpcflow.util.units import format_time
from hpcflow.views.console import one_line, say, shown_path, write
from hpcflow.views.counts import duration, jobs_in_words, tasks_in_words
from hpcflow.views.screen import Screen

if TYPE_CHECKING:
    from hpcflow.views.live import LiveDisplay

DRAW_AFTER = 0.4  # a run that is over sooner is not worth drawing
LOG_AFTER = 1.0
OBSERVE_EVERY = 3.0
MOST_EVENTS = 200
_ENDINGS = {"ok": "done", "lost": "lost", "cancelled": "cancelled"}


class ProgressDisplay:
    def __init__(
        self, layout: Layout, manifest: Manifest, state: RunState, observe: Callable[[], None]
    ) -> None:
        self._layout, self._state, self._observe = layout, state, observe
        self._epoch = list_heads(layout)[0][-1]
        self._began = self._logged_at = self._observed_at = time.monotonic()
        self._screen = Screen(sys.stderr)
        self._live: LiveDisplay | None = None
        self._last_line = self._complaint = ""
        self._observed_open = -1
        self._stopping = False
        self._events_left = MOST_EVENTS
        self._started: set[int] = set()
        state.invalidator.changes.clear()
        site = state.settings.site
        say(f"Running {manifest.name} on {site.name or site.backend}, in {shown_path(layout.root)}")

    def tick(self, complaint: str) -> float:
        now, state = time.monotonic(), self._state
        self._announce(complaint or state.refusal)
        if now - self._observed_at >= OBSERVE_EVERY and state.graph.open != self._observed_open:
            self._observed_at, self._observed_open = now, state.graph.open
            self._observe()
        elapsed = now - self._began
        if (early := (DRAW_AFTER if self._screen.is_terminal else LOG_AFTER) - elapsed) > 0:
            return early
        if self._live is None:
            from hpcflow.views.live import LiveDisplay

            self._live = LiveDisplay(self._layout, state, self._epoch, self._screen)
        if not self._screen.is_terminal and now - self._logged_at >= min(60, max(1, elapsed / 10)):
            line = "; ".join(filter(None, [tasks_in_words(state.graph.counts), jobs_in_words(state)]))
            if line != self._last_line:
                self._last_line, self._logged_at = line, now
                say(f"[{format_time(round(elapsed))}] {line}")
        return self._live.update(elapsed)

    def heard(self, markers: list[Marker]) -> None:
        """Relay what steps print, and say when the first few start and end."""
        for marker in markers:
            if self._events_left and isinstance(marker, Started | Printed | Finished):
                self._report(marker)
            if type(marker) is Printed:
                self._relay(marker)

    def _report(self, marker: Started | Printed | Finished) -> None:
        """A task's first sign is its start, since a quick one sends no `Started`."""
        graph, task = self._state.graph, marker.task
        group = graph.node_of(task).group
        if group.hidden or not group.relays:
            return
        name = one_line(graph.name_of(task))
        lines = [] if task in self._started else [f"{name} started"]
        self._started.add(task)
        if isinstance(marker, Finished):
            self._started.remove(task)
            ending = _ENDINGS.get(marker.outcome.reason, "failed")
            lines.append(f"{name} {ending} ({duration(marker.seconds)})")
        self._events_left = max(0, self._events_left - len(lines))
        if not self._events_left:
            lines.append("Further starts and ends are not shown: `hpcflow ls` lists them.")
        if lines:
            self._screen.clear()
            say("\n".join(lines))

    def _relay(self, marker: Printed) -> None:
        self._screen.clear()
        write(sys.stdout if marker.stream == 1 else sys.stderr, marker.text)
        if self._live:
            self._live.held = not marker.text.endswith("\n")

    def close(self) -> None:
        self._announce(self._complaint)
        self._screen.clear()

    def _announce(self, complaint: str) -> None:
        state = self._state
        news = [f"{name} runs again: {why}" for name, why in state.invalidator.changes]
        state.invalidator.changes.clear()
        if complaint and complaint != self._complaint:
            news.append(f"Waiting for the scheduler, which says: {complaint}")
        if state.stopping and not self._stopping and state.stopping.ending == "cancelled":
            news.append("Cancelling the run's jobs.")
        self._complaint, self._stopping = complaint, state.stopping is not None
        if news:
            self._screen.clear()
            say("\n".join(news))
