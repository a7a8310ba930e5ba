"""The patterns with which a generator's results pick tasks."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether any pattern fits the whole name. `*` stays within a segment, and `**` spans any number."""
    segments = name.split("/")
    return any(_fits(segments, pattern) for pattern in patterns)


def _fits(segments: Sequence[str], pattern: str) -> bool:
    total = len(segments)
    used = {0}  # how many segments the parts so far can account for
    for part in pattern.split("/"):
        if part == "**":
            used = set(range(min(used), total + 1))
        else:
            used = {count + 1 for count in used if count < total and fnmatchcase(segments[count], part)}
        if not used:
            return False
    return total in used
