"""`report`: a run on one page."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from hpcflow.util.errors import HpcflowError
from hpcflow.util.units import counted, format_size, format_time
from hpcflow.views.console import shortened
from hpcflow.views.counts import by_label, duration, tasks_in_words
from hpcflow.views.facts import clock_time
from hpcflow.views.failures import find_causes, names_of
from hpcflow.views.folding import Folds
from hpcflow.views.history import History
from hpcflow.views.pages.diagrams import diagram_of_run
from hpcflow.views.pages.dot import STATE_COLOURS
from hpcflow.views.pages.graph import graph_figure, size_of
from hpcflow.views.pages.jobs import Stint, stints_of
from hpcflow.views.pages.markup import Markup, joined, note, page, table, tag
from hpcflow.views.pages.timeline import Timeline
from hpcflow.views.pages.usage import Usage, usage_of
from hpcflow.views.reading import Run, folder_of
from hpcflow.views.summary import most_telling

MOST_GROUPS = 300
MOST_CAUSES = 50
MOST_PARTS = 1000  # of the graph
LONGEST_TEXT = 20_000
NOTHING = "\N{EN DASH}"


def render_report(run: Run) -> str:
    history, folds = History(run), Folds(run.graph)
    stints = stints_of(run, history)
    sections = {
        "Results": _results(run),
        "Failures": joined(_failures(run)),
        "Groups": _groups(run, history, folds),
        "Timeline": Timeline(run, folds, stints).render() if stints else note("No job has started."),
        "Graph": _graph(run),
    }
    return page(
        f"{run.manifest.name}: {run.label}",
        _heading(run),
        tag("div", *_tiles(run, stints), class_="tiles"),
        *(
            tag("section", tag("h2", title), body, id=title.lower())
            for title, body in sections.items()
            if body
        ),
    )


def _heading(run: Run) -> Markup:
    site, (fill, line) = run.state.settings.site, STATE_COLOURS.get(run.label, STATE_COLOURS["queued"])
    badge = tag("span", run.label, class_="badge", style=f"background:{fill};border-color:{line}")
    began = f", started {clock_time(run.state.began)}" if run.state.began else ""
    where = f"{os.path.basename(run.layout.root)}, on {site.name or site.backend}{began}"
    return tag("header", tag("h1", run.manifest.name, " ", badge), note(where))


def _tiles(run: Run, stints: Sequence[Stint]) -> Iterator[Markup]:
    def tile(title: str, value: str, detail: str) -> Markup:
        return tag("div", tag("h3", title), tag("b", value), tag("small", detail), class_="tile")

    state, paid = run.state, [stint for stint in stints if not stint.beside_head]
    end = state.ended.at if state.ended else max((stint.end for stint in stints), default=state.began)
    waits = sorted(stint.start - stint.submitted for stint in paid)
    allocated, used = sum(stint.allocated for stint in paid), sum(stint.used for stint in paid)
    states = ", ".join(
        f"{count:,}\N{NO-BREAK SPACE}{label}" for label, count in by_label(run.graph.counts).items()
    )
    queued = f"median wait {format_time(waits[len(waits) // 2])}" if waits else ""
    yield tile("Tasks", f"{sum(run.graph.counts):,}", states)
    yield tile("Time", format_time(max(0, end - state.began)), "start to end" if state.ended else "so far")
    yield tile("Jobs", f"{len({stint.job for stint in paid}):,}", queued)
    yield tile("Allocated", _hours(allocated), "core-hours")
    for title, seconds in (("Used", used), ("Idle", allocated - used)):
        yield tile(title, _hours(seconds), f"core-hours, {seconds / (allocated or 1):.0%}")


def _hours(seconds: float) -> str:
    hours = max(0, seconds) / 3600
    return (
        f"{hours:,.0f}"
        if hours >= 100
        else f"{hours:.{3 if hours >= 1 else 2}g}"
        if hours >= 0.001 or not hours
        else "< 0.001"
    )


def _results(run: Run) -> Markup:
    state = run.state
    reasons = [_block(end.why, "error") for end in (state.stopping, state.ended) if end and end.why]
    results = state.ended.results.strip("-\n") if state.ended else ""
    return joined([*reasons, _block(results, "results")])


def _block(text: str, class_: str) -> Markup:
    return tag("pre", shortened(text, LONGEST_TEXT), class_=class_) if text else Markup()


def _failures(run: Run) -> Iterator[Markup]:
    causes = find_causes(run.layout, run.state)
    for cause in causes[:MOST_CAUSES]:
        first, allowed = cause.tasks[0], " (the workflow allows it)" * cause.failure_allowed
        folder = os.path.relpath(folder_of(run.layout, run.state, first), run.layout.root)
        stderr = f"The end of the stderr of {run.graph.name_of(first)}, in {folder}:"
        yield tag(
            "article",
            tag(
                "h3",
                tag("span", counted(len(cause.tasks), "task"), class_="count"),
                shortened(cause.line, 300),
                allowed,
            ),
            note(names_of(run.state, cause.tasks, 8)),
            _block(cause.error if cause.error != cause.ending else "", "error"),
            *([note(stderr), _block(cause.stderr, "stderr")] if cause.stderr else []),
        )
    if rest := sum(len(cause.tasks) for cause in causes[MOST_CAUSES:]):
        yield note(f"{counted(rest, 'more task')} failed in other ways: `hpcflow ls -s failed` lists them.")


def _groups(run: Run, history: History, folds: Folds) -> Markup:
    counts = {fold: fold.counts() for fold in folds.listed()}
    shown = most_telling(list(counts), counts.__getitem__, MOST_GROUPS)
    titles = ("Group", "Tasks", "Memory asked", "Peak", "Time asked", "Median", "Longest", "Ask next time")
    rows = (
        (shortened(fold.title, 200), _progress(counts[fold]), *_usage_cells(usage_of(run, history, fold)))
        for fold in shown
    )
    text = (
        "The advice is the highest peak plus a quarter and the longest time plus a half, or twice what a "
        "task ran out of. A peak is that of a task's largest process: allow for more if it starts several."
    )
    more = f" {counted(len(counts) - len(shown), 'more group')} not shown." * (len(shown) < len(counts))
    return joined([table(titles, rows, "groups"), note(text + more)])


def _progress(counts: Sequence[int]) -> Markup:
    found = by_label(counts)
    parts = (
        tag("i", style=f"flex:{found[label]};background:{'none' if label == 'waiting' else line}")
        for label, (_, line) in STATE_COLOURS.items()
        if label in found
    )
    return joined([tag("span", *parts, class_="bar"), tasks_in_words(counts)])


def _usage_cells(usage: Usage | None) -> list[str]:
    if usage is None:
        return [NOTHING] * 6
    advice = [
        f"cpus: {usage.next_cpus}" * bool(usage.next_cpus),
        f"memory: {format_size(usage.next_memory)}" * bool(usage.next_memory),
        f"time: {format_time(usage.next_seconds)}" * bool(usage.next_seconds),
    ]
    return [
        *(format_size(size) if size else NOTHING for size in (usage.asked.memory_bytes, usage.memory)),
        *(
            duration(time) if time else NOTHING
            for time in (usage.asked.seconds, usage.typical, usage.longest)
        ),
        NOTHING if usage.asked.local else tag("code", ", ".join(filter(None, advice))),
    ]


def _graph(run: Run) -> Markup:
    diagram = diagram_of_run(run)
    if size_of(diagram) > MOST_PARTS:
        return note(
            f"With {size_of(diagram):,} nodes and arrows it is too large for this page. Try `hpcflow graph`."
        )
    try:
        return graph_figure(diagram)
    except HpcflowError as error:
        return note(str(error))
