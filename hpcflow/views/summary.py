"""A run in a few rows, one for each set of similar groups, and how those rows are drawn.

The head saves the summary from time to time, so that `status` need not load a large run.
"""

from __future__ import annotations

import contextlib
import re
import textwrap
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TypeVar

import msgspec
from msgspec import Struct

from hpcflow.graph.model import GROUP_SHIFT
from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import DONE, NO_PARENT, PUBLISHED, READY, RUNNING, WAITING, GraphNode, TaskGraph
from hpcflow.util.units import counted, format_time
from hpcflow.views.console import Screen, as_text, one_line
from hpcflow.views.wording import (
    by_label,
    count_states,
    jobs_in_words,
    not_done,
    overall_state,
    run_errors,
    tasks_in_words,
    why_waiting,
)

NAME_SAMPLES = 8  # how many of a set's names its pattern is made from
T = TypeVar("T")
MOST_ROWS = 50
LARGE_RUN = 10_000  # from this many tasks on, `status` reads the saved summary
BAR_WIDTH = 12
# A character for each state, so that a bar can be read without colour.
_BAR_CHARACTERS = {
    "done": "━",
    "failed": "x",
    "skipped": "~",
    "cancelled": "-",
    "running": "╸",
    "waiting": "·",
}


class GroupSet:
    """Groups that are shown as one: a parent's children of one kind, or the iterations of a loop."""

    def __init__(self, kind: str, parent: GroupSet | None, hidden: bool) -> None:
        self.kind, self.parent, self.hidden = kind, parent, hidden
        self.nodes: list[GraphNode] = []
        self.states: list[bytearray] = []  # the nodes' own arrays, which change in place

    @property
    def name(self) -> str:
        """The groups' names, with * where they differ."""
        nodes = [*self.nodes[:: len(self.nodes) // NAME_SAMPLES + 1], self.nodes[-1]]
        return pattern_for([node.group.name for node in nodes])

    @property
    def title(self) -> str:
        """The name, and the kind where a pattern leaves it unclear."""
        name, kind = self.name, self.kind.rpartition(".")[2]
        return f"{name} ({kind})" if name.endswith("*") and kind not in name else name

    def counts(self) -> list[int]:
        return count_states(b"".join(self.states))


class GroupSets:
    """Sorts a graph's groups into sets. Call `update` when the graph has grown."""

    def __init__(self, graph: TaskGraph) -> None:
        self._graph = graph
        self._rebuilds = graph.rebuilds
        self._by_key: dict[object, GroupSet] = {}
        self.by_number: list[GroupSet] = []  # each group's set, by the group's number
        self.update()

    def update(self) -> None:
        graph, by_key, by_number = self._graph, self._by_key, self.by_number
        if self._rebuilds != graph.rebuilds:
            self._rebuilds = graph.rebuilds
            by_key.clear()
            by_number.clear()
        for node in graph.nodes[len(by_number) :]:
            group = node.group
            parent = None if node.parent == NO_PARENT else by_number[node.parent >> GROUP_SHIFT]
            while parent and parent.hidden:
                parent = parent.parent
            key = (parent, group.kind or self._own_name(node), group.origin, group.hidden)
            if key not in by_key:
                by_key[key] = _ancestor(parent, group.kind) or GroupSet(group.kind, parent, group.hidden)
            group_set = by_key[key]
            by_number.append(group_set)
            if not node.removed:
                group_set.nodes.append(node)
                group_set.states.append(node.states)

    def _own_name(self, node: GraphNode) -> str:
        """A group's name, without its parent's name at the start."""
        return node.group.name.removeprefix(
            "" if node.parent == NO_PARENT else self._graph.name_of(node.parent)
        )

    def listed(self) -> list[GroupSet]:
        """The sets that users see, in order of creation."""
        return [
            group_set
            for group_set in dict.fromkeys(self._by_key.values())
            if group_set.nodes and not group_set.hidden
        ]


def _ancestor(group_set: GroupSet | None, kind: str) -> GroupSet | None:
    """The nearest set of this kind, from `group_set` upwards. So a recursive step makes only one set."""
    while group_set and group_set.kind != kind:
        group_set = group_set.parent
    return group_set


def pattern_for(names: Sequence[str]) -> str:
    """The names, with * where they differ."""
    if len(set(names)) == 1:
        return names[0]
    split = [re.findall(r"\d+|[^\W\d]+|.", name, re.DOTALL) for name in names]
    if len(set(map(len, split))) == 1:
        words = [column[0] if len(set(column)) == 1 else "*" for column in zip(*split, strict=True)]
    else:
        start = _common_start(split)
        end = _common_start([words[len(start) :][::-1] for words in split])
        words = [*start, "*", *reversed(end)]
    return re.sub(r"\*+", "*", "".join(words))


def _common_start(lists: list[list[str]]) -> list[str]:
    return [
        column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    ]


class SummaryRow(Struct, omit_defaults=True):
    """The tasks of one GroupSet."""

    name: str
    counts: list[int]  # by state
    why: str = ""  # what they wait for
    left: float | None = None  # the estimated seconds until all have ended


class RunSummary(Struct, kw_only=True):
    """What `status` and the live display show. It is stored as summary.json."""

    epoch: int = 0  # of the head that saved it
    at: float  # when it was made, or when the run ended
    began: float
    ending: str  # empty until the run has ended
    site: str
    counts: list[int]
    rows: list[SummaryRow]
    groups: int  # the number of group sets, including those that got no row
    jobs: str
    notes: list[str]

    @property
    def is_large(self) -> bool:
        return sum(self.counts) >= LARGE_RUN


class _TimeLeftEstimator:
    """Estimates when a set's tasks will all have ended, from the rate at which they have ended so far."""

    def __init__(self, now: float, ended: int) -> None:
        self.began = self.changed = now
        self.before = self.ended = ended

    def left(self, now: float, counts: Sequence[int]) -> float | None:
        ended, remaining = sum(counts[DONE:]), sum(counts[:DONE])
        if ended != self.ended:
            self.changed, self.ended = now, ended
        elif ended == self.before and not counts[RUNNING]:
            self.began = now  # the wait in the queue does not count
        if ended <= self.before:
            return None
        left = remaining * (self.changed - self.began) / (ended - self.before) - (now - self.changed)
        return left if left > 0 else None


class Summariser:
    """Makes summaries of a changing state. Estimates of the time left need more than one call."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._group_sets = GroupSets(state.graph)
        self._estimators: dict[GroupSet, _TimeLeftEstimator] = {}
        self._names: dict[GroupSet, str] = {}

    def summarise(self, most: int | None = MOST_ROWS) -> RunSummary:
        state, now = self._state, time.monotonic()
        self._group_sets.update()
        self._names.clear()
        counts = {group_set: group_set.counts() for group_set in self._group_sets.listed()}
        rows = []
        for group_set in most_relevant(list(counts), counts.__getitem__, most):
            own = counts[group_set]
            estimator = self._estimators.setdefault(group_set, _TimeLeftEstimator(now, sum(own[DONE:])))
            why = one_line(self._why(group_set, own))
            rows.append(SummaryRow(one_line(group_set.title), own, why, estimator.left(now, own)))
        return RunSummary(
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

    def _why(self, group_set: GroupSet, counts: Sequence[int]) -> str:
        """What holds up the tasks that are nearest to running."""
        for wanted in (READY, PUBLISHED, WAITING, RUNNING):
            if counts[wanted]:
                node = next(node for node in group_set.nodes if wanted in node.states)
                return why_waiting(self._state, node.first + node.states.index(wanted), self._name_of)
        return ""

    def _name_of(self, node: GraphNode) -> str:
        group_set = self._group_sets.by_number[node.number]
        if group_set not in self._names:
            self._names[group_set] = group_set.title if group_set.nodes else node.group.name
        return self._names[group_set]


def most_relevant(items: list[T], counts_of: Callable[[T], Sequence[int]], most: int | None) -> list[T]:
    """Choose up to `most` items, in their own order. Failed ones win, then running, queued and waiting."""
    if most is None or len(items) <= most:
        return items
    ranks = {"failed": 0, "running": 1, "queued": 2, "waiting": 3}
    best = sorted(range(len(items)), key=lambda at: ranks.get(overall_state(counts_of(items[at])), 4))[:most]
    return [items[at] for at in sorted(best)]


def summarise_with_causes(layout: Layout, state: RunState, most: int | None = MOST_ROWS) -> RunSummary:
    """A summary with a note for each cause of failure, which means reading the failed tasks' logs."""
    from hpcflow.views.failures import MOST_CAUSES, find_causes

    summary = Summariser(state).summarise(most)
    causes = find_causes(layout, state)
    for cause in causes[:MOST_CAUSES]:
        more = f" and {len(cause.tasks) - 1:,} more" if cause.tasks[1:] else ""
        allowed = ", as the workflow allows" if cause.failure_allowed else ""
        summary.notes.append(f"{state.graph.name_of(cause.tasks[0])}{more} failed{allowed}: {cause.line}")
    if rest := sum(len(cause.tasks) for cause in causes[MOST_CAUSES:]):
        summary.notes.append(f"{counted(rest, 'other task')} failed in other ways.")
    summary.notes += run_errors(state)
    return summary


def save_final_summary(layout: Layout, state: RunState, epoch: int) -> None:
    """Save the summary of a run that has ended, if the run is large."""
    if sum(state.graph.counts) >= LARGE_RUN:
        save_summary(layout, summarise_with_causes(layout, state), epoch)


def save_summary(layout: Layout, summary: RunSummary, epoch: int) -> None:
    summary.epoch = epoch
    with contextlib.suppress(OSError):  # `status` can do without it
        write_whole(_summary_path(layout), [msgspec.json.encode(summary)], 0o600)


def load_summary(layout: Layout, epoch: int) -> RunSummary | None:
    """The saved summary, if the head of this epoch saved one."""
    with contextlib.suppress(OSError, msgspec.DecodeError), open(_summary_path(layout), "rb") as file:
        summary = msgspec.json.decode(file.read(), type=RunSummary)
        return summary if summary.epoch == epoch else None
    return None


def _summary_path(layout: Layout) -> str:
    return f"{layout.private}/summary.json"


def draw_summary(screen: Screen, summary: RunSummary, height: int | None = None) -> list[str]:
    """The lines for the rows and the totals. The least relevant rows are dropped to fit in `height`."""
    totals = tasks_in_words(summary.counts) + f"\n{summary.jobs}"
    ending = [screen.paint(line, "bold") for line in wrapped(screen, totals)]
    rows = summary.rows
    while True:
        lines = _draw_rows(screen, rows)
        if len(rows) < summary.groups:
            lines.append(screen.paint(f"... and {counted(summary.groups - len(rows), 'more group')}", "dim"))
        excess = 0 if height is None else len(lines) + len(ending) - height
        if excess <= 0 or not rows:
            return lines + ending
        rows = most_relevant(rows, lambda row: row.counts, max(0, len(rows) - (excess + 1) // 2))


def wrapped(screen: Screen, text: str, margin: str = "") -> list[str]:
    width = max(20, screen.size.columns - 1)
    return [
        line
        for paragraph in as_text(text).splitlines()
        for line in textwrap.wrap(
            paragraph, width, initial_indent=margin, subsequent_indent=margin or "  ", break_on_hyphens=False
        )
    ]


def _draw_rows(screen: Screen, rows: Sequence[SummaryRow]) -> list[str]:
    """A line for each row, with its name and bar. Remarks that do not fit go on further lines."""
    columns = screen.size.columns - 1
    fractions = [f"{row.counts[DONE]:,}/{sum(row.counts):,}" for row in rows]
    fraction_width = max(map(len, fractions), default=0)
    name_width = min(max((len(row.name) for row in rows), default=0), max(12, columns * 2 // 5))
    used = name_width + BAR_WIDTH + fraction_width + 6
    lines, previous_why = [], ""
    for row, fraction in zip(rows, fractions, strict=True):
        name = row.name if len(row.name) <= name_width else "…" + row.name[1 - name_width :]
        line = f"{name:<{name_width}}  {_bar(screen, row.counts)}  {fraction:>{fraction_width}}"
        parts = [(f"{count:,} {label}", label) for label, count in not_done(row.counts)]
        if len(parts) == 1 and not row.counts[DONE]:  # the count would only repeat the total
            label = parts[0][1]
            parts = [] if label == "waiting" and row.why else [(label, label)]
        if row.left is not None:
            parts.append((f"~{format_time(_rounded(row.left))} left", "bold"))
        if row.why:
            parts.append(
                ("likewise" if row.why == previous_why and len(previous_why) > 40 else row.why, "dim")
            )
        previous_why = row.why
        fitting = len(parts)
        while fitting and used + len(", ".join(text for text, _ in parts[:fitting])) > columns:
            fitting -= 1
        lines.append(f"{line}  {', '.join(screen.paint(*part) for part in parts[:fitting])}".rstrip())
        rest = ", ".join(text for text, _ in parts[fitting:])
        lines += (screen.paint(line, "dim") for line in wrapped(screen, rest, "    "))
    return lines


def _bar(screen: Screen, counts: Sequence[int]) -> str:
    found, total = by_label(counts), sum(counts) or 1
    found["waiting"] = found.get("waiting", 0) + found.pop("queued", 0)
    # Each state that occurs gets at least one character, so that one failure in a million shows.
    widths = {
        label: max(1, round(BAR_WIDTH * found[label] / total))
        for label in _BAR_CHARACTERS
        if found.get(label)
    }
    widths = widths or {"skipped": BAR_WIDTH}
    widths[max(widths, key=widths.__getitem__)] += BAR_WIDTH - sum(widths.values())
    return "".join(screen.paint(_BAR_CHARACTERS[label] * width, label) for label, width in widths.items())


def _rounded(seconds: float) -> float:
    """Round to seconds or minutes, so that an estimate does not look exact."""
    return max(1, round(seconds)) if seconds < 90 else round(seconds / 60) * 60
