"""Columns of text."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from hpcflow.views.console import shortened
from hpcflow.views.screen import Screen


def draw_table(screen: Screen, columns: Mapping[str, list[str]], right: Collection[str] = ()) -> list[str]:
    """The heading, and a line for each row. On a terminal the last column is cut to fit."""
    padded: list[list[str]] = []
    used = 0
    for at, (title, cells) in enumerate(columns.items(), 1):
        cells = [title.upper(), *cells]
        width = max(map(len, cells))
        if title in right:
            texts = [cell.rjust(width) for cell in cells]
        elif at < len(columns):
            texts = [cell.ljust(width) for cell in cells]
        elif at > 1 and width > (room := max(12, screen.size.columns - 1 - used)):
            texts = [shortened(cell, room) for cell in cells]
        else:
            texts = cells
        if title == "state" and screen.is_terminal:
            texts[1:] = map(screen.paint, texts[1:], cells[1:])
        padded.append(texts)
        used += width + 2
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    lines[0] = screen.paint(lines[0], "bold")
    return lines
