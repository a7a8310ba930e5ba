"""A summary as lines on a screen: a row for each group, with its bar."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from hpcflow.state.task_graph import DONE
from hpcflow.util.units import counted, format_time
from hpcflow.views.console import as_text
from hpcflow.views.counts import by_label, not_done, tasks_in_words
from hpcflow.views.screen import Screen
from hpcflow.views.summary import Row, Summary, most_telling

BAR = 12
# They differ without colour too.
_STROKES = {"done": "━", "failed": "x", "skipped": "~", "cancelled": "-", "running": "╸", "waiting": "·"}


def draw_board(screen: Screen, summary: Summary, height: int | None = None) -> list[str]:
    """The rows and the totals, in `height` lines where that can be done."""
    totals = tasks_in_words(summary.counts) + f"\n{summary.jobs}"
    ending = [screen.paint(line, "bold") for line in wrapped(screen, totals)]
    rows = summary.rows
    while True:
        lines = _draw_rows(screen, rows)
        if len(rows) < summary.groups:
            lines.append(screen.paint(f"... and {counted(summary.groups - len(rows), 'more group')}", "dim"))
        excess = 0 if height is None else len(lines) + len(ending) - height
        if excess <= 0 or not rows:
            return lines + ending
        rows = most_telling(rows, lambda row: row.counts, max(0, len(rows) - (excess + 1) // 2))


def wrapped(screen: Screen, text: str, margin: str = "") -> list[str]:
    width = max(20, screen.size.columns - 1)
    return [
        line
        for paragraph in as_text(text).splitlines()
        for line in textwrap.wrap(
            paragraph, width, initial_indent=margin, subsequent_indent=margin or "  ", break_on_hyphens=False
        )
    ]


def _draw_rows(screen: Screen, rows: Sequence[Row]) -> list[str]:
    columns = screen.size.columns - 1
    fractions = [f"{row.counts[DONE]:,}/{sum(row.counts):,}" for row in rows]
    fraction_width = max(map(len, fractions), default=0)
    name_width = min(max((len(row.name) for row in rows), default=0), max(12, columns * 2 // 5))
    used = name_width + BAR + fraction_width + 6
    lines, said = [], ""
    for row, fraction in zip(rows, fractions, strict=True):
        name = row.name if len(row.name) <= name_width else "…" + row.name[1 - name_width :]
        line = f"{name:<{name_width}}  {_bar(screen, row.counts)}  {fraction:>{fraction_width}}"
        parts = [(f"{count:,} {label}", label) for label, count in not_done(row.counts)]
        if len(parts) == 1 and not row.counts[DONE]:  # the count would only repeat the total
            label = parts[0][1]
            parts = [] if label == "waiting" and row.why else [(label, label)]
        if row.left is not None:
            parts.append((f"~{format_time(_rounded(row.left))} left", "bold"))
        if row.why:
            parts.append(("likewise" if row.why == said and len(said) > 40 else row.why, "dim"))
        said = row.why
        fitting = len(parts)
        while fitting and used + len(", ".join(text for text, _ in parts[:fitting])) > columns:
            fitting -= 1
        lines.append(f"{line}  {', '.join(screen.paint(*part) for part in parts[:fitting])}".rstrip())
        rest = ", ".join(text for text, _ in parts[fitting:])
        lines += (screen.paint(line, "dim") for line in wrapped(screen, rest, "    "))
    return lines


def _bar(screen: Screen, counts: Sequence[int]) -> str:
    found, total = by_label(counts), sum(counts) or 1
    found["waiting"] = found.get("waiting", 0) + found.pop("queued", 0)
    # Every state that occurs shows, so one failure in a million does, and only a finished bar is full.
    widths = {label: max(1, round(BAR * found[label] / total)) for label in _STROKES if found.get(label)}
    widths = widths or {"skipped": BAR}
    widths[max(widths, key=widths.__getitem__)] += BAR - sum(widths.values())
    return "".join(screen.paint(_STROKES[label] * width, label) for label, width in widths.items())


def _rounded(seconds: float) -> float:
    """An estimate should not look exact."""
    return max(1, round(seconds)) if seconds < 90 else round(seconds / 60) * 60
