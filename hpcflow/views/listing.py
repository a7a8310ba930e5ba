"""`ls`: a row for each task."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from hpcflow.graph.model import NULL, REPLICA_MASK
from hpcflow.instance.logs import encode_lines
from hpcflow.state.task_graph import DONE
from hpcflow.util.errors import InputError, Problem, did_you_mean
from hpcflow.util.units import format_size, format_time
from hpcflow.views.console import one_line, shortened, show, shown_path, write
from hpcflow.views.counts import duration
from hpcflow.views.facts import Facts, clock_time, facts_of, last_printed
from hpcflow.views.history import History
from hpcflow.views.reading import Run, decision_of, folder_of, json_text
from hpcflow.views.screen import Screen
from hpcflow.views.table import draw_table

DEFAULT_COLUMNS = ("name", "state", "time", "result")
LONGEST_RESULT = 200
_NUMBERS = ("time", "cpu", "memory", "attempts", "exit", "needs")


def show_json(run: Run, tasks: Sequence[int]) -> None:
    write(sys.stdout, encode_lines([facts.listed for facts in facts_of(run, History(run), tasks)]).decode())


def show_table(run: Run, tasks: Sequence[int], titles: Sequence[str]) -> None:
    cells = _cells(run)
    for title in titles:
        if title not in cells:
            fix = did_you_mean(title, cells, f"Choose from: {', '.join(cells)}.")
            raise InputError(Problem(f"there is no column {title!r}.", fix, "--columns"))
    with_logs = "reason" in titles or "result" in titles
    rows = list(facts_of(run, History(run), tasks, with_logs, large="output" in titles))
    if rows:
        columns = {title: list(map(one_line, map(cells[title], rows))) for title in titles}
        show("\n".join(draw_table(Screen(sys.stdout), columns, _NUMBERS)))


def _cells(run: Run) -> dict[str, Callable[[Facts], str]]:
    def needs(facts: Facts) -> str:
        met = [
            run.graph.named(need.producer).states[facts.task & REPLICA_MASK] >= DONE
            if need.each
            else run.graph.value((need.producer, need.output)) is not None
            for need in facts.node.group.needs
        ]
        return f"{sum(met)}/{len(met)}"

    return {
        "name": lambda facts: facts.listed.name,
        "state": lambda facts: facts.listed.state,
        "needs": needs,
        "attempts": lambda facts: str(facts.listed.attempts),
        "exit": lambda facts: "" if facts.listed.exit_code is None else str(facts.listed.exit_code),
        "job": lambda facts: facts.listed.job or "",
        "host": lambda facts: facts.listed.host or "",
        "started": lambda facts: clock_time(facts.started) if facts.started else "",
        "time": lambda facts: "" if (took := facts.seconds) is None else duration(took),
        "cpu": lambda facts: format_time(facts.finished.cpu) if facts.finished else "",
        "memory": lambda facts: format_size(end.memory) if (end := facts.finished) and end.memory else "",
        "folder": lambda facts: shown_path(folder_of(run.layout, run.state, facts.task)),
        "run": lambda facts: run.describe(facts.task).get("run", ""),
        "branch": lambda facts: decision_of(facts.node),
        "output": lambda facts: _output(facts) or last_printed(run, facts),
        "reason": lambda facts: facts.listed.reason or "",
        "result": _result,
    }


def _output(facts: Facts) -> str:
    return "" if facts.listed.output is NULL else json_text(facts.listed.output)


def _result(facts: Facts) -> str:
    """The reason, or else the output and the branch that it led to."""
    if facts.listed.reason or facts.listed.output is NULL:
        return facts.listed.reason or ""
    branch = decision_of(facts.node)
    return shortened(_output(facts), 30 if branch else LONGEST_RESULT) + (branch and f" -> {branch}")
