"""`graph`: the diagram of a workflow or a run, as DOT, as SVG or as a page. Graphviz lays it out."""

from __future__ import annotations

import contextlib
import html
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from typing import cast

from hpcflow.graph.diagram import Arrow, Box, Diagram, Drawing, Figure, Spot
from hpcflow.graph.front_end import Workflow
from hpcflow.graph.model import GROUP_SHIFT
from hpcflow.graph.values import Value
from hpcflow.state.task_graph import NO_PARENT, GraphNode, TaskGraph
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.views.console import one_line, shortened
from hpcflow.views.loading import LoadedRun
from hpcflow.views.report.markup import Markup, joined, legend, page, tag
from hpcflow.views.summary import GroupSets
from hpcflow.views.wording import by_label, count_states, overall_state, tasks_in_words

MOST_SEPARATE_GROUPS = 30  # with more groups than this, similar ones share a figure
MAX_PARTS = 5000  # figures and arrows
LONGEST_LINE = 48
QUICK_LAYOUT_ABOVE = 150  # figures and arrows; a neat layout of more takes too long
INK, FAINT, CONTROL = "#1f2933", "#5f6b7a", "#b45309"
# The fill and the outline.
STATE_COLOURS = {
    "done": ("#dcf5e3", "#2f8f4e"),
    "running": ("#d9ecff", "#1f74d1"),
    "queued": ("#fff3cc", "#b58a00"),
    "waiting": ("#ffffff", "#8793a1"),
    "failed": ("#ffdedb", "#cf2f25"),
    "cancelled": ("#efe4f7", "#8a56b3"),
    "skipped": ("#e9ecef", "#a4adb8"),
}
_BOXES = {
    "workflow": 'style="rounded,filled" fillcolor="#f6f8fa" color="#9aa5b1"',
    "branch": 'style="rounded,filled,dashed" fillcolor="#fffdf7" color="#d0a15f"',
    "loop": 'style="rounded,filled" fillcolor="#fff8ea" color="#c98a2e" penwidth=1.6',
}
_CONTROL_ARROW = (
    f'class=control style=dashed arrowhead=empty arrowtail=empty color="{CONTROL}" fontcolor="{CONTROL}"'
)
_SHAPES = {
    "task": 'shape=box style="rounded,filled"',
    "condition": 'shape=hexagon style=filled margin="0.02,0.02"',
    "variable": 'shape=ellipse style=filled margin="0.05,0.02" height=0.3',
    "end": 'shape=plaintext height=0.2 margin="0.02,0.02"',
}


def _drawing(front_end: str) -> Drawing | None:
    """The front end's own module for diagrams, if it has one."""
    name = f"hpcflow.{front_end}.drawing"
    return cast(Drawing, importlib.import_module(name)) if importlib.util.find_spec(name) else None


def diagram_of_workflow(front_end: str, workflow: Workflow) -> Diagram:
    """The diagram of all that is known before a workflow runs."""
    if drawing := _drawing(front_end):
        return drawing.sketch(workflow)
    diagram, groups = Diagram(), workflow.outline()
    for group in groups:
        figure = diagram.add(Spot((), group.name), group)
        figure.lines = [group.kind, *["creates its children as it runs"] * group.grows]
    diagram.join(groups)
    return diagram


def diagram_of_run(run: LoadedRun) -> Diagram:
    """The diagram of the groups that a run has created, with their tasks' states."""
    graph, drawing = run.graph, _drawing(run.manifest.front_end)
    diagram = drawing.trace(list(graph.specs())) if drawing else _parent_child_diagram(graph)
    for figure in diagram.figures.values():
        figure.counts = count_states(b"".join([graph.named(group.name).states for group in figure.groups]))
    return diagram


def _parent_child_diagram(graph: TaskGraph) -> Diagram:
    """The diagram for a front end that draws none itself: each parent shares a box with its children."""
    nodes = [node for node in graph.nodes if not (node.removed or node.group.hidden)]
    if len(nodes) <= MOST_SEPARATE_GROUPS:
        figure_nodes, names = [[node] for node in nodes], [node.group.name for node in nodes]
    else:
        group_sets = GroupSets(graph).listed()
        figure_nodes, names = [each.nodes for each in group_sets], [each.title for each in group_sets]
    figure_of = {node.number: at for at, members in enumerate(figure_nodes) for node in members}
    parents = [figure_of.get(_listed_parent(graph, members[0])) for members in figure_nodes]
    diagram, spots, with_children = Diagram(), dict[int, Spot](), set(parents)
    for at, (members, name, parent) in enumerate(zip(figure_nodes, names, parents, strict=True)):
        boxes = spots[parent].boxes if parent in spots else ()
        if parent is not None and at in with_children:
            boxes += (Box("workflow", name),)
        spots[at] = Spot(boxes, name)
        figure = diagram.add(spots[at], members[0].group)
        figure.groups += (node.group for node in members[1:])
        figure.lines = [kind] if (kind := members[0].group.kind) not in name else []
    diagram.join(graph.specs())
    fed = {arrow.target for arrow in diagram.arrows if arrow.source != arrow.target}
    for at, parent in enumerate(parents):
        if parent is not None and spots[at] not in fed:
            diagram.arrows[Arrow(spots[parent], spots[at], control=True)] = None
        # An output that is a child's promise passes that child's data on.
        values = (value for node in figure_nodes[at] for value in node.values.values())
        promised = (name for value in values if type(value) is Value for name, _ in value.needs)
        for source in dict.fromkeys(figure_of.get(graph.numbers.get(name, -1)) for name in promised):
            if source is not None:
                diagram.arrows[Arrow(spots[source], spots[at])] = None
    return diagram


def _listed_parent(graph: TaskGraph, node: GraphNode) -> int:
    """The number of a group's nearest ancestor that is not hidden."""
    while node.parent != NO_PARENT and graph.node_of(node.parent).group.hidden:
        node = graph.node_of(node.parent)
    return node.parent >> GROUP_SHIFT


class _Subgraph:
    """A box of the diagram, with the figures and boxes directly inside it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.spots: list[Spot] = []
        self.inner: dict[Box, _Subgraph] = {}


def to_dot(diagram: Diagram) -> str:
    ids = {spot: f"n{at}" for at, spot in enumerate(diagram.figures)}
    subgraphs = {tuple[Box, ...](): _Subgraph("")}
    for spot in diagram.figures:
        for depth, box in enumerate(spot.boxes):
            if (boxes := spot.boxes[: depth + 1]) not in subgraphs:
                subgraphs[boxes] = subgraphs[boxes[:-1]].inner[box] = _Subgraph(f"cluster_{len(subgraphs)}")
        subgraphs[spot.boxes].spots.append(spot)

    def contents(subgraph: _Subgraph, margin: str) -> Iterator[str]:
        for spot in subgraph.spots:
            yield f"{margin}{ids[spot]} [{_node_attributes(spot, diagram.figures[spot])}]"
        for box, inner in subgraph.inner.items():
            title = _label_text(box.label if box.kind == "workflow" else f"{box.kind} {box.label}")
            yield f"{margin}subgraph {inner.name} {{"
            yield f"{margin}  graph [label=<{title}> penwidth=1 {_BOXES[box.kind]}]"
            yield from contents(inner, margin + "  ")
            yield f"{margin}}}"

    def edge(arrow: Arrow) -> str:
        style = [_CONTROL_ARROW if arrow.control else "class=data"]
        if arrow.label:
            style.append(f"label=< {_label_text(arrow.label)} >")
        tail, head = (arrow.source, arrow.source_box), (arrow.target, arrow.target_box)
        if arrow.backward:  # laid out the other way round, so that the flow stays downward
            tail, head = head, tail
            style.append("dir=back")
        for key, (spot, box), (other, _) in (("ltail", tail, head), ("lhead", head, tail)):
            if box is not None and other.boxes[: box + 1] != spot.boxes[: box + 1]:
                style.append(f"{key}={subgraphs[spot.boxes[: box + 1]].name}")
        return f"  {ids[tail[0]]} -> {ids[head[0]]} [{' '.join(style)}]"

    quick = " splines=line nslimit=1 nslimit1=1 mclimit=0.1" if size_of(diagram) > QUICK_LAYOUT_ABOVE else ""
    font = 'fontname="Helvetica"'
    lines = [
        "digraph workflow {",
        f'  graph [{font} fontsize=11 fontcolor="{FAINT}" labeljust=l compound=true newrank=true '
        f"ranksep=0.35 nodesep=0.3 pad=0.1{quick}]",
        f'  node [{font} fontsize=12 fontcolor="{INK}" margin="0.18,0.06"]',
        f'  edge [{font} fontsize=10 color="{FAINT}" fontcolor="{FAINT}" arrowsize=0.7]',
        *contents(subgraphs[()], "  "),
        *map(edge, diagram.arrows),
    ]
    return "\n".join([*lines, "}\n"])


def to_svg(diagram: Diagram) -> str:
    """Lay a diagram out with Graphviz. Raises HpcflowError if that is missing or cannot be loaded."""
    otherwise = "Or write the graph to a .dot file, and lay that out elsewhere."
    try:
        import pygraphviz  # type: ignore[import-untyped]
    except ModuleNotFoundError:
        raise HpcflowError(
            "drawing a graph needs pygraphviz, from hpcflow's extra `graph`, which is not installed.\n"
            f"  Install it with: {sys.executable} -m pip install 'pygraphviz>=2.0'\n  {otherwise}"
        ) from None
    except ImportError as error:
        raise HpcflowError(
            f"Graphviz cannot be loaded here ({error}).\n"
            "  It needs GLib and X11: on Debian, the packages libglib2.0-0, libxext6 and libxrender1.\n"
            f"  {otherwise}"
        ) from None

    with _stderr_silenced():
        svg: str = pygraphviz.AGraph(string=to_dot(diagram)).draw(format="svg", prog="dot").decode()
    # Titles and comments would only show our own names for things.
    return re.sub(r"<title>.*?</title>\n?|<!--.*?-->\n?", "", svg[svg.index("<svg") :], flags=re.DOTALL)


@contextlib.contextmanager
def _stderr_silenced() -> Iterator[None]:
    """Discard stderr, where Graphviz's libraries warn about the system's font settings."""
    kept = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _node_attributes(spot: Spot, figure: Figure) -> str:
    total = sum(group.count for group in figure.groups)
    lines = list(figure.lines)
    colours = ("#eef2ff", "#7c86c9") if figure.kind == "variable" else ("#ffffff", FAINT)
    if figure.counts is not None:
        state = overall_state(figure.counts)
        colours = STATE_COLOURS[state]
        mixed = len(by_label(figure.counts)) > 1
        lines.append(
            tasks_in_words(figure.counts) if mixed else state if total == 1 else f"{total:,} {state}"
        )
    elif figure.groups and total != 1:
        lines.append(f"\N{MULTIPLICATION SIGN} {total:,}")
    title = _label_text(spot.label)
    rows = [f"<b>{title}</b>" if figure.kind in ("task", "condition") else title]
    rows += (f'<font point-size="10" color="{FAINT}">{_label_text(line)}</font>' for line in lines if line)
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    label = f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'
    stacked = " peripheries=2" * (total > 1)
    return f'label={label} {_SHAPES[figure.kind]} fillcolor="{colours[0]}" color="{colours[1]}"{stacked}'


def _label_text(text: str) -> str:
    """Shorten text for a label, and escape the markup and backslashes that Graphviz would interpret."""
    text = one_line(text)
    if len(text) > LONGEST_LINE:
        text = shortened(text, LONGEST_LINE // 2) + text[-LONGEST_LINE // 2 :]
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return html.escape(printable, quote=False).replace("\\", "\\\\") or " "


def render_graph(name: str, diagram: Diagram, form: str) -> str:
    """The text of the file to write. `form` is "dot", "svg" or "html"."""
    if form == "dot":
        return to_dot(diagram)
    if size_of(diagram) > MAX_PARTS:
        cause = (
            f"this graph has {size_of(diagram):,} nodes and arrows, and at most {MAX_PARTS:,} are laid out."
        )
        raise InputError(Problem(cause, "Write it to a .dot file, for a tool that is made for large graphs."))
    if form == "svg":
        return to_svg(diagram)
    return page(f"{name}: graph", tag("h1", name), tag("section", graph_figure(diagram), class_="wide"))


def size_of(diagram: Diagram) -> int:
    return len(diagram.figures) + len(diagram.arrows)


def graph_figure(diagram: Diagram) -> Markup:
    """The diagram as a part of a page, with its legend."""
    states = {
        overall_state(figure.counts) for figure in diagram.figures.values() if figure.counts is not None
    }
    entries = [
        (f"background:{fill};border:1px solid {line}", state)
        for state, (fill, line) in STATE_COLOURS.items()
        if state in states
    ]
    for control, text, line in ((False, "data", f"solid {FAINT}"), (True, "control", f"dashed {CONTROL}")):
        if any(arrow.control == control for arrow in diagram.arrows):
            entries.append((f"height:0;width:22px;border-top:2px {line}", text))
    zoom = tag("label", Markup('<input type="checkbox">'), " Full size", class_="zoom")
    return joined([zoom, legend(entries), tag("div", Markup(to_svg(diagram)), class_="graph scroll")])
