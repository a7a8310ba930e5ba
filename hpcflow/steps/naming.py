"""Steps' full names and folders."""

from __future__ import annotations

import re

from hpcflow.util.digest import digest

ROOT = "main"
PUBLISHED_NAMES = "published"  # a folder that records the source of each published file
_unsafe = re.compile(r"[^A-Za-z0-9_.-]").sub


class ChildNames:
    """The names of one parent's children."""

    def __init__(self, parent: str) -> None:
        self.parent = parent
        self.given: set[str] = set()
        self.labels: set[str] = set()  # as they stand in full names
        self.stems: set[str] = set()  # what comes before each dot in a label

    def claim(self, name: str) -> str:
        """A new child's full name.

        Siblings `a` and `a.b` would make `a.b` ambiguous, since `a` may have a child `b`. So the later
        of the two is put in quotes.
        """
        if name in self.given:
            raise ValueError(
                f"Step with name '{self.parent}.{name}' already exists. Give each its own, as in name_='A'."
            )
        label = name
        while True:
            stems = [label[:at] for at, letter in enumerate(label) if letter == "."] if "." in label else []
            if label not in self.labels and label not in self.stems and self.labels.isdisjoint(stems):
                break
            label = f'"{label}"'
        self.given.add(name)
        self.labels.add(label)
        self.stems.update(stems)
        return f"{self.parent}.{label}"

    def release(self, name: str, full_name: str) -> None:
        self.given.remove(name)
        self.labels.remove(full_name[len(self.parent) + 1 :])


def folder_of(full_name: str, under: str = "steps") -> str:
    """A step's folder, relative to the instance.

    Steps are spread over 256 folders, whatever their nesting. A digest keeps similar names apart.
    """
    hashed = digest(full_name.encode(), size=7)
    return f"{under}/{hashed[:2]}/{_unsafe('_', full_name[-80:]).lstrip('.-')}-{hashed[2:]}"
