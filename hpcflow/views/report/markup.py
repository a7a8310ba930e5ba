"""Building HTML, with all text escaped unless it is marked as `Markup`."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Sequence

from hpcflow.views.console import as_text

# A page loads nothing and runs nothing, whatever is in it.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Markup(str):
    """HTML that is safe as it is. Any other string is escaped."""


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(as_text(part)) for part in parts))


def tag(element: str, *children: str, **attributes: object) -> Markup:
    """An element. Among the attributes, `class_` stands for `class` and `text_anchor` for `text-anchor`."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{element}{pairs}>{joined(children)}</{element}>")


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], class_: str) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", title) for title in titles)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=class_), class_="scroll")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """A legend. Each entry is the CSS of a swatch, and its text."""
    return tag("ul", *(tag("li", tag("i", style=style), text) for style, text in entries), class_="legend")


def page(title: str, *body: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), "page.css"), encoding="utf-8") as file:
        style = Markup(file.read())
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
    )
    head = tag("head", head, tag("title", title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', tag('main', *body)), lang='en')}\n"
