"""`ls --csv`: a row for each task, with its parameters and outputs."""

from __future__ import annotations

import ast
import contextlib
import csv
import io
import re
import sys
from collections.abc import Sequence

from msgspec import Raw, json

from hpcflow.graph.model import NULL
from hpcflow.views.console import as_text, write
from hpcflow.views.facts import clock_time, facts_of, last_printed
from hpcflow.views.history import History
from hpcflow.views.reading import Run, decision_of, json_text

FIXED = "name state attempts exit_code reason job host started seconds cpu_seconds memory_bytes branch run"
_is_formula = re.compile(r"(?![-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\Z)(?:\s*[-=+@＝＋－＠]|[\t\n])").match  # noqa: RUF001


def show_csv(run: Run, tasks: Sequence[int]) -> None:
    rows: list[tuple[list[object], dict[str, str]]] = []
    for facts in facts_of(run, History(run), tasks, with_logs=True):
        listed, finished, parameters = facts.listed, facts.finished, dict(run.describe(facts.task))
        fixed: list[object] = [
            _inert(listed.name),
            listed.state,
            listed.attempts,
            listed.exit_code,
            _inert(listed.reason or ""),
            _inert(listed.job or ""),
            _inert(listed.host or ""),
            facts.started and clock_time(facts.started),
            finished and finished.seconds,
            finished and finished.cpu,
            (finished and finished.memory) or None,
            _inert(decision_of(facts.node)),
            _inert(parameters.pop("run", "")),
        ]
        varying = {f"input.{name}": _unquoted(text) for name, text in parameters.items()}
        if isinstance(listed.output, dict):
            varying.update((f"output.{name}", _plain(value)) for name, value in listed.output.items())
        elif listed.output is not NULL:
            varying["output"] = _plain(listed.output)
        elif printed := last_printed(run, facts):
            varying["output"] = printed
        rows.append((fixed, varying))
    titles = sorted(
        dict.fromkeys(title for _, varying in rows for title in varying), key=lambda title: title[0] == "o"
    )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*FIXED.split(), *map(_inert, titles)])
    writer.writerows(fixed + [_inert(varying.get(title, "")) for title in titles] for fixed, varying in rows)
    write(sys.stdout, text.getvalue())


def _unquoted(text: str) -> str:
    if text.startswith(("'", '"')):
        with contextlib.suppress(SyntaxError, ValueError):
            return str(ast.literal_eval(text))
    return text


def _plain(value: Raw) -> str:
    """A string without its quotes."""
    text = "" if value == NULL else json_text(value)
    return json.decode(text, type=str) if text.startswith('"') else text


def _inert(text: str) -> str:
    """A spreadsheet runs what looks like a formula, unless an apostrophe comes first."""
    text = text if text.isprintable() else as_text(text)
    return f"'{text}" if _is_formula(text) else text
