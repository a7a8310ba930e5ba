"""`report`: a run on one page."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from hpcflow.util.errors import HpcflowError
from hpcflow.util.units import counted, format_size, format_time
from hpcflow.views.console import shortened
from hpcflow.views.failures import find_causes, names_of
from hpcflow.views.history import RunHistory
from hpcflow.views.loading import LoadedRun, folder_of
from hpcflow.views.report.graph import STATE_COLOURS, diagram_of_run, graph_figure, size_of
from hpcflow.views.report.markup import Markup, joined, note, page, table, tag
from hpcflow.views.report.timeline import Timeline
from hpcflow.views.report.usage import GroupUsage, RunnerSpan, runner_spans, usage_of
from hpcflow.views.summary import GroupSets, most_relevant
from hpcflow.views.wording import by_label, clock_time, duration, run_errors, tasks_in_words

MOST_GROUPS = 300
MOST_CAUSES = 50
MOST_PARTS = 1000  # figures and arrows in the graph
LONGEST_TEXT = 20_000
NOTHING = "\N{EN DASH}"


def render_report(run: LoadedRun) -> str:
    history, group_sets = RunHistory(run), GroupSets(run.graph)
    runners = runner_spans(run, history)
    sections = {
        "Results": _results(run),
        "Failures": joined(_failures(run)),
        "Groups": _groups(run, history, group_sets),
        "Timeline": Timeline(run, group_sets, runners).render() if runners else note("No job has started."),
        "Graph": _graph(run),
    }
    return page(
        f"{run.manifest.name}: {run.label}",
        _heading(run),
        tag("div", *_tiles(run, runners), class_="tiles"),
        *(
            tag("section", tag("h2", title), body, id=title.lower())
            for title, body in sections.items()
            if body
        ),
    )


def _heading(run: LoadedRun) -> Markup:
    site, (fill, line) = run.state.settings.site, STATE_COLOURS.get(run.label, STATE_COLOURS["queued"])
    badge = tag("span", run.label, class_="badge", style=f"background:{fill};border-color:{line}")
    began = f", started {clock_time(run.state.began)}" if run.state.began else ""
    where = f"{os.path.basename(run.layout.root)}, on {site.name or site.backend}{began}"
    return tag("header", tag("h1", run.manifest.name, " ", badge), note(where))


def _tiles(run: LoadedRun, runners: Sequence[RunnerSpan]) -> Iterator[Markup]:
    """The headline figures: tasks, time, jobs and core-hours."""

    def tile(title: str, value: str, detail: str) -> Markup:
        return tag("div", tag("h3", title), tag("b", value), tag("small", detail), class_="tile")

    state, in_jobs = run.state, [runner for runner in runners if not runner.beside_head]
    end = state.ended.at if state.ended else max((runner.end for runner in runners), default=state.began)
    waits = sorted(runner.start - runner.submitted for runner in in_jobs)
    allocated, used = sum(runner.allocated for runner in in_jobs), sum(runner.used for runner in in_jobs)
    states = ", ".join(
        f"{count:,}\N{NO-BREAK SPACE}{label}" for label, count in by_label(run.graph.counts).items()
    )
    queued = f"median wait {format_time(waits[len(waits) // 2])}" if waits else ""
    yield tile("Tasks", f"{sum(run.graph.counts):,}", states)
    yield tile("Time", format_time(max(0, end - state.began)), "start to end" if state.ended else "so far")
    yield tile("Jobs", f"{len({runner.job for runner in in_jobs}):,}", queued)
    yield tile("Allocated", _hours(allocated), "core-hours")
    for title, seconds in (("Used", used), ("Idle", allocated - used)):
        yield tile(title, _hours(seconds), f"core-hours, {seconds / (allocated or 1):.0%}")


def _hours(seconds: float) -> str:
    hours = max(0, seconds) / 3600
    if hours >= 100:
        return f"{hours:,.0f}"
    if hours >= 1:
        return f"{hours:.3g}"
    return "< 0.001" if 0 < hours < 0.001 else f"{hours:.2g}"


def _results(run: LoadedRun) -> Markup:
    state = run.state
    reasons = [_block(why, "error") for why in run_errors(state)]
    results = state.ended.results.strip("-\n") if state.ended else ""
    return joined([*reasons, _block(results, "results")])


def _block(text: str, class_: str) -> Markup:
    return tag("pre", shortened(text, LONGEST_TEXT), class_=class_) if text else Markup()


def _failures(run: LoadedRun) -> Iterator[Markup]:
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


def _groups(run: LoadedRun, history: RunHistory, group_sets: GroupSets) -> Markup:
    """The table of each set's progress and use of resources."""
    counts = {group_set: group_set.counts() for group_set in group_sets.listed()}
    shown = most_relevant(list(counts), counts.__getitem__, MOST_GROUPS)
    titles = ("Group", "Tasks", "Memory asked", "Peak", "Time asked", "Median", "Longest", "Ask next time")
    rows = (
        (
            shortened(group_set.title, 200),
            _progress(counts[group_set]),
            *_usage_cells(usage_of(run, history, group_set)),
        )
        for group_set in shown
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


def _usage_cells(usage: GroupUsage | None) -> list[str]:
    if usage is None:
        return [NOTHING] * 6
    advice = [
        f"cpus: {usage.next_cpus}" * bool(usage.next_cpus),
        f"memory: {format_size(usage.next_memory)}" * bool(usage.next_memory),
        f"time: {format_time(usage.next_seconds)}" * bool(usage.next_seconds),
    ]
    return [
        *(format_size(size) if size else NOTHING for size in (usage.asked.memory_bytes, usage.memory)),
        *(duration(time) if time else NOTHING for time in (usage.asked.seconds, usage.median, usage.longest)),
        NOTHING if usage.asked.local else tag("code", ", ".join(filter(None, advice))),
    ]


def _graph(run: LoadedRun) -> Markup:
    diagram = diagram_of_run(run)
    if size_of(diagram) > MOST_PARTS:
        return note(
            f"With {size_of(diagram):,} nodes and arrows it is too large for this page. Try `hpcflow graph`."
        )
    try:
        return graph_figure(diagram)
    except HpcflowError as error:
        return note(str(error))
