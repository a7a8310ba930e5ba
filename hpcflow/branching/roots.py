"""The `runner` that a file's `def workflow(runner)` is given."""

from __future__ import annotations

import os
from typing import TypeVar

from hpcflow.branching.mistakes import Mistake, caller
from hpcflow.branching.references import brief
from hpcflow.branching.seeds import Seed, checked_name
from hpcflow.branching.workflows import is_workflow, not_a_workflow

T = TypeVar("T")


class Runner:
    """Collects the root workflows of a run."""

    def __init__(self, roots: list[Seed], subdirectory: str = "") -> None:
        self._roots = roots
        self._subdirectory = subdirectory

    def run_workflow(self, workflow: T) -> T:
        """Add a workflow to the run, and return it: other roots may refer to its tasks."""
        if not is_workflow(workflow):
            cause = f"run_workflow needs a workflow, not {brief(workflow)}."
            raise Mistake(cause, not_a_workflow(workflow), caller())
        self._roots.append(Seed(self._subdirectory, workflow))
        return workflow

    def with_subdirectory(self, name: str | int | os.PathLike[str]) -> Runner:
        """A runner that puts `name/` before the name of every task."""
        try:
            inner = checked_name(name.rstrip("/") if isinstance(name, str) else name)
        except Mistake as mistake:
            cause, fix, _ = mistake.problems[0]
            raise Mistake(cause, fix, caller()) from None
        return Runner(self._roots, f"{self._subdirectory}/{inner}".lstrip("/"))
