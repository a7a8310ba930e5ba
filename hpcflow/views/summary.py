"""Where a run stands, in a few rows. The head saves them, so that `status` need not load a large run."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import DONE, PUBLISHED, READY, RUNNING, WAITING, GraphNode
from hpcflow.util.units import counted
from hpcflow.views.console import one_line
from hpcflow.views.counts import jobs_in_words, overall
from hpcflow.views.folding import Fold, Folds
from hpcflow.views.waiting import why_waiting

T = TypeVar("T")
MOST_ROWS = 50
LARGE = 10_000  # tasks


class Row(Struct, omit_defaults=True):
    name: str
    counts: list[int]
    why: str = ""
    left: float | None = None  # seconds


class Summary(Struct, kw_only=True):
    epoch: int = 0
    at: float  # when it was made, or when the run ended
    began: float
    ending: str
    site: str
    counts: list[int]
    rows: list[Row]
    groups: int  # with those that have no row
    jobs: str
    notes: list[str]

    @property
    def is_large(self) -> bool:
        return sum(self.counts) >= LARGE


class _Pace:
    """How quickly the tasks of one fold end."""

    def __init__(self, now: float, ended: int) -> None:
        self.began = self.changed = now
        self.before = self.ended = ended

    def left(self, now: float, counts: Sequence[int]) -> float | None:
        ended, remaining = sum(counts[DONE:]), sum(counts[:DONE])
        if ended != self.ended:
            self.changed, self.ended = now, ended
        elif ended == self.before and not counts[RUNNING]:
            self.began = now
        if ended <= self.before:
            return None
        left = remaining * (self.changed - self.began) / (ended - self.before) - (now - self.changed)
        return left if left > 0 else None


class Summariser:
    """Knows the time left once it has been asked a few times."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._folds = Folds(state.graph)
        self._paces: dict[Fold, _Pace] = {}
        self._names: dict[Fold, str] = {}

    def summarise(self, most: int | None = MOST_ROWS) -> Summary:
        state, now = self._state, time.monotonic()
        self._folds.update()
        self._names.clear()
        counts = {fold: fold.counts() for fold in self._folds.listed()}
        rows = []
        for fold in most_telling(list(counts), counts.__getitem__, most):
            pace = self._paces.setdefault(fold, _Pace(now, sum(counts[fold][DONE:])))
            why = one_line(self._why(fold, counts[fold]))
            rows.append(Row(one_line(fold.title), counts[fold], why, pace.left(now, counts[fold])))
        return Summary(
            at=state.ended.at if state.ended else time.time(),
            began=state.began,
            ending=state.ended.ending if state.ended else "",
            site=state.settings.site.name or state.settings.site.backend,
            counts=list(state.graph.counts),
            rows=rows,
            groups=len(counts),
            jobs=jobs_in_words(state),
            notes=[f"The scheduler says: {state.refusal}"] if state.refusal and not state.ended else [],
        )

    def _why(self, fold: Fold, counts: Sequence[int]) -> str:
        """What holds up the tasks that are nearest to running."""
        for wanted in (READY, PUBLISHED, WAITING, RUNNING):
            if counts[wanted]:
                node = next(node for node in fold.nodes if wanted in node.states)
                return why_waiting(self._state, node.first + node.states.index(wanted), self._name_of)
        return ""

    def _name_of(self, node: GraphNode) -> str:
        fold = self._folds.by_number[node.number]
        if fold not in self._names:
            self._names[fold] = fold.title if fold.nodes else node.group.name
        return self._names[fold]


def most_telling(items: list[T], counts_of: Callable[[T], Sequence[int]], most: int | None) -> list[T]:
    """If not all fit: those that have failed or are under way, then those to come. The order stays."""
    if most is None or len(items) <= most:
        return items
    ranks = {"failed": 0, "running": 1, "queued": 2, "waiting": 3}
    best = sorted(range(len(items)), key=lambda at: ranks.get(overall(counts_of(items[at])), 4))[:most]
    return [items[at] for at in sorted(best)]


def summarise_with_causes(layout: Layout, state: RunState, most: int | None = MOST_ROWS) -> Summary:
    from hpcflow.views.failures import MOST_CAUSES, find_causes

    summary = Summariser(state).summarise(most)
    causes = find_causes(layout, state)
    for cause in causes[:MOST_CAUSES]:
        more = f" and {len(cause.tasks) - 1:,} more" if cause.tasks[1:] else ""
        allowed = ", as the workflow allows" if cause.failure_allowed else ""
        summary.notes.append(f"{state.graph.name_of(cause.tasks[0])}{more} failed{allowed}: {cause.line}")
    if rest := sum(len(cause.tasks) for cause in causes[MOST_CAUSES:]):
        summary.notes.append(f"{counted(rest, 'other task')} failed in other ways.")
    summary.notes += [why for end in (state.stopping, state.ended) if end and (why := end.why)]
    return summary


def save_final_summary(layout: Layout, state: RunState, epoch: int) -> None:
    if sum(state.graph.counts) >= LARGE:
        save_summary(layout, summarise_with_causes(layout, state), epoch)


def save_summary(layout: Layout, summary: Summary, epoch: int) -> None:
    summary.epoch = epoch
    with contextlib.suppress(OSError):  # it only saves time
        write_whole(_path(layout), [msgspec.json.encode(summary)], 0o600)


def saved_summary(layout: Layout, epoch: int) -> Summary | None:
    with contextlib.suppress(OSError, msgspec.DecodeError), open(_path(layout), "rb") as file:
        summary = msgspec.json.decode(file.read(), type=Summary)
        return summary if summary.epoch == epoch else None
    return None


def _path(layout: Layout) -> str:
    return f"{layout.private}/summary.json"
