"""The diagram of a workflow or a run, from its front end or else from who created what."""

from __future__ import annotations

import importlib
import importlib.util
from typing import cast

from hpcflow.graph.diagram import Arrow, Box, Diagram, Drawing, Spot
from hpcflow.graph.front_end import Workflow
from hpcflow.graph.model import GROUP_SHIFT
from hpcflow.graph.values import Value
from hpcflow.state.task_graph import NO_PARENT, GraphNode, TaskGraph
from hpcflow.views.folding import Folds, count_states
from hpcflow.views.reading import Run

FEW = 30  # groups, each of which may have a figure


def _drawing(front_end: str) -> Drawing | None:
    name = f"hpcflow.{front_end}.drawing"
    return cast(Drawing, importlib.import_module(name)) if importlib.util.find_spec(name) else None


def diagram_of_workflow(front_end: str, workflow: Workflow) -> Diagram:
    if drawing := _drawing(front_end):
        return drawing.sketch(workflow)
    diagram, groups = Diagram(), workflow.outline()
    for group in groups:
        figure = diagram.add(Spot((), group.name), group)
        figure.lines = [group.kind, *["creates its children as it runs"] * group.grows]
    diagram.join(groups)
    return diagram


def diagram_of_run(run: Run) -> Diagram:
    graph, drawing = run.graph, _drawing(run.manifest.front_end)
    diagram = drawing.trace(list(graph.specs())) if drawing else _family_tree(graph)
    for figure in diagram.figures.values():
        figure.counts = count_states(b"".join([graph.named(group.name).states for group in figure.groups]))
    return diagram


def _family_tree(graph: TaskGraph) -> Diagram:
    """A parent shares a box with its children. Unless there are few, those of one kind are one figure."""
    nodes = [node for node in graph.nodes if not (node.removed or node.group.hidden)]
    families = [[node] for node in nodes] if len(nodes) <= FEW else None
    folds = [] if families else Folds(graph).listed()
    families = families or [fold.nodes for fold in folds]
    names = [fold.title for fold in folds] or [node.group.name for node in nodes]
    family_of = {node.number: at for at, family in enumerate(families) for node in family}
    parents = [family_of.get(_listed_parent(graph, family[0])) for family in families]
    diagram, spots, with_children = Diagram(), dict[int, Spot](), set(parents)
    for at, (family, name, parent) in enumerate(zip(families, names, parents, strict=True)):
        boxes = spots[parent].boxes if parent in spots else ()
        if parent is not None and at in with_children:
            boxes += (Box("workflow", name),)
        spots[at] = Spot(boxes, name)
        figure = diagram.add(spots[at], family[0].group)
        figure.groups += (node.group for node in family[1:])
        figure.lines = [kind] if (kind := family[0].group.kind) not in name else []
    diagram.join(graph.specs())
    fed = {arrow.target for arrow in diagram.arrows if arrow.source != arrow.target}
    for at, parent in enumerate(parents):
        if parent is not None and spots[at] not in fed:
            diagram.arrows[Arrow(spots[parent], spots[at], control=True)] = None
        # An output that is a child's promise passes that child's data on.
        values = (value for node in families[at] for value in node.values.values())
        promised = (name for value in values if type(value) is Value for name, _ in value.needs)
        for source in dict.fromkeys(family_of.get(graph.numbers.get(name, -1)) for name in promised):
            if source is not None:
                diagram.arrows[Arrow(spots[source], spots[at])] = None
    return diagram


def _listed_parent(graph: TaskGraph, node: GraphNode) -> int:
    while node.parent != NO_PARENT and graph.node_of(node.parent).group.hidden:
        node = graph.node_of(node.parent)
    return node.parent >> GROUP_SHIFT
