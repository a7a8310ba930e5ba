"""What a task's function can ask of its own attempt."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hpcflow.branching.mistakes import Mistake, caller

if TYPE_CHECKING:
    from pathlib import Path

    from hpcflow.graph.context import Context

current: Context | None = None


def checkpoint() -> Path:
    """A folder that survives the task's attempts, unlike its working directory."""
    from pathlib import Path

    if current is None:
        raise Mistake("tb.checkpoint() belongs in a task's function.", "", caller())
    return Path(current.checkpoint())


def comm() -> Any:
    """mpi4py's communicator of the task's ranks. The result of rank 0 counts."""
    if current is None:
        raise Mistake("tb.comm() belongs in a task's function.", "", caller())
    return current.communicator()
