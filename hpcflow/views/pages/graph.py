"""`graph`: a diagram as DOT, SVG or a page."""

from __future__ import annotations

from hpcflow.graph.diagram import Diagram
from hpcflow.util.errors import InputError, Problem
from hpcflow.views.counts import overall
from hpcflow.views.pages.dot import CONTROL, FAINT, STATE_COLOURS, to_dot, to_svg
from hpcflow.views.pages.markup import Markup, joined, legend, page, tag

MAX_PARTS = 5000  # figures and arrows


def render_graph(name: str, diagram: Diagram, form: str) -> str:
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
    states = {overall(figure.counts) for figure in diagram.figures.values() if figure.counts is not None}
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
