"""A diagram in Graphviz's language, and laid out by Graphviz."""

from __future__ import annotations

import contextlib
import html
import os
import re
from collections.abc import Iterator

from hpcflow.graph.diagram import Arrow, Box, Diagram, Figure, Spot
from hpcflow.util.errors import HpcflowError
from hpcflow.views.console import one_line, shortened
from hpcflow.views.counts import by_label, overall, tasks_in_words

LONGEST_LINE = 48
SPACIOUS = 150  # figures and arrows. Past that, the layout is quick rather than neat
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


class _Nest:
    def __init__(self, name: str) -> None:
        self.name = name
        self.spots: list[Spot] = []
        self.inner: dict[Box, _Nest] = {}


def to_dot(diagram: Diagram) -> str:
    ids = {spot: f"n{at}" for at, spot in enumerate(diagram.figures)}
    nests = {tuple[Box, ...](): _Nest("")}
    for spot in diagram.figures:
        for depth, box in enumerate(spot.boxes):
            if (boxes := spot.boxes[: depth + 1]) not in nests:
                nests[boxes] = nests[boxes[:-1]].inner[box] = _Nest(f"cluster_{len(nests)}")
        nests[spot.boxes].spots.append(spot)

    def contents(nest: _Nest, margin: str) -> Iterator[str]:
        for spot in nest.spots:
            yield f"{margin}{ids[spot]} [{_figure(spot, diagram.figures[spot])}]"
        for box, inner in nest.inner.items():
            title = _text(box.label if box.kind == "workflow" else f"{box.kind} {box.label}")
            yield f"{margin}subgraph {inner.name} {{"
            yield f"{margin}  graph [label=<{title}> penwidth=1 {_BOXES[box.kind]}]"
            yield from contents(inner, margin + "  ")
            yield f"{margin}}}"

    def edge(arrow: Arrow) -> str:
        style = [_CONTROL_ARROW if arrow.control else "class=data"]
        if arrow.label:
            style.append(f"label=< {_text(arrow.label)} >")
        tail, head = (arrow.source, arrow.source_box), (arrow.target, arrow.target_box)
        if arrow.backward:  # laid out the other way round, so that the flow stays downward
            tail, head = head, tail
            style.append("dir=back")
        for key, (spot, box), (other, _) in (("ltail", tail, head), ("lhead", head, tail)):
            if box is not None and other.boxes[: box + 1] != spot.boxes[: box + 1]:
                style.append(f"{key}={nests[spot.boxes[: box + 1]].name}")
        return f"  {ids[tail[0]]} -> {ids[head[0]]} [{' '.join(style)}]"

    hurry = " splines=line nslimit=1 nslimit1=1 mclimit=0.1" * (len(ids) + len(diagram.arrows) > SPACIOUS)
    font = 'fontname="Helvetica"'
    lines = [
        "digraph workflow {",
        f'  graph [{font} fontsize=11 fontcolor="{FAINT}" labeljust=l compound=true newrank=true '
        f"ranksep=0.35 nodesep=0.3 pad=0.1{hurry}]",
        f'  node [{font} fontsize=12 fontcolor="{INK}" margin="0.18,0.06"]',
        f'  edge [{font} fontsize=10 color="{FAINT}" fontcolor="{FAINT}" arrowsize=0.7]',
        *contents(nests[()], "  "),
        *map(edge, diagram.arrows),
    ]
    return "\n".join([*lines, "}\n"])


def to_svg(diagram: Diagram) -> str:
    try:
        import pygraphviz  # type: ignore[import-untyped]
    except ImportError as error:
        raise HpcflowError(
            f"Graphviz cannot be loaded here ({error}).\n"
            "  It needs GLib and X11: on Debian, the packages libglib2.0-0, libxext6 and libxrender1.\n"
            "  Or write the graph to a .dot file, and lay that out elsewhere."
        ) from None

    with _silenced():
        svg: str = pygraphviz.AGraph(string=to_dot(diagram)).draw(format="svg", prog="dot").decode()
    # Titles and comments would only show our own names for things.
    return re.sub(r"<title>.*?</title>\n?|<!--.*?-->\n?", "", svg[svg.index("<svg") :], flags=re.DOTALL)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Graphviz's libraries grumble on stderr about the system's font settings."""
    kept = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _figure(spot: Spot, figure: Figure) -> str:
    total = sum(group.count for group in figure.groups)
    lines, colours = (
        list(figure.lines),
        ("#eef2ff", "#7c86c9") if figure.kind == "variable" else ("#ffffff", FAINT),
    )
    if figure.counts is not None:
        state = overall(figure.counts)
        colours = STATE_COLOURS[state]
        mixed = len(by_label(figure.counts)) > 1
        lines.append(
            tasks_in_words(figure.counts) if mixed else state if total == 1 else f"{total:,} {state}"
        )
    elif figure.groups and total != 1:
        lines.append(f"\N{MULTIPLICATION SIGN} {total:,}")
    rows = [f"<b>{_text(spot.label)}</b>" if figure.kind in ("task", "condition") else _text(spot.label)]
    rows += (f'<font point-size="10" color="{FAINT}">{_text(line)}</font>' for line in lines if line)
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    label = f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'
    stacked = " peripheries=2" * (total > 1)
    return f'label={label} {_SHAPES[figure.kind]} fillcolor="{colours[0]}" color="{colours[1]}"{stacked}'


def _text(text: str) -> str:
    """Graphviz reads markup and backslashes in a label."""
    text = one_line(text)
    if len(text) > LONGEST_LINE:
        text = shortened(text, LONGEST_LINE // 2) + text[-LONGEST_LINE // 2 :]
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return html.escape(printable, quote=False).replace("\\", "\\\\") or " "
