"""A run's outputs, as Python objects."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcflow.graph.values import END, Value
from hpcflow.pytask.promised import closure, unpack_whole
from hpcflow.pytask.visiting import visiting
from hpcflow.state.task_graph import DONE, GraphNode
from hpcflow.views.loading import RETURN, LoadedRun, folder_of
from hpcflow.views.selection import name_filter


def results_of(run: LoadedRun) -> dict[str, Any]:
    """Of a run that has succeeded."""
    root, graph = run.layout.root, run.graph
    if run.manifest.front_end == "flowir":
        from hpcflow.flowir.front_end import key_outputs

        return {name: Path(path) for name, path in key_outputs(root).items()}
    with visiting(root):
        if run.manifest.front_end == "steps":
            from hpcflow.steps.naming import ROOT

            return _values(run, graph.named(ROOT))
        from hpcflow.branching.front_end import result_names

        return {name: _values(run, graph.named(name)).get(RETURN) for name in result_names(graph)}


def outputs_of(run: LoadedRun, patterns: Sequence[str]) -> dict[str, Any]:
    """Of the tasks that are done, by name."""
    graph, matches = run.graph, name_filter(patterns or ["*"])
    done = {
        name: task
        for task in graph.tasks_in(DONE)
        if graph.node_of(task).listed and matches(name := graph.name_of(task))
    }

    def output(task: int) -> object:
        node = graph.node_of(task)
        if node.group.front_end == "flowir":
            return Path(folder_of(run.layout, run.state, task))
        values = _values(run, node)
        return values.get(RETURN) if run.manifest.front_end == "branching" else values

    if run.manifest.front_end == "flowir":
        return {name: output(task) for name, task in done.items()}
    with visiting(run.layout.root):
        return {name: output(task) for name, task in done.items()}


def _values(run: LoadedRun, node: GraphNode) -> dict[str, Any]:
    """An output that holds a promise is left out until that has a value."""
    names = [RETURN] if run.manifest.front_end == "branching" else node.values
    values = {}
    for name in names:
        if name != END and isinstance(value := node.values.get(name), Value):
            inner = closure(value.needs, run.graph.value)
            if all(isinstance(each, Value) for each in inner.values()):
                values[name] = unpack_whole(run.layout.root, value, inner)
    return values
