"""`ls`: a row for each task."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from hpcflow.graph.values import END, Value
from hpcflow.instance.journal import Heard
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.instance.markers import Finished, Hello, Started
from hpcflow.state.loading import read_journal, unheard
from hpcflow.state.run import RunState, describe
from hpcflow.state.tasks import DONE, RUNNING
from hpcflow.views.counts import LABELS


def read_rows(layout: Layout) -> Iterator[dict[str, object]]:
    read_manifest(layout)
    state = RunState()
    hellos: dict[str, Hello] = {}
    last: dict[int, tuple[str, Started | Finished]] = {}
    for record in chain((r for records, _ in read_journal(layout) for r in records), unheard(layout, state)):
        state.apply(record)
        for marker in record.markers if isinstance(record, Heard) else ():
            assert isinstance(record, Heard)
            if isinstance(marker, Hello):
                hellos[record.runner] = marker
            elif isinstance(marker, Started | Finished):
                last[marker.task] = record.runner, marker
    for node in state.graph.nodes:
        outputs = {name: v.json for name, v in node.values.items() if name != END and isinstance(v, Value)}
        for task in state.graph.tasks_of(node) if node.listed else ():
            now, past = state.graph.state_of(task), state.pasts.get(task)
            runner, seen = last.get(task, ("", None))
            hello = hellos.get(runner)
            outcome = past.outcome if past and now != DONE else None
            yield {
                "name": state.graph.name_of(task),
                "state": LABELS[now],
                "attempts": (past.attempts if past else 0) + (now in (RUNNING, DONE)),
                "exit_code": seen.outcome.exit_code if isinstance(seen, Finished) else None,
                "reason": describe(outcome) if outcome else None,
                "job": hello and hello.job,
                "host": hello and hello.host,
                "output": outputs.get("return", outputs or None),
            }
